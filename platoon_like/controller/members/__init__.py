"""Who is in the run: how a worker enters it, and what its failure means."""
