"""How a controller works with the controllers of the run's other machines."""
