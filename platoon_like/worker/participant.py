"""A worker's parts, put together, and their course from connecting to the run to leaving it."""

import contextlib
import faulthandler
import functools
import os
import sys
import warnings
from collections.abc import Callable
from typing import ClassVar

from platoon_like.center.native import Op
from platoon_like.errors import Error
from platoon_like.ipc import environment, messages
from platoon_like.ipc.block import Halt, Phase
from platoon_like.ipc.messages import Problem
from platoon_like.run.directory import RunDir
from platoon_like.worker import attaching
from platoon_like.worker.adapters import frameworks
from platoon_like.worker.adapters.arrays import ArrayModel
from platoon_like.worker.attachments import Attachments
from platoon_like.worker.checkpoint import Checkpointer
from platoon_like.worker.connection import Connection, requested_device
from platoon_like.worker.data.epochs import Epochs
from platoon_like.worker.data.progress import Progress
from platoon_like.worker.data.sampler import Sampler
from platoon_like.worker.exchange.replica import Replica
from platoon_like.worker.main_first import MainFirst
from platoon_like.worker.phases.asynchronous import Asynchronous
from platoon_like.worker.phases.exchanger import Exchanger, Parts
from platoon_like.worker.phases.lockstep import Lockstep
from platoon_like.worker.phases.rounds import Rounds
from platoon_like.worker.reporting import Reporter
from platoon_like.worker.settings import LiveSettings
from platoon_like.worker.signals import ExitGuard
from platoon_like.worker.validation import Validator

UNATTACHED = (
    "the script trains a model that is not attached, and so trains it by itself; call "
    "worker.attach() first or, for a trainer, start the script with `platoon-like torchrun`"
)


