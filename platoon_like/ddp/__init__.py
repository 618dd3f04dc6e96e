"""What runs inside each rank of an unchanged DDP script.

The ranks meet at one point: the end of a backward pass in which DDP averages gradients, since DDP
already requires all of them there. In this package, a **step** is the time from one to the next.
Each rule's course is a generator, which goes on by one step at that point.

- `patches.py` and `rank.py` turn what the script does into events for its rule.
- `mean.py` and `codes.py`: the mean of a flat tensor, in 32, 16, 8 or 1 bits.
- `choice.py`, which `equal.py` follows: how many bits gradients are sent in.
- `late/`: whether and how their mean comes one step late.
- `warmup.py`, `readiness.py`, `optimizers.py` and `writes.py`: when the ranks may part.
- `elastic.py`, `exchange.py`, `exchanges.py` and `tuning.py`: how they then exchange weights.
- `private.py`: private weights. They replace the parameters' `.data`, so the center is never
  overwritten and needs no copying back.

A communication hook can never be removed, so `equal` registers ours only once it may pay. On a CPU
a mean runs in a thread, with a process group of its own. On a GPU it runs on a side stream, and a
mean that is on time uses the script's group, which saves a communicator's memory.
"""
