"""Transformers' Trainer, and a loop written with Accelerate. The models are made from configs."""

import statistics
import subprocess
import sys

import pytest
from huggingface_scripts import REPORTING, SETUP
from lab import ROOT, notes

from platoon_like.errors import UsageError
from platoon_like.worker.trainers.run import next_global_step


@pytest.mark.parametrize(
    "budget",
    [
        "num_train_epochs=3",
        "max_steps=7",
        "num_train_epochs=1.5",
        "num_train_epochs=2, dataloader_num_workers=1, optim='sgd'",
        "num_train_epochs=4, lr_scheduler_type='reduce_lr_on_plateau', eval_strategy='epoch',"
        "lr_scheduler_kwargs=dict(mode='max', patience=0), metric_for_best_model='loss'",
    ],
)
def test_allreduce_gives_the_weights_of_one_trainer_with_the_whole_batch(lab, budget):
    script = f"""
        data, alone = examples(22), copy.deepcopy(model)
        same = dict({budget}, warmup_steps=0.3, max_grad_norm=0.1, logging_steps=1)
        same |= dict(train_sampling_strategy="sequential", weight_decay=0.1, adam_epsilon=1e-4)
        args = arguments(per_device_train_batch_size=2, gradient_accumulation_steps=2, **same)
        trainer = Trainer(model, args, train_dataset=data, eval_dataset=data)
        platoon_like.huggingface.prepare(trainer, worker)
        ours = trainer.train()
        args = arguments(per_device_train_batch_size=8, **same)
        plain = Trainer(alone, args, train_dataset=data, eval_dataset=data)
        assert ours.global_step == plain.train().global_step
        torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=1e-5)
        for key in ("step", "epoch", "learning_rate", "grad_norm"):
            histories = trainer.state.log_history, plain.state.log_history
            logged, expected = ([entry.get(key, 0) for entry in each] for each in histories)
            np.testing.assert_allclose(logged, expected, rtol=1e-3)
    """
    settings = {"run__deterministic": True} if "num_workers" in budget else {}
    lab.run((SETUP, script), "--rule=allreduce", **settings)


def test_the_center_is_evaluated_saved_and_reported_once(lab):
    script = """
        def after_step(step):
            if worker.rank == 0 and step == 30:
                mark("own", sum(p.sum().item() for p in model.parameters() if p.requires_grad))

        train(num_train_epochs=6, seed=7)
        from safetensors.torch import load_file
        files = [f"out/checkpoint-{n}/adapter_model.safetensors" for n in (20, 30, 48)]
        files += ["run/best.safetensors", "run/center.safetensors"]
        weights = ([tensor for _, tensor in sorted(load_file(file).items())] for file in files)
        at_20, at_30, at_48, best, center = weights
        torch.testing.assert_close([best, center], [at_20, at_48], rtol=0, atol=0)
        assert abs(sum(t.sum().item() for t in at_30) - wait("own")) > 1e-8
    """
    # At an α of 0.5, a worker that has just exchanged has the center's weights.
    process = lab.run((SETUP, REPORTING, script), "--tau=3", "--alpha=0.4", sync__warmup=0.25)
    assert [note[:2] for note in notes(lab, "evaluations")] == [
        [0, n] for n in (10, 20, 30, 40, 48)
    ]
    losses = [(rank, step, loss) for rank, step, loss in notes(lab, "logs") if loss]
    assert [entry[:2] for entry in losses] == [(0, step) for step in range(5, 48, 5)]
    computed = statistics.mean(notes(lab, "losses"))
    assert statistics.mean(loss for *_, loss in losses) == pytest.approx(computed, rel=0.1)
    assert (
        lab.value("state-0") == ["out/checkpoint-20", 48]
        and not (lab.folder / "state-1.json").exists()
    )
    assert [path.name for path in lab.folder.glob("export-*")] == ["export-0"]
    summary = lab.summary
    assert sum(notes(lab, "trained")) == summary["examples"] == 6 * 64
    assert summary["workers"][0]["steps"] < summary["workers"][1]["steps"]
    assert (summary["sync"]["rule"], summary["sync"]["tau"]) == ("auto", 3)
    assert summary["best"]["metrics"]["score"] == 0
    assert "warning" not in process.err.lower()
    assert "rule: auto" in process.err and "easgd" not in process.err.partition("rule: auto")[0]