class Participant:
    """The state behind a Worker. A script that is run alone has the subclass LoneParticipant."""

    PHASES: ClassVar[dict[Phase, type[Exchanger]]] = {
        Phase.ASYNCHRONOUS: Asynchronous,
        Phase.ROUNDS: Rounds,
        Phase.LOCKSTEP: Lockstep,
    }
    CHECKPOINTER, VALIDATOR = Checkpointer, Validator

    def __init__(self) -> None:
        self.open = False
        self._why_closed = "after close()"
        self._reported: Problem | None = None  # the error that the launcher will show
        self.replica: Replica | None = None  # from attach() until close(), as are `parts`
        self.exchanger: Exchanger | None = None  # from attach() until finish()
        self.followers: list[Callable[[], None]] = []  # what `follow` calls
        self._until_attached = contextlib.ExitStack()
        ExitGuard(functools.partial(self.close, exiting=True))
        os.register_at_fork(after_in_child=self._disown)
        self.connection = connection = self._connect(requested_device())
        self.open = True
        self.epochs = Epochs(connection)
        self.sampler = Sampler(connection, self.epochs)
        self.progress = Progress(connection, self.epochs)
        self.settings = LiveSettings(connection)
        frameworks.select(connection.device)
        if connection.machines.size > 1:
            (main_first := MainFirst(connection)).install()
            self._until_attached.callback(main_first.close)
        if pytorch := frameworks.if_pytorch():
            self._until_attached.callback(pytorch.warn_of_steps(UNATTACHED))
        frameworks.seed(connection.config.run.seed)
        self._seeded_pytorch = "torch" in sys.modules

    def attach(self, given: Attachments) -> None:
        connection, epochs, settings = self.connection, self.epochs, self.settings
        self._until_attached.close()
        replica, saved = attaching.attach(connection, settings, self._prepare(given))
        checkpointer = self.CHECKPOINTER(connection, replica, given.objects)
        validator = self.VALIDATOR(connection, epochs, replica, given.validate)
        reporter = Reporter(connection, epochs, settings, replica)
        parts = connection, epochs, settings, replica, checkpointer, validator, reporter
        self.parts = Parts(*parts, self.sampler.untrained, self._proceed)
        if saved:
            checkpointer.restore(saved)
            epochs.on_repeat = checkpointer.repeat_an_epoch
        self._phase = self.PHASES[connection.block.phase](self.parts)
        proceed = connection.ask(messages.Ready(connection.rank), messages.Proceed)
        self.replica, self.followers = replica, given.followers
        if connection.is_validator:
            validator.serve()
            self.close(None)
            sys.exit(0)
        self.exchanger = self.sampler.exchanger = self._phase
        settings.follow(given.model.optimizers)
        self._proceed(proceed)
        for schedule in given.schedules:
            schedule.catch_up()
        given.model.before_first_step()

    def follow(self) -> None:
        """Bring the schedulers and `on_validation` up to date with the run."""
        for follow in self.followers:
            follow()

    def finish(self, load_best: bool) -> bool:
        """Stop training and wait for the run's end. Returns True in exactly one worker."""
        exchanger, replica = self.attached("finish"), self.parts.replica
        self.exchanger = self.sampler.exchanger = None
        self.sampler.expect_a_step()
        replica.resurvey()  # in full: writes to a frozen tensor's `.data` leave no trace
        exchanger.wind_up()
        self._end_phase()
        chosen = self.parts.validator.serve()
        self.connection.check()
        replica.transfer(Op.PULL)
        self.follow()
        if load_best:
            self.parts.validator.load_best()
        self.connection.release()
        return chosen

    def close(self, error: BaseException | None, exiting: bool = False) -> bool:
        """Leave the run, because of `error` if any. Return whether the launcher will show it."""
        if self.open:
            exchanger, self.exchanger, self.sampler.exchanger = self.exchanger, None, None
            try:
                if exchanger and error is None and self.connection.block.halt != Halt.ABORT:
                    exchanger.wind_up()
            except BaseException as flush_error:
                error = flush_error
                raise
            finally:
                if exchanger:
                    self._end_phase()
                self._leave(error, exiting)
        return error is not None and Problem.of(error) == self._reported

    def require_open(self, method: str) -> None:
        if not self.open:
            raise Error(f"{method}() was called {self._why_closed}")

    def attached(self, method: str) -> Exchanger:
        """Return the exchanger, or refuse a call of `method` before `attach` or after `finish`."""
        self.require_open(method)
        if self.exchanger is None:
            when = "after finish()" if self.replica else "before attach()"
            raise Error(f"{method}() was called {when}")
        return self.exchanger

    def _connect(self, device: str | None) -> Connection:
        run, rank = RunDir(os.environ[environment.RUN]), os.environ.get(environment.LAUNCHED_RANK)
        connection = Connection(run, device, int(rank) if rank else None)
        if not connection.launched:
            attaching.apply_affinity(connection)
        if not faulthandler.is_enabled():
            faulthandler.enable(2)  # so that a hung worker shows its stack
        return connection

    def _prepare(self, given: Attachments) -> Attachments:
        """Check that the script can train beside other workers, and give it its own seed."""
        connection, unseeded = self.connection, not self._seeded_pytorch
        if connection.machines.size > 1 and unseeded and not isinstance(given.model, ArrayModel):
            warnings.warn(
                "torch was imported after Worker(), which could not seed it: a random split of "
                "the data differs between workers",
                stacklevel=4,
            )
        if (optimizers := given.model.optimizers) and connection.config.sync.rule != "allreduce":
            optimizers.require_to_keep_exchanges()
            optimizers.measure()
        frameworks.seed(connection.seed)
        return given

    def _proceed(self, proceed: messages.Proceed) -> Exchanger:
        """Go on in the phase that the controller names. Nothing else changes the worker's phase."""
        if type(self._phase) is not (kind := self.PHASES[proceed.phase]):
            self._phase.close()
            self._phase = kind(self.parts)
            self._phase.pull()
            self.exchanger = self.sampler.exchanger = self.exchanger and self._phase
        self._phase.proceed(proceed)
        return self._phase

    def _end_phase(self) -> None:
        """Stop changing the steps of the script's optimizers."""
        self._phase.close()
        self.settings.end_rate_factor()

    def _leave(self, error: BaseException | None, exiting: bool) -> None:
        connection, replica = self.connection, self.replica
        self.open, self.replica, self.followers = False, None, []
        if replica:
            self.epochs.on_repeat = None
            del self.parts, self._phase  # both hold references to the model
        self._until_attached.close()
        self.settings.close()
        # Ctrl-C in one worker started by hand means that it leaves, not that it has failed.
        failed = error is not None and not isinstance(error, KeyboardInterrupt)
        problem = Problem.of(error) if error and failed else None
        # sys.exit(1) looks here like a script's end. Only the launcher learns the status.
        done = error is None and not (exiting and connection.launched)
        try:
            if replica:
                replica.close()  # before the controller may free the center
        finally:
            if connection.leave(problem, done) and connection.launched:
                self._reported = problem

    def _disown(self) -> None:
        """Close the worker in a forked child, which must not use its parent's locks and socket."""
        self.open, self.exchanger = False, None
        self._why_closed = "in a child process; only the worker itself may"
