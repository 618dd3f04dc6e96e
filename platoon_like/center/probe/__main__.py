"""A probe's helper process. Its one argument is its job, as JSON."""

import os
import sys

import msgspec

from platoon_like.center.probe.messages import Own, Visitor
from platoon_like.center.probe.owner import own
from platoon_like.center.probe.visitor import visit

answers = os.dup(1)
os.dup2(2, 1)  # so that what a library prints is not taken for an answer
job = msgspec.json.decode(sys.argv[1], type=Own | Visitor)
for answer in own(job) if isinstance(job, Own) else visit(job):
    os.write(answers, msgspec.json.encode(answer) + b"\n")
