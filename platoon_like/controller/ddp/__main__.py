"""The controller of a DDP script's run. It takes RUN_DIR and LAUNCHER_PID."""

import contextlib
import sys

from platoon_like.controller.ddp.dispatch import Dispatcher
from platoon_like.controller.server import TICK_SECONDS
from platoon_like.ipc import leftovers
from platoon_like.ipc.address import Address
from platoon_like.ipc.channel import Listener
from platoon_like.run.directory import RunDir
from platoon_like.system.process import Process, noting_signals

run, launcher = RunDir(sys.argv[1]), Process.of(int(sys.argv[2]))
address = Address.new(run.path)
leftovers.remove()
# A scheduler's signal reaches every process, and the ranks may yet report. So it is only noted.
with noting_signals(), contextlib.ExitStack() as held:
    held.callback(run.withdraw)
    held.callback(address.clean_up)
    listener = held.enter_context(contextlib.closing(Listener(address)))
    dispatcher = Dispatcher(run, launcher)
    run.publish(address)
    while not dispatcher.ended:
        for request, caller in listener.receive(TICK_SECONDS):
            dispatcher.handle(request, caller)
            if dispatcher.ended:
                break
        dispatcher.tick()
