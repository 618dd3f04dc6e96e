"""The passes between a worker's model and the center."""
