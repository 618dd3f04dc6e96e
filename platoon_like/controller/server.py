"""The controller's loop, and the release of everything that it holds when it ends."""

import contextlib
import signal
import threading
import traceback

from platoon_like.controller.dispatch import Commands, Dispatcher
from platoon_like.controller.lifecycle import Ending
from platoon_like.controller.lone import LoneDispatcher
from platoon_like.controller.members.roster import Mode
from platoon_like.errors import Error
from platoon_like.ipc import environment, leftovers
from platoon_like.ipc.address import Address
from platoon_like.ipc.channel import Listener
from platoon_like.ipc.messages import Problem
from platoon_like.run import timeline
from platoon_like.run.directory import RunDir
from platoon_like.run.log import Log
from platoon_like.run.opening import Keys
from platoon_like.system.process import Process, noting_signals

TICK_SECONDS = 0.1
SAVING_TICK_SECONDS = 0.005  # the thread that writes a checkpoint cannot wake the loop


def serve(
    run: RunDir,
    mode: Mode,
    commands: Commands,
    keys: Keys,
    parent: Process | None = None,
    stop: threading.Event | None = None,
) -> int:
    """Serve a claimed run until it ends or `parent` dies, and return the exit status."""
    address = Address.new(run.path)
    kind = LoneDispatcher if mode is Mode.LONE else Dispatcher
    leftovers.remove()
    try:
        with noting_signals() as signals, contextlib.ExitStack() as held:
            held.callback(run.withdraw)
            held.callback(address.clean_up)
            listener = held.enter_context(contextlib.closing(Listener(address)))
            dispatcher = kind(run, mode, address, commands, keys)
            config, lifecycle, log = dispatcher.config, dispatcher.lifecycle, dispatcher.log
            held.enter_context(timeline.collecting(run, config, log.warn))
            if mode is Mode.LAUNCHED:  # in case the launcher is gone
                held.callback(environment.kill_launched, str(run), range(len(config.devices)))
            held.callback(dispatcher.close)
            run.publish(address)
            try:
                _loop(dispatcher, listener, signals, parent, stop or threading.Event())
            except Exception as error:
                log.say(f"a bug in the controller:\n{traceback.format_exc()}")
                lifecycle.fail(Problem(f"the controller failed: {Problem.of(error).message}"))
    except Error as error:
        Log(run).say(f"failed: {error}")
        with contextlib.suppress(Error):
            run.mark_ended("failed", str(error))
        return error.exit_status
    return lifecycle.exit_status


def _loop(
    dispatcher: Dispatcher,
    listener: Listener,
    signals: list[signal.Signals],
    parent: Process | None,
    stop: threading.Event,
) -> None:
    lifecycle, checkpointer = dispatcher.lifecycle, dispatcher.checkpointer

    def heed_signals() -> None:
        while signals:
            lifecycle.interrupt(signals.pop(0))

    def heed_stop() -> None:
        if stop.is_set():
            stop.clear()
            lifecycle.stop("stop", asked=True)

    while not lifecycle.over():
        tick = SAVING_TICK_SECONDS if checkpointer.busy else TICK_SECONDS
        for request, caller in listener.receive(tick):
            heed_signals()  # the signal that ended a worker is the cause, not its death
            dispatcher.handle(request, caller)
            heed_stop()  # a command's own stop() counts before its reply is sent
            if lifecycle.over() or checkpointer.busy:
                break
        heed_signals()
        heed_stop()
        if parent and not parent.alive():
            lifecycle.abort(Ending("interrupted", "the launcher was killed", 128 + signal.SIGHUP))
        dispatcher.tick()
