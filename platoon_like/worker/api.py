"""The class that worker scripts use."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self

from platoon_like.config.schema import NEVER
from platoon_like.errors import CommandError, Error
from platoon_like.ipc import messages
from platoon_like.ipc.environment import RUN
from platoon_like.worker.attachments import Arguments
from platoon_like.worker.data.batches import Batches, SizedIterable, whole
from platoon_like.worker.exchange.user_rule import UserRule
from platoon_like.worker.lone import LoneParticipant
from platoon_like.worker.participant import Participant
from platoon_like.worker.results import OnValidation
from platoon_like.worker.validation import Validate


class Worker:
    """This process's place in the run named by PLATOON_LIKE_RUN, or in a private one.

    Creating it makes `device` the current one, and seeds Python, NumPy and PyTorch alike in
    every worker. Then call `attach` once, `step` after each optimizer step, and `finish`.
    If the run fails or is interrupted, the next of these calls raises SystemExit.
    """

    rank: int
    """This worker's number, from 0. A dedicated validator's is `size`."""
    size: int
    """The number of training workers that the run started with, on all its machines."""
    device: str
    """"cpu" or "cuda:N"."""
    seed: int
    """This worker's own seed, from the run's seed, the rank and its number of restarts."""
    user: dict[str, Any]
    """The config's [user] table."""

    def __init__(self) -> None:
        self._participant = Participant() if os.environ.get(RUN) else LoneParticipant()
        connection = self._participant.connection
        self.rank, self.size = connection.machines.rank(connection.rank), connection.machines.size
        self.device = connection.device
        self.seed, self.user = connection.seed, copy.deepcopy(connection.config.user)

    @property
    def steps(self) -> int:
        """The number of steps that this worker has taken."""
        return int(self._participant.connection.slot.steps)

    @property
    def examples(self) -> int:
        """The number of examples that all workers together have trained on."""
        return self._participant.connection.block.examples

    @property
    def progress(self) -> float:
        """The share of the budget used, from 0 to 1: of [stop], `epochs(n)` or `iterations(n)`."""
        return self._participant.progress.read(training=self._participant.exchanger is not None)

    @property
    def eta(self) -> float | None:
        """The run's learning rate now, or None if the config sets none."""
        (settings := self._participant.settings).note_read()
        if self._participant.open:
            settings.refresh()
        return settings.eta

    @property
    def running(self) -> bool:
        """False once the run should end."""
        return self._participant.open and self._participant.epochs.running

    def attach(
        self,
        model: Any,
        optimizer: Any = None,
        *,
        validate: Validate | None = None,
        state: Mapping[str, Any] | None = None,
        scheduler: Any = None,
        on_validation: OnValidation | None = None,
        local: Sequence[str] = (),
        rule: UserRule | None = None,
    ) -> None:
        """Tie a torch.nn.Module, or a dict of NumPy or CuPy arrays, to the center.

        The first worker to attach provides the center, and every worker returns holding it, with
        random generators that now differ. A dedicated validator never returns.

        `optimizer` and `scheduler` are each one or a list. `step` keeps a scheduler at the run's
        step or, if it needs a score, gives it each periodic validation's.
        `validate(model)` returns a dict of numbers, and is called while `model` holds the center.
        `on_validation(result)` is then called in every worker, from `step` or `finish`.
        `local` names tensors or submodules that each worker keeps for itself.
        `rule(x, c, exchange)` updates a stretch of the weights and of the center, for easgd.
        `state` names further objects to checkpoint, each with `state_dict` and `load_state_dict`.
        After a restart or a resume they are loaded here, as optimizers and schedulers are.
        """
        participant = self._participant
        participant.require_open("attach")
        if participant.replica:
            raise Error("attach() was called twice; put several models in one dict or module")
        given = Arguments(model, optimizer, validate, state, scheduler, on_validation, local, rule)
        participant.attach(given.checked(participant.connection, participant.epochs))

    def epochs(self, n: int | None = None) -> Iterator[int]:
        """Yield every epoch's number in order, until `n` or the end of the run."""
        count = None if n is None else whole(n, "the number of epochs", least=0)
        return self._participant.epochs.count(count)

    def iterations(self, n: int | None = None) -> Iterator[int]:
        """Yield the run's step until it reaches `n`, or the run ends.

        The run's step is all workers' steps divided by `size`. Call `step` once for each number. A
        fast worker may meet a number twice, and a slow one may skip some.
        """
        count = NEVER if n is None else whole(n, "the number of iterations", least=0)
        return self._participant.epochs.steps.count(count, lambda: self.running)

    def batches(self, n: int, batch_size: int) -> Batches:
        """Batches of indices below `n`. One iteration is this worker's share of one epoch.

        Together the workers see each example once an epoch, in a seeded order.
        """
        self._participant.require_open("batches")
        sampler = self._participant.sampler
        return Batches(sampler, sampler.shuffled(whole(n, "the number of examples")), batch_size)

    def loader(self, dataset: Any, batch_size: int | None = 1, **options: Any) -> SizedIterable:
        """This worker's share of each epoch, through a PyTorch DataLoader that gets `options`.

        It shuffles, unless it has `shuffle=False`, a `sampler`, a `batch_sampler` or an iterable
        dataset. Each of those gives the order of the whole run, and not of one worker.
        """
        self._participant.require_open("loader")
        from platoon_like.worker.adapters.torch.loader import make_loader

        own = self._participant
        return make_loader(own.connection, own.epochs, own.sampler, dataset, batch_size, options)

    def average_gradients(self, gradients: Any = None, *, examples: int | None = None) -> None:
        """Under allreduce, and in a warm-up, replace the gradients by all workers' mean now.

        Otherwise that happens as the optimizer steps. So call it before clipping, to clip the
        mean as DDP does. A dict of arrays has no optimizer, and passes the dict of its `gradients`.
        `examples` is this worker's weight in the mean, and defaults as in `step`.
        """
        exchanger = self._participant.attached("average_gradients")
        if examples is not None:
            examples = whole(examples, "average_gradients()'s examples", least=0)
        exchanger.average_gradients(gradients, examples)

    def step(self, examples: int | None = None, **metrics: Any) -> None:
        """Call after each optimizer step. Every τ-th call exchanges with the center.

        `examples` defaults to what `batches` or `loader` yielded since the last step, else 1.
        Metrics may be device tensors: they are read only when reported.
        """
        participant = self._participant
        exchanger = participant.exchanger or participant.attached("step")
        if examples is not None and (type(examples) is not int or examples < 0):
            examples = whole(examples, "step()'s examples", least=0)
        yielded = participant.sampler.trained()
        exchanger.step(yielded if examples is None else examples, metrics)
        if participant.followers:
            participant.follow()

    def sync(self) -> None:
        """Exchange with the center now."""
        self._participant.attached("sync").sync()

    def pull(self) -> None:
        """Overwrite this worker's weights with the center."""
        self._participant.attached("pull").pull()

    def request(self, name: str, payload: Any = None) -> Any:
        """Call a command that was added to the controller, and return its result."""
        self._participant.require_open("request")
        try:
            return self._participant.connection.ask(messages.Custom(name, payload), Any)
        except Error as error:
            raise CommandError(str(error)) from None

    def finish(self, load: Literal["center", "best"] = "center") -> bool:
        """Wait for the other workers and the final validation, then load the result into the model.

        The result is the final center or, with `load="best"`, the center that has scored best.
        Returns True in exactly one worker. The run directory is complete by then.
        """
        self._participant.attached("finish")
        if load not in ("center", "best"):
            raise Error(f'finish() loads "center" or "best", not {load!r:.80}')
        return self._participant.finish(load_best=load == "best")

    def close(self) -> None:
        """Send the last steps to the center and leave without waiting. This also runs at exit."""
        self._participant.close(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        clean_exit = isinstance(error, SystemExit) and not error.code
        self._participant.close(None if clean_exit else error)
