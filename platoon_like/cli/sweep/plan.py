"""What a sweep is to do, and the config of each of its trials."""

import json
import re
import tomllib
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from platoon_like.cli.sweep import space
from platoon_like.cli.sweep.space import Choices, Point, Space
from platoon_like.config import entries, resolve
from platoon_like.config.schema import Config, Stop
from platoon_like.errors import UsageError
from platoon_like.launcher.script import Script
from platoon_like.run.directory import RunDir

PLACEHOLDER = re.compile(r"\{(run_dir|user\.[\w.-]+)\}")


class SweepPlan(msgspec.Struct, frozen=True):
    """A sweep's script, config and search space. A sweep continues only under the same plan.

    `base` is the config as TOML. With neither `grid` nor `search`, the first trial runs it as it
    is, and the others search the default space around it.
    """

    script: str
    arguments: list[str]
    base: str
    grid: list[str]
    search: list[str]
    module: bool = False

    @classmethod
    def new(cls, script: Script, config: Config, grid: list[str], search: list[str]) -> Self:
        plan = cls(script.name, script.arguments, resolve.dump(config), grid, search, script.module)
        known = {"run_dir", *plan.space, *(f"user.{key}" for key in config.user)}
        if unknown := set(PLACEHOLDER.findall(" ".join(script.arguments))) - known:
            raise UsageError(
                f"the script's arguments have {{{min(unknown)}}}, which has no value; give some, "
                f"as in --grid {min(unknown)}=1,2"
            )
        if grid and search:
            raise UsageError("use --grid or --search, not both; --search takes lists of values too")
        if not plan.space and not space.default(config, rate=1):
            raise UsageError(
                "tau and eta follow schedules; say what to try with --grid or --search"
            )
        if _budget(config) == Stop():
            raise UsageError(
                "trials compare only if each sees the same number of examples; "
                "give that budget, as in --set stop.examples=1e6 or --set stop.epochs=5"
            )
        return plan

    @property
    def space(self) -> Space:
        return space.parse("--grid", self.grid) or space.parse("--search", self.search)

    @property
    def grid_values(self) -> list[list[Any]]:
        return [axis.values for axis in self.space.values() if isinstance(axis, Choices)]

    def difference(self, new: Self) -> str | None:
        """Why `new` cannot continue this plan, or None if it can.

        This plan's config is parsed first, so that keys of a newer release get their defaults.
        """
        same = {
            "another script": (self.script, self.module) == (new.script, new.module),
            "other arguments to the script": self.arguments == new.arguments,
            "another config": resolve.dump(resolve.load(self.base)) == new.base,
            "another --grid": self.grid == new.grid,
            "another --search": self.search == new.search,
        }
        return next((words for words in same if not same[words]), None)

    def config(self, point: Point) -> Config:
        """The user's config with these values. Raises UsageError if they do not go together."""
        base = entries.from_tables(tomllib.loads(self.base))
        return resolve.resolve(base, [entries.checked(*item) for item in point.items()])

    def trial_script(self, point: Point, run: RunDir) -> Script:
        """The script with a trial's values filled into its arguments. Other braces are kept."""
        user = {f"user.{key}": value for key, value in resolve.load(self.base).user.items()}
        values = {"run_dir": str(run), **user, **point}

        def text(match: re.Match[str]) -> str:
            value = values[match[1]]
            return value if isinstance(value, str) else json.dumps(value, default=str)

        arguments = [PLACEHOLDER.sub(text, argument) for argument in self.arguments]
        return Script(self.script, arguments, self.module)

    def trial_config(self, point: Point) -> Config:
        """A trial's config. Only the budget may end it, and not patience, a target or the clock."""
        config = self.config(point)
        return replace(
            config,
            stop=_budget(config),
            validation=replace(config.validation, patience=None),
        )


def _budget(config: Config) -> Stop:
    return replace(config.stop, seconds=None, target=None)
