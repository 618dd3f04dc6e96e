"""The controller's process, as the launcher or a script that is run alone starts it.

Its arguments are MODE RUN_DIR PARENT_PID [KEYS_AS_JSON].
"""

import os
import shutil
import sys

import msgspec

from platoon_like.controller.members.roster import Mode
from platoon_like.controller.server import serve
from platoon_like.run.directory import RunDir
from platoon_like.run.opening import Keys
from platoon_like.system.process import Process

mode, run, parent = Mode(sys.argv[1]), RunDir(sys.argv[2]), Process.of(int(sys.argv[3]))
keys = msgspec.json.decode(sys.argv[4], type=Keys) if sys.argv[4:] else Keys([])
try:
    status = serve(run, mode, commands={}, keys=keys, parent=parent)
finally:
    if mode is Mode.LONE:
        shutil.rmtree(run.path, ignore_errors=True)
sys.stderr.flush()
os._exit(status)  # a thread that still waits for another machine would crash Python's own exit