@pytest.mark.slow
def test_a_callback_can_ask_for_a_save_at_the_last_step(lab):
    script = """
        class Last(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                control.should_save = state.global_step == 5

        args = arguments(max_steps=5)
        trainer = Trainer(model, args, train_dataset=examples(64), callbacks=[Last])
        platoon_like.huggingface.prepare(trainer, worker)
        trainer.train()
    """
    lab.run((SETUP, script), "--rule=allreduce")
    assert [path.name for path in (lab.folder / "out").iterdir()] == ["checkpoint-5"]


@pytest.mark.slow
def test_a_script_run_alone_trains_as_it_would_without_us(lab):
    script = """
        data, alone = examples(22), copy.deepcopy(model)
        args = dict(train_sampling_strategy="sequential", eval_strategy="epoch")
        args |= dict(bf16=True, use_cpu=True)
        trainer = Trainer(model, arguments(**args), train_dataset=data, eval_dataset=data)
        platoon_like.huggingface.prepare(trainer, worker)
        trainer.train()
        Trainer(alone, arguments(**args), train_dataset=data, eval_dataset=data).train()
        torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=0)
    """
    lab.python(lab.script(SETUP, script)).ends()


@pytest.fixture
def trainer(tmp_path):
    import torch
    import transformers

    def make(**changes):
        args = transformers.TrainingArguments(str(tmp_path), max_steps=1, **changes)
        return transformers.Trainer(torch.nn.Linear(1, 1), args, train_dataset=[{"input": 0}])

    return make


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"deepspeed": "zero3.json"}, "DeepSpeed cannot be used in a run: it shards"),
        ({"fsdp": True}, "FSDP cannot be used"),
        ({"auto_find_batch_size": True}, "auto_find_batch_size cannot be used"),
        ({"_n_gpu": 2}, "has taken 2 GPUs"),
    ],
)
def test_what_cannot_work_is_refused(join, trainer, changes, words):
    from platoon_like.huggingface import prepare

    vars((made := trainer()).args).update(changes)
    with pytest.raises(UsageError, match=words):
        prepare(made, join())


def test_the_trainers_own_resume_is_refused(join, trainer):
    from platoon_like.huggingface import prepare

    prepare(made := trainer(), join())
    with pytest.raises(UsageError, match="run --resume"):
        made.train(resume_from_checkpoint="out/checkpoint-1")


def test_a_worker_on_one_of_several_gpus_leaves_the_others_alone(monkeypatch, tmp_path):
    """The GPUs are imaginary."""
    import torch
    from transformers import GPT2Model, PreTrainedModel, TrainingArguments

    from platoon_like.worker.adapters import transformers

    selected = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", selected.append)
    monkeypatch.setattr(TrainingArguments, "_setup_devices", TrainingArguments._setup_devices)
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", classmethod(lambda _, **given: given))
    assert TrainingArguments(str(tmp_path)).n_gpu == 4
    selected.clear()
    transformers.select("cuda:2")
    args = TrainingArguments(str(tmp_path), per_device_train_batch_size=8)
    assert (str(args.device), args.n_gpu, args.train_batch_size, selected) == ("cuda:2", 1, 8, [])
    for asked, given in (("cuda", "cuda:2"), ("cuda:1", "cuda:1"), ("auto", "auto")):
        assert GPT2Model.from_pretrained(device_map=asked) == {"device_map": given}


@pytest.mark.parametrize(
    ("previous", "step", "expected"),
    [
        (7, 8, 8),
        (8, 8, 8),
        (9, 8, 9),
        (8, 11, 10),
        (10, 11, 11),
        (24, 31, 25),
        (4, 9, 8),
        (0, 3, 2),
    ],
)
def test_the_trainers_step_stops_at_the_multiples_that_it_acts_on(previous, step, expected):
    assert next_global_step(previous, step, [(10, 25, 0), (2,)]) == expected


