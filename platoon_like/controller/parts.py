"""The parts of the controller that keep the run's state, bundled for classes that use several."""

from typing import NamedTuple

from platoon_like.controller.center import CenterOwner
from platoon_like.controller.checkpoint import Checkpointer
from platoon_like.controller.context import Context, Part
from platoon_like.controller.data import DataTracker
from platoon_like.controller.reporting.reporter import Reporter
from platoon_like.controller.settings import LiveSettings
from platoon_like.controller.validation import Validations


class Parts(NamedTuple):
    context: Context
    center: CenterOwner
    data: DataTracker
    settings: LiveSettings
    validations: Validations
    checkpointer: Checkpointer
    reporter: Reporter


class Coordinator(Part):
    """The base of the classes that act on several parts, such as admission and the phases."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts.context)
        self._center, self._data, self._settings = parts.center, parts.data, parts.settings
        self._validations, self._checkpointer = parts.validations, parts.checkpointer
        self._reporter = parts.reporter
