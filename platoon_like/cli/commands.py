"""The `platoon-like` command line: its subcommands and their flags."""

import json
import sys
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from typer import Argument, Option

from platoon_like.cli import display
from platoon_like.cli.live.viewer import viewing
from platoon_like.client import Client
from platoon_like.config import entries
from platoon_like.config.entries import Entry
from platoon_like.config.resolve import resolve
from platoon_like.controller.members.roster import Mode
from platoon_like.controller.server import serve
from platoon_like.errors import Error, UsageError
from platoon_like.launcher.ddp.command import execute
from platoon_like.launcher.ddp.settings import DDP_RULES_HELP
from platoon_like.launcher.script import Script
from platoon_like.launcher.supervisor import supervise
from platoon_like.launcher.torchrun import open_run
from platoon_like.run.directory import RunDir
from platoon_like.run.opening import opening
from platoon_like.system import extras

app = typer.Typer(
    help="Train one model on all the GPUs of one machine by elastic averaging SGD.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ConfigFile = Annotated[
    Path | None, Option("--config", "-c", help="A TOML file; flags override it.")
]
Workers = Annotated[
    str | None,
    Option("--workers", "-n", metavar="N", help="How many workers. Default: one a GPU, else two."),
]
Devices = Annotated[
    str | None, Option(metavar="LIST", help="One device a worker, as in cuda:0,cuda:1.")
]
Alpha = Annotated[
    str | None, Option(metavar="A", help="The share of the gap that an exchange closes, 0 to 1.")
]
RuleName = Annotated[
    str | None,
    Option(metavar="NAME", help="How workers average. With auto, DDP's settings carry over."),
]
Tau = Annotated[str | None, Option(metavar="T", help="Steps between exchanges, or auto.")]
Eta = Annotated[str | None, Option(metavar="E", help="The learning rate.")]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Any config key, as in stop.epochs=20. May repeat."),
]
Resume = Annotated[
    bool, Option("--resume", help="Continue the run in --run-dir, or start one if there is none.")
]
ScriptName = Annotated[Path, Argument(help="The worker script.")]
AsModule = Annotated[bool, Option("-m", help="SCRIPT is a module's name, as for python -m.")]
Arguments = Annotated[list[str] | None, Argument(help="The script's arguments, after --.")]
Directory = Annotated[Path, Argument(metavar="DIR", help="The run directory.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]


@app.command()
def run(
    script: ScriptName,
    arguments: Arguments = None,
    module: AsModule = False,
    config: ConfigFile = None,
    workers: Workers = None,
    devices: Devices = None,
    run_dir: Annotated[Path | None, Option(help="Default: a new one under runs/.")] = None,
    resume: Resume = False,
    rule: RuleName = None,
    alpha: Alpha = None,
    tau: Tau = None,
    eta: Eta = None,
    overrides: Overrides = None,
    trace: Annotated[bool, Option("--trace", help="Write a timeline, trace.json.")] = False,
) -> None:
    """Start the controller, and the script once for each device."""
    if resume and not run_dir:
        raise UsageError("--resume needs --run-dir")
    flags = _flags(workers, devices, rule, alpha, tau, eta, overrides)
    if trace:
        flags.append(entries.checked("run.trace", True, "--trace"))
    file = entries.from_file(config) if config else None
    command = Script(str(script), arguments or [], module)
    directory, opener = open_run(run_dir, command, file, flags, resume)
    with viewing(directory):
        raise typer.Exit(supervise(opener, command, interactive=True))


@app.command(
    add_help_option=False,
    context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False},
)
def torchrun(arguments: Arguments = None) -> None:
    """Run a DDP script unchanged, with all of torchrun's flags."""
    extras.require("torch", "platoon-like torchrun")
    from platoon_like.launcher.ddp.arguments import parse  # which imports PyTorch
    from platoon_like.launcher.ddp.torchrun import launch

    ours, theirs = parse(arguments or [])
    flags = _flags(None, None, ours.rule, ours.alpha, ours.tau, None, ours.set)
    file = entries.from_file(ours.config) if ours.config else []
    directory = RunDir(ours.run_dir) if ours.run_dir else RunDir.fresh()
    raise typer.Exit(launch(directory, theirs, file, flags, viewing))


@app.command("exec", context_settings={"allow_interspersed_args": False})
def exec_(
    command: Annotated[list[str], Argument(help="It starts the ranks, as accelerate launch does.")],
    config: ConfigFile = None,
    run_dir: Annotated[Path | None, Option(help="Default: a new one under runs/.")] = None,
    rule: Annotated[str | None, Option(metavar="NAME", help=DDP_RULES_HELP)] = None,
    alpha: Alpha = None,
    tau: Tau = None,
    overrides: Overrides = None,
) -> None:
    """Run a DDP script unchanged, under any other launcher."""
    flags = _flags(None, None, rule, alpha, tau, None, overrides)
    file = entries.from_file(config) if config else []
    directory = RunDir(run_dir) if run_dir else RunDir.fresh()
    raise typer.Exit(execute(directory, command, file, flags))


@app.command()
def controller(
    run_dir: Annotated[Path, Option(help="Workers find it through PLATOON_LIKE_RUN.")],
    config: ConfigFile = None,
    workers: Workers = None,
    devices: Devices = None,
    resume: Resume = False,
    rule: RuleName = None,
    alpha: Alpha = None,
    tau: Tau = None,
    eta: Eta = None,
    overrides: Overrides = None,
) -> None:
    """Start the controller alone, for workers started by hand."""
    flags = _flags(workers, devices, rule, alpha, tau, eta, overrides)
    file = entries.from_file(config) if config else None
    with opening(RunDir(run_dir), file, flags, resume) as opened:
        raise typer.Exit(serve(opened.run, Mode.BY_HAND, {}, opened.keys))


@app.command()
def status(
    directory: Directory,
    as_json: AsJson = False,
    watch: Annotated[bool, Option("--watch", help="Keep showing it until the run ends.")] = False,
) -> None:
    """Show a run's state, settings, scores and workers."""
    if watch:
        if as_json:
            raise UsageError("--json prints one object, so it does not go with --watch")
        from platoon_like.cli.live.watch import until_ended

        until_ended(directory)
    summary = Client(directory).status()
    print(json.dumps(summary) if as_json else display.status(summary))


@app.command()
def valid(directory: Directory, as_json: AsJson = False) -> None:
    """Score the center now, with the script's validate function."""
    score = Client(directory).valid()
    if score.get("ended"):
        print("platoon-like: the run has ended; this is its last result", file=sys.stderr)
    print(json.dumps(score))


@app.command()
def save(directory: Directory, as_json: AsJson = False) -> None:
    """Write a checkpoint now, and wait for it."""
    written = Client(directory).save()
    print(json.dumps(written) if as_json else written["path"])


@app.command("set")
def set_(
    directory: Directory,
    changes: Annotated[list[str], Argument(metavar="KEY=VALUE...", help="As in tau=4 eta=0.01.")],
    as_json: AsJson = False,
) -> None:
    """Change alpha, beta, rho, tau or eta in a live run."""
    now = Client(directory).set(**dict(map(entries.parse_assignment, changes)))
    print(json.dumps(now) if as_json else display.settings(now))


@app.command()
def stop(directory: Directory, as_json: AsJson = False) -> None:
    """Ask a run to finish, and to validate and save the center."""
    summary = Client(directory).stop()
    print(json.dumps(summary) if as_json else display.stopping(summary))


@app.command()
def report(
    directories: Annotated[
        list[Path], Argument(metavar="DIR", help="Run directories, or folders that hold some.")
    ],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Default: report.html, in DIR if only one."),
    ] = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Also write the runs' table.")] = None,
    target: Annotated[
        float | None, Option(metavar="SCORE", help="The validation score to time the runs to.")
    ] = None,
) -> None:
    """Write a web page of a run's curves, or compare several runs."""
    from platoon_like.cli.report import command

    print(command.report(directories, output, csv, target))


