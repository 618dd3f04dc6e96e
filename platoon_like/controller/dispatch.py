"""Builds the controller's classes, and routes each request to one of them.

Nothing here blocks. A request that cannot be answered yet is kept, and `_advance` answers
whatever has become possible.
"""

import time
from collections.abc import Callable, Mapping
from typing import Any

from platoon_like.config import resolve
from platoon_like.controller import resume
from platoon_like.controller.center import CenterOwner
from platoon_like.controller.checkpoint import Checkpointer
from platoon_like.controller.cluster.cluster import Cluster
from platoon_like.controller.context import Context
from platoon_like.controller.data import DataTracker
from platoon_like.controller.lifecycle import Lifecycle
from platoon_like.controller.members.admission import Admission
from platoon_like.controller.members.failures import Failures
from platoon_like.controller.members.roster import Member, Mode, Roster, Status
from platoon_like.controller.members.watchdog import Watchdog
from platoon_like.controller.parts import Coordinator, Parts
from platoon_like.controller.phases import Phases
from platoon_like.controller.placement import Placement
from platoon_like.controller.reporting import advice
from platoon_like.controller.reporting.reporter import Reporter, summarise
from platoon_like.controller.settings import LiveSettings
from platoon_like.controller.validation import Validations
from platoon_like.errors import Error
from platoon_like.ipc import messages
from platoon_like.ipc.address import Address
from platoon_like.ipc.block import Block
from platoon_like.ipc.channel import Caller
from platoon_like.ipc.messages import Problem, WorkerState
from platoon_like.run.checkpoint import Manifest, Position
from platoon_like.run.directory import RunDir
from platoon_like.run.log import Log
from platoon_like.run.opening import Keys
from platoon_like.run.summary import Summary

OVERRUN_SECONDS = 30  # of training after a stop, before the user is told
REPORT_SECONDS = 1  # how often workers are prompted to report their metrics

Commands = Mapping[str, Callable[[Any], Any]]


