"""What the controllers of several machines send each other."""
