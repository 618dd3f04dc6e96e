"""It takes RUN_DIR and LAUNCHER_PID."""

import contextlib
import sys

from platoon_like.controller.ddp.dispatch import Dispatcher
from platoon_like.controller.server import TICK_SECONDS
from platoon_like.ipc import environment, leftovers
from platoon_like.ipc.address import Address
from platoon_like.ipc.channel import Listener
from platoon_like.run.directory import RunDir
from platoon_like.system.process import Process, noting_signals

STUCK = "torchrun has not noticed that a rank has ended; the machine at its endpoint may be frozen"

run, launcher = RunDir(sys.argv[1]), Process.of(int(sys.argv[2]))
address = Address.new(run.path)
leftovers.remove()
# A scheduler's signal reaches every process, and the ranks may yet save. So it is only noted.
with noting_signals(), contextlib.ExitStack() as held:
    held.callback(run.withdraw)
    held.callback(address.clean_up)
    listener = held.enter_context(contextlib.closing(Listener(address)))
    dispatcher = held.enter_context(contextlib.closing(Dispatcher(run, address, launcher)))
    run.publish(address)
    while not dispatcher.ended:
        for request, caller in listener.receive(TICK_SECONDS):
            dispatcher.handle(request, caller)
            if dispatcher.ended:
                break
        if not launcher.alive():
            environment.kill_ranks(str(run))
            dispatcher.end("interrupted", "the launcher was killed")
        elif not dispatcher.ended and dispatcher.is_stuck():
            environment.kill_ranks(str(run))
            dispatcher.end("failed", STUCK)
            print(f"platoon-like: {STUCK}", file=sys.stderr)
            held.callback(launcher.kill)
        dispatcher.tick()
