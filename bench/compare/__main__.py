"""Race to a validation score against PyTorch's own ways: python bench/compare

It prints Markdown tables. Run again, it continues from the outcomes in its folder: delete
that after a change to the code.
"""

import argparse
import importlib.util
import sys
from pathlib import Path

import cluster
import parity
from crews import Crews
from learning import learn
from plot import plot, plot_curves
from race import EVERYONE, Entrant, race
from tables import gpt_table, learning_table, parity_table, race_table, switch_table
from trials import TASKS

from platoon_like.hardware.devices import default_devices
from platoon_like.hardware.driver import gpu_count


def entrant(text: str) -> Entrant:
    method, _, tau = text.partition(":")
    if Entrant(method) not in EVERYONE or (tau and int(tau) < 1):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not METHOD or METHOD:TAU; the methods: {'; '.join(map(str, EVERYONE))}"
        )
    return Entrant(method, int(tau)) if tau else Entrant(method)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python bench/compare", description=__doc__)
    add = parser.add_argument
    add("--corpus", help="sentence pairs for workers/translate.py; without them, no translation")
    add("--fashion", help="the folder of Fashion-MNIST, if it is not Debian's")
    add("--workers", type=int, help="default: one a GPU, or two on the CPU if there are fewer")
    add("--only", nargs="+", type=entrant, default=EVERYONE, help="methods, such as DDP easgd:4")
    add("--seeds", type=int, default=5)
    add("--folder", type=Path, default="runs/compare", help="for the outcomes and the plot")
    instead = parser.add_mutually_exclusive_group().add_argument
    for flag, part, text in (
        ("--gpt", race_gpt, "race to DDP's final loss on the GPT"),
        ("--parity", count_examples, "count the examples that auto needs for DDP's final loss"),
        ("--switch", choose_switches, "the same, with the warm-up that the run chooses"),
        ("--machines", join_machines, "train the GPT on two machines, with a slow link too"),
        ("--learning", try_settings, "try the other rules' settings with 2, 4 and 8 workers"),
    ):
        instead(flag, dest="part", action="store_const", const=part, help=f"instead, {text}")
    arguments = parser.parse_args()
    if arguments.seeds < 1 or (arguments.workers is not None and arguments.workers < 2):
        parser.error("a race needs at least one seed and two workers")
    if arguments.corpus and not Path(arguments.corpus).is_file():
        parser.error(f"the corpus {arguments.corpus} is no file")
    return arguments


def race_devices(arguments: argparse.Namespace) -> list[str]:
    workers = arguments.workers or max(gpu_count(), 2)
    # NCCL refuses two processes on one GPU.
    return default_devices(workers) if gpu_count() >= workers else ["cpu"] * workers


def require_matplotlib() -> None:
    if not importlib.util.find_spec("matplotlib"):
        sys.exit("for the plot, install matplotlib and run this again")


def compare(arguments: argparse.Namespace) -> None:
    devices = race_devices(arguments)
    sources = {"Fashion-MNIST": arguments.fashion}
    sources |= {"translation": arguments.corpus} if arguments.corpus else {}
    races = {}
    for name, data in sources.items():
        with Crews(arguments.folder, devices, data) as crews:
            results = race(crews, TASKS[name], arguments.only, len(devices), arguments.seeds)
        races[name] = results
        print(f"{name} on {', '.join(devices)}\n\n{race_table(results, slow=False)}")
        print(f"One worker at half speed\n\n{race_table(results, slow=True)}", flush=True)
    require_matplotlib()
    plot(races, arguments.folder / "comparison.png")


def race_gpt(arguments: argparse.Namespace) -> None:
    devices = race_devices(arguments)
    with Crews(arguments.folder, devices, None) as crews:
        results = parity.race(crews, len(devices), arguments.seeds)
    print(f"GPT on {', '.join(devices)}\n\n{gpt_table(results, slow=False)}")
    print(f"One worker at half speed\n\n{gpt_table(results, slow=True)}", flush=True)
    require_matplotlib()
    plot_curves(results, arguments.folder / "gpt.png")


def count_examples(arguments: argparse.Namespace) -> None:
    results = {}
    for case in parity.CASES:
        data = arguments.fashion if case.name == "Fashion-MNIST" else None
        for workers in (n for n in case.workers if arguments.workers in (None, n)):
            with Crews(arguments.folder, ["cpu"] * workers, data) as crews:
                results[case.name, workers] = parity.parity(crews, case, workers)
    print(parity_table(results))


def choose_switches(arguments: argparse.Namespace) -> None:
    results = {}
    for case in parity.SWITCH_CASES:
        for workers in (n for n in case.workers if arguments.workers in (None, n)):
            with Crews(arguments.folder, ["cpu"] * workers, None) as crews:
                results[case.name, workers] = parity.chosen_switch(crews, case, workers)
    print(switch_table(results))


def join_machines(arguments: argparse.Namespace) -> None:
    with cluster.ClusterCrews(arguments.folder, ["cpu"] * cluster.WORKERS, None) as crews:
        print(cluster.measure(crews))


def try_settings(arguments: argparse.Namespace) -> None:
    columns = []
    for workers in (2, 4, 8):
        with Crews(arguments.folder, ["cpu"] * workers, arguments.fashion) as crews:
            columns.append(learn(crews, workers))
    print(learning_table(columns))


if __name__ == "__main__":
    arguments = parse_arguments()
    (arguments.part or compare)(arguments)
