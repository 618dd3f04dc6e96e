"""A worker inside a training loop that another library owns."""
