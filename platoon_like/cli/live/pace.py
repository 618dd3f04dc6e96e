"""How fast a run goes now, from its latest summaries."""

from collections import deque

from platoon_like.run.summary import Summary

WINDOW_SECONDS = 30


class Pace:
    """A run's recent examples a second, and the time that it has left at that speed.

    Until there are two observations, the speed is the average since the run began.
    """

    def __init__(self) -> None:
        self._seen: deque[Summary] = deque()
        self.examples_a_second: float | None = None
        self.seconds_left: float | None = None

    def observe(self, now: Summary) -> None:
        seen = self._seen
        before = seen[-1] if seen else now
        if now.seconds <= before.seconds or (now.progress is None) != (before.progress is None):
            seen.clear()  # the run has yet to start, was resumed, or has just learned its budget
        while len(seen) > 1 and now.seconds - seen[1].seconds >= WINDOW_SECONDS:
            seen.popleft()
        first = seen[0] if seen else Summary(sync=now.sync)
        seen.append(now)
        seconds, done = now.seconds - first.seconds, now.progress or 0
        advance = done - (first.progress or 0)
        self.examples_a_second = (now.examples - first.examples) / seconds if seconds else None
        self.seconds_left = seconds * (1 - done) / advance if seconds and advance > 0 else None
