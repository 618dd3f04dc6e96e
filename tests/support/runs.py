"""Run directories written by hand, for figures that a real run would not give reliably."""

import json

import msgspec

from platoon_like.center.layout import Layout
from platoon_like.cli.report.history import History
from platoon_like.config.schema import Config
from platoon_like.ipc.scores import Score
from platoon_like.run import best
from platoon_like.run.directory import RunDir
from platoon_like.run.summary import Summary
from platoon_like.run.weights import HostWeights

SYNC = {"rule": "easgd", "alpha": 0.45, "beta": 0.9, "tau": 10, "eta": None, "rho": 0.9}


def worker(rank, **fields):
    return {
        "rank": rank,
        "pid": 1,
        "device": "cpu",
        "steps": 100,
        "syncs": 10,
        "restarts": 0,
        "train_seconds": 10.0,
        "sync_seconds": 0.1,
        "wait_seconds": 0.0,
        "validation_seconds": 0.0,
        "distance": None,
        "staleness": 0,
        "metrics": {"loss": 1.0},
        **fields,
    }


def progress(examples, **fields):
    workers = [worker(rank, **fields) for rank in range(2)]
    return {
        "event": "progress",
        "examples": examples,
        "seconds": examples / 100,
        "workers": workers,
    }


def validation(examples, **metrics):
    place = {"examples": examples, "seconds": examples / 100}
    return {"event": "validation", **place, "metrics": metrics, "best": False}


def summary(**fields):
    usual = {"state": "finished", "reason": "examples", "examples": 1000, "seconds": 10.0}
    usual |= {"sync": SYNC, "center": "host", "workers": [worker(0), worker(1)]}
    return msgspec.convert(usual | fields, Summary)


def write(path, events=(), config=None, **fields):
    run = RunDir(path)
    tables = {"run": {"devices": ["cpu", "cpu"]}, "sync": {"beta": 0.9}, **(config or {})}
    run.claim(msgspec.convert(tables, Config))
    run.write_summary(summary(**fields))
    write_best(run, [event for event in events if "metrics" in event])
    lines = (event if isinstance(event, str) else json.dumps(event) + "\n" for event in events)
    run.events.write_text("".join(lines))
    return run


def write_best(run, validations):
    rules, leader = run.read_config().validation, None
    for event in validations:
        if rules.beats(event["metrics"].get(rules.metric), leader and leader.metrics[rules.metric]):
            leader = Score(event["examples"], event["metrics"])
    if leader:
        best.write(run.best, leader, HostWeights(Layout(())))


def history(path, *events, **fields):
    return History.read(write(path, events, **fields), path.name)
