"""A pretrained model, fully fine-tuned by Trainer, with DDP and with a late mean.

python bench/pretrained.py

Two CPU ranks teach MiniLM which package of Python's standard library a line of code is from. The
rate is the best for their whole batch, on a seed of its own.
Only the scores are compared, and not the times.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

MODEL, STEPS, BATCH, TOKENS, HELD_OUT = "sentence-transformers/all-MiniLM-L6-v2", 250, 8, 16, 1000
PACKAGES = "asyncio", "email", "http", "logging", "multiprocessing", "tkinter", "xml", "importlib"
RATES, TUNING_SEED, SEEDS = (2.8e-4, 5.6e-4, 1.1e-3), 0, (4, 5, 6)
DDP, LATE = "-m torch.distributed.run", "-m platoon_like torchrun --set sync.worth=0"


def read_lines() -> list[tuple[str, int]]:
    library, labels = Path(sysconfig.get_path("stdlib")), dict[str, int]()
    for label, package in enumerate(PACKAGES):
        for path in sorted((library / package).rglob("*.py")):
            labels |= dict.fromkeys(map(str.strip, path.read_text().splitlines()), label)
    lines = [(line, label) for line, label in labels.items() if len(line) > 30]
    random.Random(0).shuffle(lines)
    return lines


def fine_tune(rate: float, seed: int) -> dict[str, float]:
    """In each rank."""
    import transformers

    transformers.set_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    rows = [
        {
            **tokenizer(line, truncation=True, max_length=TOKENS, padding="max_length"),
            "label": label,
        }
        for line, label in read_lines()[: HELD_OUT + 2 * STEPS * BATCH]
    ]
    settings: dict[str, Any] = {"max_steps": STEPS, "learning_rate": rate, "warmup_steps": 0.1}
    batch = BATCH * 2 // int(os.environ["WORLD_SIZE"])
    settings |= {"per_device_train_batch_size": batch, "per_device_eval_batch_size": 100}
    trainer = transformers.Trainer(
        transformers.AutoModelForSequenceClassification.from_pretrained(
            MODEL, num_labels=len(PACKAGES)
        ),
        transformers.TrainingArguments(
            seed=seed, use_cpu=True, save_strategy="no", disable_tqdm=True, **settings
        ),
        train_dataset=rows[HELD_OUT:],
        compute_metrics=lambda out: {"accuracy": (out[0].argmax(1) == out[1]).mean()},
    )
    trainer.train()
    scores: dict[str, float] = trainer.evaluate(rows[:HELD_OUT])
    return scores


def launch(
    launcher: str, trials: list[tuple[float, int]], ranks: int = 2
) -> list[dict[str, float]]:
    flags = [
        *launcher.split(),
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *flags, str(Path(__file__).resolve()), json.dumps(trials)]
        subprocess.run(command, cwd=folder, stdout=sys.stderr, check=True)
        return list(json.loads(Path(folder, "scores.json").read_text()))


def main() -> None:
    tuning = launch(DDP, [(rate, TUNING_SEED) for rate in RATES], ranks=1)
    _, rate = min(zip((each["eval_loss"] for each in tuning), RATES, strict=True))
    print(f"At a rate of {rate}\n\n| | Held-out loss | Accuracy |\n|---|--:|--:|", flush=True)
    for name, launcher in {"DDP": DDP, "late, in 8 bits": LATE}.items():
        scores = launch(launcher, [(rate, seed) for seed in SEEDS])
        columns = ([each[key] for each in scores] for key in ("eval_loss", "eval_accuracy"))
        cells = (f"{statistics.mean(c):.3f} ({min(c):.3f} to {max(c):.3f})" for c in columns)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__" and "RANK" in os.environ:
    results = [fine_tune(rate, seed) for rate, seed in json.loads(sys.argv[1])]
    if os.environ["RANK"] == "0":
        Path("scores.json").write_text(json.dumps(results))
elif __name__ == "__main__":
    main()
