"""A controller with a command of its own, for workers started by hand.

python controller/serve.py -c controller/digits.toml -n 2 --run-dir runs/digits &
PLATOON_LIKE_RUN=runs/digits python workers/digits.py &
PLATOON_LIKE_RUN=runs/digits python workers/digits.py
"""

import argparse
import sys

import platoon_like

parser = argparse.ArgumentParser(description="Serve a run whose workers are started by hand.")
parser.add_argument("-c", "--config", help="a TOML file")
parser.add_argument("-n", "--workers", type=int, help="how many workers")
parser.add_argument("--run-dir", required=True)
parser.add_argument("--resume", action="store_true", help="continue the run in --run-dir")
args = parser.parse_args()
notes: list[object] = []

try:
    controller = platoon_like.Controller(
        args.run_dir, args.config, workers=args.workers, resume=args.resume
    )

    @controller.command
    def note(payload: object) -> list[object]:
        """`worker.request("note", anything)` keeps a note, and returns every worker's so far."""
        notes.append(payload)
        return notes

    sys.exit(controller.serve())
except platoon_like.Error as error:
    print(f"platoon-like: {error}", file=sys.stderr)
    sys.exit(error.exit_status)
