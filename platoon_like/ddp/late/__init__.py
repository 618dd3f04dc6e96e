"""The mean one step late, so that no rank waits for it, with the ranks still equal.

A backward pass starts the mean of its gradients, and gives the script the mean of the pass before.
The center then lacks one step. A rank makes up for that by computing at private weights: the
center after a **provisional step** on its own newest gradient.
"""