def test_importing_the_package_loads_no_trainer():
    code = "import sys, platoon_like; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT).split()
    assert not {"accelerate", "lightning", "torch", "transformers"} & set(loaded)


def test_a_loop_with_accelerate_gives_the_weights_of_one_process(lab):
    script = """
        import copy, torch
        from accelerate import Accelerator
        worker, data = platoon_like.Worker(), torch.randn(24, 2, 3)
        alone = copy.deepcopy(model := torch.nn.Linear(3, 3))

        def make(model):
            optimizer = torch.optim.AdamW(model.parameters(), 0.1)
            return optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 6)

        accelerator = Accelerator(gradient_accumulation_steps=2)
        model, optimizer, scheduler = accelerator.prepare(model, *make(model))
        worker.attach(model, optimizer, scheduler=scheduler)
        loader = worker.loader(data, 2, shuffle=False)
        for _ in worker.epochs(2):
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward((model(batch[:, 0]) - batch[:, 1]).square().mean())
                    if accelerator.sync_gradients:
                        accelerator.unscale_gradients()
                        worker.average_gradients()
                        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                        optimizer.step()
                        optimizer.zero_grad()
                        worker.step()
        worker.finish()

        optimizer, scheduler = make(alone)
        for batch in 2 * data.split(8):
            (alone(batch[:, 0]) - batch[:, 1]).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(alone.parameters(), 0.5)
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
        torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=1e-6)
    """
    lab.run(script, "--rule=allreduce")


@pytest.mark.slow
def test_a_cache_is_filled_first_a_mean_is_logged_and_callbacks_keep_their_state(lab):
    script = """
        from transformers.trainer_callback import ExportableState
        args = arguments(max_steps=12, per_device_train_batch_size=2)
        with args.main_process_first():
            if worker.rank == 0:
                time.sleep(1), mark("cache")
            assert marked("cache")

        class Counting(TrainerCallback, ExportableState):
            steps = 0

            def state(self):
                return {"args": {}, "attributes": {"steps": self.steps}}

            def on_step_end(self, args, state, control, **_):
                self.steps += 1
                model.teacher.data += 1
                if self.steps == 5 and not marked("resumed"):
                    worker.rank or os.kill(os.getppid(), signal.SIGTERM)
                    while not worker._participant.connection.block.interrupted:
                        time.sleep(0.01)

        class Logging(Trainer):
            def compute_loss(self, *given, **more):
                loss = super().compute_loss(*given, **more)
                assert self.accelerator.gather_for_metrics(loss).mean().item() > 0
                return loss

        model.teacher = torch.nn.Parameter(torch.zeros(1), requires_grad=False)
        counting, second = Counting(), Counting()
        second.steps = 100
        trainer = Logging(model, args, train_dataset=examples(64), callbacks=[counting, second])
        platoon_like.huggingface.prepare(trainer, worker, local=["teacher"])
        trainer.train()
        assert (counting.steps, second.steps) == (12, 112)
    """
    lab.launch((SETUP, script), "--rule=allreduce").ends(143)
    lab.mark("resumed")
    lab.run((SETUP, script), "--resume")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("scale = lambda labels: gather(labels).ne(-100).sum()", "training on values that are"),
        ("data = data[worker.rank :: 2]", "training data differs between the workers"),
    ],
)
def test_what_needs_the_other_ranks_is_refused(lab, change, words):
    script = f"""
        from accelerate.utils import gather
        data, scale = examples(64), lambda labels: 1
        {change}

        class Scaling(Trainer):
            def compute_loss(self, model, inputs, **more):
                return super().compute_loss(model, inputs, **more) / scale(inputs["labels"])

        trainer = Scaling(model, arguments(max_steps=9), train_dataset=data)
        platoon_like.huggingface.prepare(trainer, worker)
        trainer.train()
    """
    lab.launch((SETUP, script)).refuses(2 if "scale" in change else 1, words)
