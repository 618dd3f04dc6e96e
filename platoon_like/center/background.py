"""Passes that run beside the script, one at a time, on a thread that stays in native code."""

import ctypes
import threading

from platoon_like.center import native
from platoon_like.center.native import Op
from platoon_like.center.passes import Pass

ENDED = 2**32 - 1


class Background:
    """A thread that runs passes, on the CPUs of the thread that made it.

    `halt` is the address of the control block's `halt` field. A pass that is waiting for a lock
    gives up once that field says to abort.
    """

    def __init__(self, halt: int) -> None:
        self._job = native.Job(halt=halt, done=ENDED)
        self._address = ctypes.byref(self._job)  # which keeps the job alive for the thread
        self._thread = threading.Thread(target=native.serve, args=[self._address], daemon=True)
        self._thread.start()

    def start(self, walk: Pass, op: Op, alpha: float, key: int) -> None:
        """Begin a pass. No other may begin in this process until `finish`."""
        self._pass, self._job.walk = walk, walk.address
        walk.arm(op, alpha, key)
        native.order(self._address)

    def has_done(self, size: int) -> bool:
        """Whether `wait_for(size)` would return at once."""
        return int(self._job.done) >= self._stripes_in(size)

    def wait_for(self, size: int) -> int:
        """Wait until the pass is done with the weights in the center's first `size` bytes.

        Returns how many bytes are done by now. Waiting for the whole center also waits for the last
        lock to be dropped.
        """
        stripes, done = self._pass.stripes, self._await(self._stripes_in(size))
        if done == ENDED and self._pass.state.done < stripes.count:  # one of these two calls raises
            stripes.check()
            self._pass.conclude(background=True)
        return min(done * stripes.stripe_bytes, stripes.size)

    def finish(self) -> int | None:
        """Wait for the pass to end. Returns the index of the first tensor that diverged, if any."""
        self.wait_for(self._pass.stripes.size)
        return self._pass.conclude(background=True)

    def close(self) -> None:
        self._await(ENDED)
        self._job.walk = None
        native.order(self._address)
        self._thread.join()
        self._job.done = ENDED

    def _stripes_in(self, size: int) -> int:
        stripes = self._pass.stripes
        return ENDED if size >= stripes.size else -(-size // stripes.stripe_bytes)

    def _await(self, stripes: int) -> int:
        done: int
        while (done := native.await_stripes(self._address, stripes)) < stripes:
            pass  # each wait returns to Python, so that Ctrl-C is noticed
        return done
