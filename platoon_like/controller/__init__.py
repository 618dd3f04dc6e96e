"""The controller's side of a run. It never imports the worker's side."""
