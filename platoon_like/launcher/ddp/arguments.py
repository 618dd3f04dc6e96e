"""The command line: torchrun's own, with our flags before the script."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from torch.distributed.run import get_args_parser

PROGRAM = "platoon-like torchrun"
FLAGS = {
    "--config": "A TOML file; flags override it.",
    "--set": "A config key, as in sync.worth=0. May repeat.",
    "--rule": "auto, which is the default, easgd or allreduce.",
    "--alpha": "The share of the gap that an exchange closes, 0 to 1.",
    "--tau": "Steps between exchanges, or auto.",
    "--run-dir": "Default: a new one under runs/.",
}


def parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our flags, and the arguments that are torchrun's and the script's."""
    theirs = get_args_parser()
    theirs.prog = PROGRAM
    theirs.epilog = "Also, before the script: " + " ".join(f"{k}: {v}" for k, v in FLAGS.items())
    # Only torchrun's parser can tell where the script begins. Ours pass there as one of its own.
    of_script = theirs.parse_args(list(map(_disguised, arguments))).training_script_args
    script = len(arguments) - len(of_script) - 1
    ours = argparse.ArgumentParser(PROGRAM, add_help=False, allow_abbrev=False)
    ours.add_argument("--config", "-c", type=Path)
    ours.add_argument("--set", action="append")
    for flag in ("--rule", "--alpha", "--tau"):
        ours.add_argument(flag)
    ours.add_argument("--run-dir", type=Path)
    flags, others = ours.parse_known_args(arguments[:script])
    return flags, [*others, *arguments[script:]]


def _disguised(argument: str) -> str:
    flag, equals, value = argument.partition("=")
    return f"--role{equals}{value}" if flag in (*FLAGS, "-c") else argument
