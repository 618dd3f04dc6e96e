"""What the controller tells people (standard error and its log) and programs (events.jsonl)."""

import contextlib
import sys
import time

from platoon_like.run import events
from platoon_like.run.directory import RunDir
from platoon_like.system.output import Output


class Log:
    """Writes the controller's lines and events.

    A closed terminal, an unread pipe or a full disk loses lines, and never ends the run.
    """

    def __init__(self, run: RunDir) -> None:
        self._run, self._stderr = run, Output(2)
        self._warned: set[str] = set()

    def inform(self, text: str) -> None:
        """Say something about the run's ordinary course. Quieter subclasses leave this out."""
        self.say(text)

    def say(self, text: str) -> None:
        """Write a line to standard error and to controller.log."""
        with contextlib.suppress(OSError):
            if self._stderr.has_room():
                sys.stderr.write(f"platoon-like: {text}\n")
        self.write(text)

    def write(self, text: str) -> None:
        """Write a line to controller.log alone."""
        with contextlib.suppress(OSError), self._run.controller_log.open("ab") as file:
            file.write(f"{time.strftime('%F %T')} {text}\n".encode(errors="replace"))

    def warn(self, text: str) -> None:
        """Say a warning and record it as an event, unless the same text was said before."""
        if text not in self._warned:
            self._warned.add(text)
            self.say(f"warning: {text}")
            self.event(events.Warned(text))

    def event(self, event: events.Event) -> None:
        events.append(self._run.events, event)