@app.command("sweep")
def sweep_(
    script: ScriptName,
    run_dir: Annotated[Path, Option(help="For the trials and results. A sweep in it continues.")],
    arguments: Annotated[
        list[str] | None,
        Argument(help="The script's arguments, after --. {run_dir} and {user.KEY} are filled in."),
    ] = None,
    module: AsModule = False,
    config: ConfigFile = None,
    workers: Workers = None,
    devices: Devices = None,
    rule: RuleName = None,
    overrides: Overrides = None,
    grid: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B,...", help="Try every combination. May repeat."),
    ] = None,
    search: Annotated[
        list[str] | None,
        Option(metavar="KEY=LOW..HIGH", help="Let Optuna choose; also KEY=A,B,... May repeat."),
    ] = None,
    trials: Annotated[
        int | None, Option(metavar="N", min=1, help="Trials of a search. Default: 20.")
    ] = None,
) -> None:
    """Find good settings by trials of one budget. Searches beta, tau and eta by default."""
    from platoon_like.cli.sweep.command import sweep
    from platoon_like.cli.sweep.plan import SweepPlan

    flags = _flags(workers, devices, rule, None, None, None, overrides)
    base = resolve(entries.from_file(config) if config else [], flags)
    plan = SweepPlan.new(
        Script(str(script), arguments or [], module), base, grid or [], search or []
    )
    raise typer.Exit(sweep(run_dir, plan, trials))


@app.command("doctor")
def doctor_(as_json: AsJson = False) -> None:
    """Show the GPUs, where the center would go, and how fast it is."""
    from platoon_like.cli import doctor  # slow to import, and only this command needs it

    diagnosis = doctor.examine()
    print(msgspec.json.encode(diagnosis).decode() if as_json else doctor.describe(diagnosis))


def main() -> None:
    try:
        app(prog_name="platoon-like")
    except Error as error:
        print(f"platoon-like: {error}", file=sys.stderr)
        sys.exit(error.exit_status)


def _flags(
    workers: str | None,
    devices: str | None,
    rule: str | None,
    alpha: str | None,
    tau: str | None,
    eta: str | None,
    overrides: list[str] | None,
) -> list[Entry]:
    """Turn the flags that stand for config keys into checked entries of the config."""
    flags = [
        entries.checked(key, entries.parse_value(text), typed)
        for typed, key, text in (
            ("-n/--workers", "run.workers", workers),
            ("--rule", "sync.rule", rule),
            ("--alpha", "sync.alpha", alpha),
            ("--tau", "sync.tau", tau),
            ("--eta", "sync.eta", eta),
        )
        if text is not None
    ]
    if devices is not None:
        flags.append(entries.checked("run.devices", devices.split(","), "--devices"))
    return flags + [entries.checked(*entries.parse_assignment(text)) for text in overrides or []]
