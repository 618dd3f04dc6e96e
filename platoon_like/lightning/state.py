"""What each worker checkpoints for Lightning, beside optimizers and the run's schedulers."""

import copy
import warnings
from typing import Any

import lightning
from lightning.pytorch.utilities.model_helpers import is_overridden

from platoon_like.errors import Error
from platoon_like.worker import serialize

HOOKS = ("on_save_checkpoint", "on_load_checkpoint")


def objects_to_checkpoint(trainer: Any, monitors: list[Any]) -> dict[str, Any]:
    module = trainer.lightning_module
    callbacks = [callback for callback in trainer.callbacks if callback not in monitors]
    stateful = {callback.state_key: callback for callback in callbacks}
    stateful |= {"datamodule": trainer.datamodule} if trainer.datamodule else {}
    objects: dict[str, Any] = {
        name: _Stateful(thing)
        for name, thing in stateful.items()
        if is_overridden("state_dict", thing)
    }
    if trainer.precision_plugin.state_dict():
        objects["precision"] = trainer.precision_plugin
    if not module.automatic_optimization:
        configs = enumerate(trainer.lr_scheduler_configs)
        objects |= {f"scheduler {number}": config.scheduler for number, config in configs}
    if owners := [t for t in (*callbacks, module) if all(is_overridden(h, t) for h in HOOKS)]:
        objects["on_save_checkpoint"] = _CheckpointHooks(trainer, owners)
    return objects


class _Stateful:
    """As in Lightning, a state that is empty is not loaded."""

    def __init__(self, thing: Any) -> None:
        self._thing, self.state_dict = thing, thing.state_dict

    def load_state_dict(self, state: Any) -> None:
        if state:
            self._thing.load_state_dict(state)


class _CheckpointHooks:
    """What its `owners`, which are callbacks or the module, add to a checkpoint and take back."""

    def __init__(self, trainer: Any, owners: list[Any]) -> None:
        self._trainer, self._module, self._owners = trainer, trainer.lightning_module, owners

    def state_dict(self) -> dict[str, Any]:
        checkpoint = self._plain_checkpoint()
        plain, weights = dict(checkpoint), dict(checkpoint["state_dict"])
        rank = (strategy := self._trainer.strategy).rank
        strategy.set_rank(rank or 1)  # rank 0 may also export the model, which is not the center
        try:
            self._call("on_save_checkpoint", checkpoint)
        finally:
            strategy.set_rank(rank)
        added = _added(checkpoint, plain) | {"callbacks": checkpoint.get("callbacks", {})}
        added["state_dict"] = _added(checkpoint.get("state_dict", {}), weights)
        return {key: value for key, value in added.items() if _can_be_saved(key, value)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state) == 2 and not any(state.values()):  # they have added nothing
            return
        checkpoint = self._plain_checkpoint()
        weights = copy.deepcopy(checkpoint["state_dict"])
        checkpoint |= state | {"state_dict": checkpoint["state_dict"] | state["state_dict"]}
        self._call("on_load_checkpoint", checkpoint)
        self._module.load_state_dict(weights, strict=False)  # which are the run's to restore

    def _call(self, hook: str, checkpoint: dict[str, Any]) -> None:
        for owner in self._owners:
            arguments = () if owner is self._module else (self._trainer, self._module)
            getattr(owner, hook)(*arguments, checkpoint)

    def _plain_checkpoint(self) -> dict[str, Any]:
        trainer, module = self._trainer, self._module
        return {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": lightning.__version__,
            "state_dict": module.state_dict(),
            "optimizer_states": [optimizer.state_dict() for optimizer in trainer.optimizers],
            "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            "callbacks": {},
            module.CHECKPOINT_HYPER_PARAMS_KEY: dict(module.hparams),
        }


def _added(now: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    return {key: new for key, new in now.items() if key not in before or new is not before[key]}


def _can_be_saved(key: str, value: Any) -> bool:
    try:
        serialize.check({key: value})
    except Error as error:
        warnings.warn(f"a resume goes without this from on_save_checkpoint: {error}", stacklevel=1)
        return False
    return True
