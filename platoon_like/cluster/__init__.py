"""What passes between machines, whether their controllers send it or torchrun's ranks."""