class Dispatcher(Coordinator):
    LOG, LIFECYCLE = Log, Lifecycle

    def __init__(
        self, run: RunDir, mode: Mode, address: Address, commands: Commands, keys: Keys
    ) -> None:
        self.config, self.log = config, log = run.read_config(), self.LOG(run)
        origin, self._commands, self._prompted = run.checkpoints.newest(), commands, 0.0
        block = Block.create(address.block, len(config.run.devices))
        earlier, machines = origin.manifest.workers if origin else [], run.machines(config)
        context = Context(run, config, block, Roster(config, mode, earlier, machines), log)
        settings, data = LiveSettings(context), DataTracker(context)
        validations = Validations(context)
        if origin:
            settings.restore(resume.live_settings(origin, config.sync, keys.flagged))
            data.restore(resume.position(origin, config))
            resume.restore_slots(origin, config, block)
            validations.restore(origin.manifest.validation)
        center = CenterOwner(context, Placement(context, address.center), origin)
        self.checkpointer = Checkpointer(context, center, data, self._manifest)
        reporter = Reporter(context, self.summary)
        parts = Parts(context, center, data, settings, validations, self.checkpointer, reporter)
        super().__init__(parts)
        self.lifecycle = lifecycle = self.LIFECYCLE(parts)
        self._admission = Admission(parts, lifecycle)
        self._phases = Phases(parts, lifecycle, self._admission, origin)
        self._failures = Failures(parts, lifecycle, self._phases)
        self._watchdog = Watchdog(parts, lifecycle, self._phases, self._failures)
        self._cluster = Cluster(parts, lifecycle, self._phases)
        reporter.start(resumed=origin is not None)
        reporter.advise(settings.sync)
        settings.warn_if_frozen()
        lifecycle.look_for_a_reason()

    def handle(self, request: messages.Request, caller: Caller) -> None:
        """Serve one request. An Error refuses it; any other exception is a bug and ends the run."""
        try:
            if isinstance(request, messages.Command):
                self._serve_user(request, caller)
            elif isinstance(request, messages.Connect):
                caller.reply(self._admission.connect(request))
            elif isinstance(request, messages.OfDDP):
                raise Error("this run is not torchrun's")
            elif not 0 <= request.rank < len(self._roster.members):
                raise Error(f"the run has no rank {request.rank}")
            else:
                self._serve_member(self._roster.members[request.rank], request, caller)
        except Error as error:
            caller.refuse(error)
        self._advance()

    def tick(self) -> None:
        """Do what depends on time and not on a request. The loop calls it ten times a second."""
        self._failures.notice_deaths()
        self._watch()
        if time.monotonic() - self._prompted > REPORT_SECONDS:
            self._prompted = time.monotonic()
            self._block.notify()
        self._settings.measure(summarise(m, self._block) for m in self._roster.training())
        self._phases.review(self._cluster.all_workers())
        self._cluster.tick()
        self._advance()
        self._reporter.progress()

    def close(self) -> None:
        self._cluster.close()
        self.lifecycle.close()

    def summary(self) -> Summary:
        lifecycle = self.lifecycle
        return Summary(
            state=lifecycle.state,
            reason=lifecycle.reason,
            examples=self._block.examples,
            seconds=lifecycle.seconds,
            progress=self._cluster.progress or None,
            sync=self._settings.now(ending=lifecycle.reason is not None),
            center=self._center.location,
            best=self._validations.best,
            last=self._validations.last,
            workers=self._cluster.all_workers(),
        )

    def _serve_user(self, request: messages.Command, caller: Caller) -> None:
        match request:
            case messages.Status():
                caller.reply(self.summary())
            case messages.Stop():
                self.lifecycle.stop("stop", asked=True)
                caller.reply(self.summary())
            case messages.Custom():
                caller.reply(_call(self._commands, request))
            case _ if self.lifecycle.ended:
                caller.reply(None)
            case _ if not self._machines.leads:
                raise Error("only machine 0 takes this command; give it the run's own directory")
            case messages.Valid():
                self._validations.request(caller)
            case messages.Save():
                self.checkpointer.request(caller)
            case messages.Set():
                caller.reply(self._set(request.changes))

    def _set(self, changes: dict[str, Any]) -> messages.Changed:
        """Apply a `set`. The reply repeats its warnings, since the user may not see the log."""
        known = self._reporter.advise(self._settings.sync)
        warnings = self._settings.change(changes)
        self._reporter.set(changes)
        warnings += [w for w in self._reporter.advise(self._settings.sync) if w not in known]
        return messages.Changed(self.summary().sync, warnings)

    def _serve_member(self, member: Member, request: messages.FromWorker, caller: Caller) -> None:
        match request:
            case messages.Started():
                if member.status is Status.STARTING:
                    member.process = request.process
            case messages.Leave():
                self._failures.leave(member, request)
                caller.reply()
            case messages.Exited():
                caller.reply(self._failures.exited(member, request))
            case _ if self.lifecycle.aborted or not member.present:
                raise Error("the run has ended")
            case (
                messages.CheckPath() | messages.PathChecked() | messages.Attach() | messages.Ready()
            ):
                self._admission.handle(member, request, caller)
            case messages.Arrive() | messages.Done() | messages.AwaitLockstep():
                self._phases.current.handle(member, request, caller)
            case messages.Report():
                member.metrics, member.progress = request.metrics, request.progress
                if time.monotonic() > self.lifecycle.stopped_at + OVERRUN_SECONDS:
                    self._reporter.warn(advice.overrun(self._machines.rank(member.rank)))
            case messages.OfferValidation():
                caller.reply(self._validations.assign(member))
            case messages.Validated():
                self._validations.complete(member, request)
                self._reporter.validation(request.score, request.best)
                caller.reply()
            case messages.GetResults():
                caller.reply(self._validations.results[request.first :])
            case messages.Epoch():
                if request.positions:
                    self._data.learn_epoch(request.positions, request.examples)
                self._validations.learn_epoch(request.examples)
                caller.reply()
            case messages.Compare():
                self._data.compare(request.name, request.fingerprint)
                caller.reply()
            case messages.ClaimBatch():
                caller.reply(self._data.claim(member, request.before, request.batch_size))
            case messages.AwaitBatches():
                self._data.wait(member, request.before, caller)
            case messages.GetSettings():
                caller.reply(self._settings.sync)
            case messages.Saved():
                saved = self._phases.current.label(member, request)
                self.checkpointer.receive(member, saved, caller)
            case messages.FirstStep():
                member.has_stepped, self._settings.rate_is_used = True, request.uses_rate
                self._data.budget_in_steps = request.budget_in_steps
                self._reporter.first_step(request, self._settings.among(self._machines.own))
                self._reporter.advise(self._settings.sync)
                caller.reply()
            case messages.Idle():
                self._roster.move(member, Status.IDLE, caller)
                member.has_stepped |= member.is_validator  # a validator's only work

    def _advance(self) -> None:
        self._cluster.receive()
        if not self.lifecycle.ended:
            self._block.lead = self._roster.appoint_lead()
            self._admission.load()
            self._phases.advance()
            self._settings.count(len(self._roster.training()))
        self.lifecycle.advance()
        self._cluster.send()

    def _watch(self) -> None:
        self._watchdog.look()

    def _manifest(self, position: Position, states: dict[int, WorkerState]) -> Manifest:
        return Manifest(
            config=resolve.dump(self.config),
            live=self._settings.sync,
            layout=self._center.layout,
            seconds=self.lifecycle.seconds,
            position=position,
            workers=self._cluster.own_workers(),
            states=states,
            all_syncs=self._block.all_syncs,
            validation=self._validations.state,
            warmed_up=self._phases.warmed_up,
            switched_at=self._settings.switched_at,
            returned_at=self._settings.returned_at,
            timings=self._phases.timings,
        )


def _call(commands: Commands, request: messages.Custom) -> Any:
    if (name := request.name) not in commands:
        known = ", ".join(commands) or "none; add one with @controller.command"
        raise Error(f"the controller has no command {name!r} (it has: {known})")
    try:
        return commands[name](request.payload)
    except (Exception, SystemExit) as error:
        raise Error(f"the command {name!r} raised {Problem.of(error).message}") from None
