"""What the controller does for torchrun's ranks and for the user's commands."""

import time

from msgspec.structs import replace

from platoon_like.config import placement
from platoon_like.controller.center import CenterOwner
from platoon_like.controller.context import Context, Part
from platoon_like.controller.ddp.reporter import NO_DDP, DDPReporter, QuietLog
from platoon_like.controller.members.roster import Mode, Roster, Status
from platoon_like.controller.placement import Placement
from platoon_like.controller.reporting.reporter import summarise
from platoon_like.controller.settings import LiveSettings
from platoon_like.errors import Error, UsageError
from platoon_like.ipc import environment, messages
from platoon_like.ipc.address import Address
from platoon_like.ipc.block import Block
from platoon_like.ipc.channel import Caller
from platoon_like.run.directory import RunDir
from platoon_like.run.summary import State, StepSeconds, Summary
from platoon_like.system import shared_memory
from platoon_like.system.process import Process

STARTING = "the script has yet to train"


class Dispatcher(Part):
    def __init__(self, run: RunDir, address: Address, launcher: Process) -> None:
        config = run.read_config()
        block = Block.create(address.block, len(config.run.devices))
        self._context = Context(run, config, block, Roster(config, Mode.LAUNCHED), QuietLog(run))
        super().__init__(self._context)
        self._address, self._launcher = address, launcher
        self._settings = LiveSettings(self._context)
        self._settings.count(self._roster.size)
        self._center: CenterOwner | None = None
        self._state: State = "starting"
        self._reason: str | None = None
        self._seconds, self._unstuck_at = 0.0, time.monotonic()
        self._reporter = DDPReporter(self._context, self.summary)
        self._be_with_ddp(STARTING, for_good=False)
        self._reporter.start(resumed=False)
        self._settings.warn_if_frozen()

    @property
    def ended(self) -> bool:
        return self._state not in ("starting", "running")

    def handle(self, request: messages.Request, caller: Caller) -> None:
        try:
            if isinstance(request, messages.Command):
                caller.reply(self._serve_user(request))
            else:
                caller.reply(self._serve_rank(request))
        except Error as error:
            caller.refuse(error)

    def tick(self) -> None:
        if self._state == "running":
            self._seconds = time.monotonic() - self._block.started
            self._settings.measure(summarise(m, self._block) for m in self._roster.training())
            self._reporter.progress()

    def is_stuck(self) -> bool:
        """Whether torchrun is. It never returns from asking a machine that has frozen."""
        now, ranks = time.monotonic(), self._roster.members
        if not (self._block.parted and any(rank.process.unreaped() for rank in ranks)):
            self._unstuck_at = now
        return now > self._unstuck_at + self._config.cluster.timeout_seconds

    def end(self, state: State, reason: str) -> None:
        self.tick()
        self._state, self._reason = state, reason
        if staying := self._settings.staying:
            is_plain = staying == STARTING and state == "finished"
            self._be_with_ddp(NO_DDP if is_plain else staying, for_good=True)
        for member in self._roster.training():
            self._roster.move(member, Status.GONE)
        self._reporter.end()

    def close(self) -> None:
        if center := self._center:
            self._center = None
            center.close()
            shared_memory.remove(self._address.center)

    def summary(self) -> Summary:
        block, members = self._block, [m for m in self._roster.members if m.began]
        slots = block.slots[: self._roster.size]
        return Summary(
            state=self._state,
            reason=self._reason,
            examples=block.examples,
            seconds=self._seconds,
            sync=self._settings.now(),
            center=self._center.location if self._center else None,
            workers=[summarise(member, block) for member in members],
            step_seconds=StepSeconds(
                max(slot.ddp_step_seconds for slot in slots) or None,
                max(slot.switched_step_seconds for slot in slots) or None,
            ),
        )

    def _serve_user(self, request: messages.Command) -> object:
        match request:
            case messages.Status():
                return self.summary()
            case messages.Set():
                if {"eta", "sync.eta"} & request.changes.keys():
                    raise UsageError("under torchrun the learning rate is the script's own")
                warnings = self._settings.change(request.changes)
                self._reporter.set(request.changes)
                return messages.Changed(self._settings.now(), warnings)
            case messages.Save():
                if not (self._center and self._settings.switched_at is not None):
                    raise Error("the run is with DDP, and has no center; the script itself saves")
                self._center.save()
                return messages.Written(str(self._run.center), self._block.examples)
            case messages.Valid():
                raise Error("under torchrun only the script evaluates; what it sees is the center")
            case messages.Stop():
                raise Error(
                    "under torchrun the script owns its loop, and cannot be asked to finish. "
                    f"`platoon-like save` writes the center, and `kill {self._launcher.pid}` "
                    "sends the ranks SIGTERM"
                )
        raise Error("under torchrun the controller has no commands of yours")

    def _serve_rank(self, request: messages.Request) -> object:
        match request:
            case messages.Connect():
                return self._connect(request)
            case messages.CheckPath():
                center, device = self._center or self._plan_a_center(), request.weights_device
                room = center.room_for(request.layout)
                return center.placement.path_check(request.rank, room, device)
            case messages.PathChecked() if self._center:
                self._center.placement.confirm_path(request.rank, request.finding)
            case messages.Attach() if self._center:
                self._settings.learn_rate(request.rate)
                if handle := self._center.admit(request.layout):
                    self._reporter.center(handle, request.layout)
                return messages.Attached(self._center.handle, request.rank == 0, None)
            case messages.GetSettings():
                return self._settings.sync
            case messages.Located():
                self._roster.machines = request.machines
            case messages.Stays():
                self._be_with_ddp(request.reason or NO_DDP, request.for_good)
                self._reporter.stays(request.reason or NO_DDP, request.for_good)
            case messages.Switched():
                settings = self._settings
                settings.warming_up, settings.staying = False, None
                settings.switched_at = request.step
                self._reporter.switched(request.reason)
            case messages.Timed():
                self._reporter.timed(request.one_bit)
            case messages.Returned():
                self._reporter.returned(self._settings.switched_at, request.step, request.reason)
                self._be_with_ddp(request.reason, for_good=True)
            case messages.Remark():
                self._log.warn(request.text)
            case messages.TorchrunEnded():
                self.end(request.state, request.reason)
            case _:
                raise Error("this run is torchrun's, and takes no Worker")
        return None

    def _connect(self, request: messages.Connect) -> messages.Connected:
        roster, rank = self._roster, request.rank
        if rank is None or not 0 <= rank < roster.size:
            raise Error("this run is torchrun's, and takes no Worker")
        if (earlier := roster.members[rank]).process.alive():
            raise Error(f"rank {rank} is process {earlier.process.pid}")  # and this, its child
        if earlier.began:  # torchrun has restarted them all
            roster.move(earlier, Status.GONE)
            roster.replace(earlier)
            if rank == 0:
                environment.kill_ranks(str(self._run), but_those_with=request.process)
                self._reporter.restarted()
        member = roster.admit(request.process, rank, request.device)
        roster.move(member, Status.TRAINING)
        self._reporter.connected(member)
        if self._state == "starting":
            self._state, self._block.started = "running", time.monotonic()
            self._reporter.record()
        affinity = placement.affinity_of(self._config, rank)
        return messages.Connected(rank, False, member.device, member.restarts, affinity, False)

    def _plan_a_center(self) -> CenterOwner:
        """Only now are the ranks' devices known. Ranks that each see one GPU all call it cuda:0."""
        config, devices = self._config, [member.device for member in self._roster.members]
        config.run = replace(config.run, devices=devices)
        if config.sync.center == "auto" and len(set(devices)) < len(devices):
            config.sync = replace(config.sync, center="host")
        where = Placement(self._context, self._address.center)
        self._center = CenterOwner(self._context, where, None)
        return self._center

    def _be_with_ddp(self, reason: str, for_good: bool) -> None:
        self.close()
        settings = self._settings
        settings.warming_up = not for_good
        settings.staying, settings.switched_at = reason, None
