"""What runs inside each rank of an unchanged DDP script.

The ranks meet at one point: the end of a backward pass in which DDP averages gradients, since DDP
already requires all of them there. In this package, a **step** is the time from one to the next.
"""
