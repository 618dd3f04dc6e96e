"""Defaults that the script brings, as one does that runs under another library's trainer."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import asdict

from platoon_like.config import resolve
from platoon_like.config.schema import Sync
from platoon_like.controller import resume
from platoon_like.controller.center import CenterOwner
from platoon_like.controller.context import Context, Part
from platoon_like.errors import UsageError
from platoon_like.run.checkpoint import Checkpoint
from platoon_like.run.opening import Keys


class ScriptDefaults(Part):
    def __init__(
        self, context: Context, keys: Keys, origin: Checkpoint | None, center: CenterOwner
    ) -> None:
        super().__init__(context)
        self._keys, self._origin, self._center = keys, origin, center

    def adopt(self, defaults: Mapping[str, Any], live: Sync) -> Sync | None:
        """Change the config in place. If that makes a difference, return the new live settings."""
        config, before = self._config, self._config.sync
        earlier = self._origin.config if self._origin else None
        if (new := resolve.with_defaults(config, self._keys.chosen, defaults, earlier)) == config:
            return None
        taken = [f"{k} = {v!r}" for k, v in defaults.items() if k not in self._keys.chosen]
        if self._center.location:
            raise UsageError(f"only some of the workers' scripts ask for {', '.join(taken)}")
        config.sync, config.validation, config.cluster = new.sync, new.validation, new.cluster
        self._run.write_config(config)
        self._log.inform(f"the script's trainer sets {', '.join(taken)}")
        if self._origin:
            return resume.live_settings(self._origin, config.sync, self._keys.flagged)
        edits = {k: v for k, v in asdict(live).items() if v not in (None, getattr(before, k))}
        return resolve.change(config.sync, edits, len(config.run.devices), None)
