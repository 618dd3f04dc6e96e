"""The center: its layout, the memory that holds it, and the pass that walks it.

With n shards, stripe k lies in shard k mod n, and only its address differs. A pass works from a
table of addresses, so the user's tensors never move. Its work on a stripe depends on the places:

- Weights and center on the host: a vectorised loop runs, without the GIL.
- Both on GPUs: a kernel runs on the IPC mapping, and the lock is dropped only after it has ended.
- Weights on a GPU: that kernel runs on the center's pinned memory or, if pinning is refused, on a
  pinned copy of the stripe.
- The center on a GPU: the loop runs on a pinned copy of the stripe, as for a snapshot.

GPU work has a stream of its own. Each worker stays on its own GPU, because another would cost it a
context. Under overlap the pass runs on a native thread, and a pending weight is swapped for one
that waits, since hooks would miss a weight that is read outside its module.

`native/rules.h` has each update once, for the CPU's loops and the GPU's kernel. Neither fuses
multiplies and adds, so both give the same bits, except that a GPU flushes a float32 or bfloat16
below 1e-38 to zero. A new rule is an update there, and a line in `rules.py`.
"""
