"""Compare what it takes to reach DDP's final loss: python bench/compare PART

It prints Markdown tables. Run again, it continues from the outcomes in its folder: delete
that after a change to the code.
"""

import argparse
import os
from collections.abc import Iterator
from itertools import starmap
from pathlib import Path
from typing import TypeVar

import cluster
import parity
import period
import race
import rules
import unchanged_examples
import uneven
from cluster_crews import ClusterCrews
from crews import Crews
from tables import table

from platoon_like.hardware.devices import default_devices
from platoon_like.hardware.driver import gpu_count

Case = TypeVar("Case", parity.Case, unchanged_examples.Case)


def time_to_the_loss(arguments: argparse.Namespace) -> None:
    workers = arguments.workers or max(gpu_count(), 2)
    # NCCL refuses two processes on one GPU.
    devices = default_devices(workers) if gpu_count() >= workers else ["cpu"] * workers
    for name in arguments.tasks or race.TASKS:
        if name == "translation" and not arguments.corpus:
            print("translation is left out, since there is no --corpus")
            continue
        data = arguments.corpus if name == "translation" else None
        with Crews(arguments.folder, devices, data) as crews:
            print(
                f"{name} on {', '.join(devices)}\n\n{race.race(crews, name, workers)}", flush=True
            )


def examples_to_the_loss(arguments: argparse.Namespace) -> None:
    print(
        table(parity.HEAD, starmap(parity.row, _chosen(arguments, arguments.tasks, parity.CASES)))
    )


def examples_of_an_unchanged_script(arguments: argparse.Namespace) -> None:
    cases = _chosen(arguments, arguments.tasks, unchanged_examples.CASES)
    rows = (row for crews, case in cases for row in unchanged_examples.rows(crews, case))
    print(table(unchanged_examples.HEAD, rows))


def cost_of_the_period(arguments: argparse.Namespace) -> None:
    cases = _chosen(arguments, arguments.tasks or ["GPT"], parity.CASES)
    print(table(period.HEAD, starmap(period.row, cases)))


def other_rules(arguments: argparse.Namespace) -> None:
    columns = []
    for workers in rules.WORKERS:
        with Crews(arguments.folder, ["cpu"] * workers, arguments.fashion) as crews:
            columns.append(rules.accuracies(crews, workers))
    rows = zip(rules.SETTINGS, *columns, strict=True)
    print(table(rules.HEAD, ([*map(str, setting), *cells] for setting, *cells in rows)))


def across_a_slow_link(arguments: argparse.Namespace) -> None:
    if arguments.workers in (None, 2):
        with ClusterCrews(arguments.folder, ["cpu"] * 2, None) as crews:
            for report in cluster.race_of_workers(crews):
                print(report, flush=True)
    if arguments.workers in (None, 4):
        with ClusterCrews(arguments.folder, ["cpu"] * 4, None) as crews:
            print(cluster.shapes(crews))


def an_unchanged_script_across_a_slow_link(arguments: argparse.Namespace) -> None:
    with ClusterCrews(arguments.folder, ["cpu"] * 2, None) as crews:
        print(cluster.race_of_an_unchanged_script(crews, arguments.against))


def an_unchanged_script_with_uneven_steps(arguments: argparse.Namespace) -> None:
    if not arguments.corpus:
        raise SystemExit("translation needs a --corpus")
    with Crews(arguments.folder, ["cpu"] * uneven.RANKS, arguments.corpus) as crews:
        print(uneven.race(crews, len(os.sched_getaffinity(0)) >= uneven.RANKS))


def _chosen(
    arguments: argparse.Namespace, names: list[str] | None, cases: list[Case]
) -> Iterator[tuple[Crews, Case]]:
    for case in cases:
        if case.name in (names or [case.name]) and arguments.workers in (None, case.workers):
            data = arguments.fashion if case.name == "Fashion-MNIST" else None
            with Crews(arguments.folder, ["cpu"] * case.workers, data) as crews:
                yield crews, case


PARTS = {
    "time": time_to_the_loss,
    "examples": examples_to_the_loss,
    "unchanged-examples": examples_of_an_unchanged_script,
    "unchanged-time": an_unchanged_script_across_a_slow_link,
    "unchanged-uneven": an_unchanged_script_with_uneven_steps,
    "period": cost_of_the_period,
    "rules": other_rules,
    "machines": across_a_slow_link,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python bench/compare", description=__doc__)
    add = parser.add_argument
    add("part", choices=PARTS)
    add("--tasks", nargs="+", help="only these, named as in the tables")
    add("--workers", type=int, help="for time, the default is one a GPU, or two on the CPU")
    add("--corpus", help="sentence pairs for workers/translate.py")
    add("--fashion", help="the folder of Fashion-MNIST, if it is not Debian's")
    add(
        "--against",
        metavar="PYTHON",
        help="for unchanged-time: race the --rule auto that it has too",
    )
    add("--folder", type=Path, default="runs/compare", help="for the outcomes")
    arguments = parser.parse_args()
    known = race.TASKS if arguments.part == "time" else {case.name: case for case in parity.CASES}
    if unknown := [name for name in arguments.tasks or [] if name not in known]:
        parser.error(f"there is no task {unknown[0]!r}; there are {'; '.join(known)}")
    if arguments.workers is not None and arguments.workers < 2:
        parser.error("a comparison needs at least two workers")
    if arguments.corpus and not Path(arguments.corpus).is_file():
        parser.error(f"the corpus {arguments.corpus} is no file")
    return arguments


if __name__ == "__main__":
    arguments = parse_arguments()
    PARTS[arguments.part](arguments)
