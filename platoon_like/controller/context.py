"""The objects that nearly all of the controller's classes use, and a base class that holds them."""

from typing import NamedTuple

from platoon_like.config.schema import Config
from platoon_like.controller.members.roster import Roster
from platoon_like.ipc.block import Block
from platoon_like.run.directory import RunDir
from platoon_like.run.log import Log


class Context(NamedTuple):
    run: RunDir
    config: Config
    block: Block
    roster: Roster
    log: Log


class Part:
    def __init__(self, context: Context) -> None:
        self._run, self._config, self._block, self._roster, self._log = context
        self._machines = context.roster.machines
