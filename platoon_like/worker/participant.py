"""A worker's parts, put together, and their course from connecting to the run to leaving it."""

import functools
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

from platoon_like.center.native import Op
from platoon_like.errors import Error
from platoon_like.ipc import messages
from platoon_like.ipc.block import Halt
from platoon_like.ipc.messages import Problem
from platoon_like.worker import attaching
from platoon_like.worker.adapters import frameworks
from platoon_like.worker.adapters.arrays import ArrayModel
from platoon_like.worker.attachments import Attachments
from platoon_like.worker.checkpoint import Checkpointer
from platoon_like.worker.connection import Connection
from platoon_like.worker.data.epochs import Epochs
from platoon_like.worker.data.progress import Progress
from platoon_like.worker.data.sampler import Sampler
from platoon_like.worker.exchange.asynchronous import AsynchronousExchanger
from platoon_like.worker.exchange.exchanger import Exchanger
from platoon_like.worker.exchange.lockstep import LockstepExchanger
from platoon_like.worker.exchange.replica import Replica
from platoon_like.worker.exchange.rounds import RoundExchanger
from platoon_like.worker.settings import LiveSettings
from platoon_like.worker.signals import ExitGuard
from platoon_like.worker.validation import Validator


class Participant:
    def __init__(self) -> None:
        self.open = False
        self._why_closed = "after close()"
        self._reported: Problem | None = None  # to a launcher, which shows it
        # These hold the model, from attach() until close(). finish() ends the exchanger's part.
        self.replica: Replica | None = None
        self.validator: Validator | None = None
        self.exchanger: Exchanger | None = None
        self.followers: list[Callable[[], None]] = []  # of the run's steps and validations
        ExitGuard(functools.partial(self.close, exiting=True))
        os.register_at_fork(after_in_child=self._disown)
        self.connection = connection = Connection()
        self.open = True
        self.epochs = Epochs(connection)
        self.sampler = Sampler(connection, self.epochs)
        self.progress = Progress(connection, self.epochs)
        self.settings = LiveSettings(connection)
        attaching.apply_affinity(connection)
        frameworks.select(connection.device)
        frameworks.seed(connection.config.run.seed)
        self._seeded_pytorch = "torch" in sys.modules

    def configure(self, defaults: dict[str, Any]) -> None:
        self.connection.configure(defaults)
        self.settings = LiveSettings(self.connection)

    def attach(self, given: Attachments) -> None:
        connection, epochs, settings = self.connection, self.epochs, self.settings
        if connection.machines.size > 1 and not (
            self._seeded_pytorch or isinstance(given.model, ArrayModel)
        ):
            warnings.warn(
                "torch was imported after Worker(), which could not seed it: a random split of "
                "the data differs between workers",
                stacklevel=3,
            )
        if not connection.private:  # a lone script draws what it would without us
            frameworks.seed(connection.seed)
        replica, saved = attaching.attach(connection, settings, given)
        checkpointer = Checkpointer(connection, replica, given.objects)
        validator = Validator(connection, epochs, replica, given.validate)
        kind = RoundExchanger if connection.config.ordered else AsynchronousExchanger
        shared = connection, epochs, settings, replica, checkpointer, validator
        exchanger: Exchanger = kind(*shared)
        if connection.block.lockstep and connection.rank < connection.size:
            batch = self.sampler.untrained
            exchanger = LockstepExchanger(*shared, batch=batch, then=exchanger, switch=self._switch)
        if saved:
            checkpointer.restore(saved)
        proceed = connection.ask(messages.Ready(connection.rank), messages.Proceed)
        self.replica, self.validator, self.followers = replica, validator, given.followers
        self.exchanger = self.sampler.exchanger = exchanger
        settings.follow(given.model.optimizers)
        exchanger.proceed(proceed)
        if connection.rank == connection.size:
            validator.serve()
            self.close(None)
            sys.exit(0)
        for schedule in given.schedules:
            schedule.catch_up()
        given.model.before_first_step()

    def follow(self) -> None:
        for follow in self.followers:
            follow()

    def stop_training(self) -> None:
        exchanger, replica = self.attached("finish"), self.replica
        assert replica
        self.exchanger = self.sampler.exchanger = None
        self.sampler.expect_a_step()
        replica.resurvey()  # in full: writes to a frozen tensor's `.data` leave no trace
        if self.connection.private:
            replica.transfer(Op.PUSH)
        exchanger.wind_up()
        exchanger.close()

    def await_the_end(self, load_best: bool = False) -> bool:
        """Once it has stopped training. Returns whether this worker is the chosen one."""
        assert self.replica and self.validator
        chosen = self.validator.serve()
        self.connection.check()
        self.replica.transfer(Op.PULL)
        self.follow()
        if load_best:
            self.validator.load_best()
        self.connection.release()
        return chosen

    def close(self, error: BaseException | None, exiting: bool = False) -> bool:
        """Leave because of `error`, if any. Returns whether the launcher will show it."""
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
                    exchanger.close()
                self._leave(error, exiting)
        return error is not None and Problem.of(error) == self._reported

    def require_open(self, method: str) -> None:
        if not self.open:
            raise Error(f"{method}() was called {self._why_closed}")

    def attached(self, method: str) -> Exchanger:
        self.require_open(method)
        if self.exchanger is None:
            when = "after finish()" if self.replica else "before attach()"
            raise Error(f"{method}() was called {when}")
        return self.exchanger

    def _switch(self, exchanger: Exchanger) -> None:
        if self.exchanger:
            self.exchanger = self.sampler.exchanger = exchanger

    def _leave(self, error: BaseException | None, exiting: bool) -> None:
        connection, replica = self.connection, self.replica
        self.open, self.replica, self.validator = False, None, None
        self.followers = []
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
        """A forked child must not use its parent's locks and socket, or leave in its name."""
        self.open, self.exchanger = False, None
        self._why_closed = "in a child process; only the worker itself may"
