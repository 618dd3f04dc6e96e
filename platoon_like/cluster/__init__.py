"""What machines send each other, whether their controllers send it or torchrun's ranks."""
