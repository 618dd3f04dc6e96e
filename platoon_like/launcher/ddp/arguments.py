"""The command line: torchrun's own, with our flags before the script."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from torch.distributed.run import get_args_parser

from platoon_like.errors import UsageError
from platoon_like.launcher.ddp.settings import DDP_RULES_HELP

PROGRAM = "platoon-like torchrun"
OURS = re.compile(r"--(config|set|rule|alpha|tau|run-dir)(=.*)?|-c(.+)?", re.DOTALL)


def parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our flags, and the arguments that are torchrun's and the script's."""
    ours, theirs = _parser(), get_args_parser()
    theirs.prog, theirs.epilog = PROGRAM, ours.format_help()
    theirs.formatter_class, theirs.exit_on_error = argparse.RawDescriptionHelpFormatter, False
    # Only torchrun's parser can tell where the script begins. Ours pass there as one of its own.
    try:
        of_script = theirs.parse_args(list(map(_disguised, arguments))).training_script_args
    except argparse.ArgumentError as error:
        ours.parse_known_args(arguments)  # which ends here, if the flag was one of ours
        raise UsageError(str(error)) from None
    script = len(arguments) - len(of_script) - 1
    flags, others = ours.parse_known_args(arguments[:script])
    return flags, [*others, *arguments[script:]]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(PROGRAM, argparse.SUPPRESS, add_help=False, allow_abbrev=False)
    add = parser.add_argument_group("platoon-like's own options, before the script").add_argument
    add("-c", "--config", type=Path, help="A TOML file; flags override it.")
    add("--set", action="append", metavar="KEY=VALUE", help="As in sync.worth=0. May repeat.")
    add("--rule", help=DDP_RULES_HELP)
    add("--alpha", help="The share of the gap that an exchange closes, 0 to 1.")
    add("--tau", help="Steps between exchanges, or auto.")
    add("--run-dir", type=Path, help="Default: a new one under runs/.")
    return parser


def _disguised(argument: str) -> str:
    """A flag of ours as one of torchrun's that also takes a value. Other arguments are kept."""
    if not (flag := OURS.fullmatch(argument)):
        return argument
    return "--role=given" if flag[2] or flag[3] else "--role"
