"""A worker in each of the run's phases. controller/phases has the other half."""
