"""The controller's side of a run. It never imports the worker's side.

It has one loop, and a thread that writes checkpoints. `dispatch.py` builds the classes below, and
routes each request to one of them. An exception in any of them fails the run and is shown.

- `members/roster.py`: who is in the run and who leads. Only it changes a worker's status.
- `members/admission.py`: how a worker gets from connecting to its first step.
- `members/watchdog.py`: whether a worker has frozen or hung.
- `members/failures.py` makes one `Failure` of a worker's failure, however it was noticed.
  `members/policy.py` then chooses to restart it, go on without it or fail the run.
- `validation.py`: when the center is validated, and which score is best.
- `checkpoint.py` and `resume.py`: when a checkpoint is taken, and what a resume takes from it.
- `phases/`: who waits for whom, and when lockstep ends or comes back.
- `period.py`: what τ is, when it is "auto".
- `data.py`: which batches are still to be trained on.
- `cluster/plan.py`: what the machines do next.
- `lifecycle.py`: whether the run is over, and how it ended. Nothing else ends a run.
"""
