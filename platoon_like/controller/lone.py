"""The controller of a script that is run alone. It keeps no files, and has no watchdog."""

from platoon_like.controller.dispatch import Dispatcher
from platoon_like.controller.lifecycle import Ending, Lifecycle
from platoon_like.run.log import Log


class LoneLog(Log):
    def inform(self, text: str) -> None:
        pass


class LoneLifecycle(Lifecycle):
    def save_and_end(self, ending: Ending) -> None:
        self.abort(ending)

    def _keep_nothing(self) -> None:
        pass

    _advance_checkpoints = _begin_the_last_checkpoint = _save_center = _keep_nothing


class LoneDispatcher(Dispatcher):
    LOG, LIFECYCLE = LoneLog, LoneLifecycle

    def _watch(self) -> None:
        """No other process waits for a lone script, so it is never ended for hanging."""
