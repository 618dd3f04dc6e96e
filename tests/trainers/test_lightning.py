"""Lightning's Trainer with ElasticStrategy."""

import pytest
from lab import notes

from platoon_like.errors import UsageError

SETUP = """
    import copy, lightning, torch
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
    from torch.optim import lr_scheduler
    from torch.utils.data import DataLoader
    lightning.seed_everything(5)
    strategy = platoon_like.lightning.ElasticStrategy()
    worker, data = strategy.worker, torch.randn(48, 2, 3)
    quiet = dict(enable_progress_bar=False, enable_model_summary=False)

    def note(name, value):
        with open(f"{name}.jsonl", "a") as file:
            print(json.dumps(value), file=file)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 3)

        def loss(self, batch):
            return (self.layer(batch[:, 0]) - batch[:, 1]).square().mean()

        def training_step(self, batch):
            note("trained", len(batch))
            self.log("train_loss", loss := self.loss(batch))
            return loss

        def validation_step(self, batch):
            self.log("val_loss", self.loss(batch))
            self.log("score", -abs(self.current_epoch - 1.0))

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.05)
            return [optimizer], [schedule(self, optimizer)]

    def schedule(module, optimizer):
        steps = module.trainer.estimated_stepping_batches
        return {"scheduler": lr_scheduler.OneCycleLR(optimizer, 0.05, steps), "interval": "step"}
"""


@pytest.mark.parametrize(
    ("budget", "scheduler"),
    [
        ("max_epochs=3", None),
        ("max_steps=12, val_check_interval=0.5", None),
        ("max_epochs=4, check_val_every_n_epoch=2", "lr_scheduler.StepLR(optimizer, 1, 0.5)"),
        (
            "max_epochs=4",
            "dict(scheduler=lr_scheduler.ReduceLROnPlateau(optimizer, 'max', patience=0), "
            "monitor='score')",
        ),
    ],
)
def test_allreduce_gives_the_weights_of_one_trainer_with_the_whole_batch(lab, budget, scheduler):
    script = f"""
        schedule = (lambda module, optimizer: {scheduler}) if {bool(scheduler)} else schedule
        alone, data = copy.deepcopy(model := Model()), data[:44]
        # Lightning scales an epoch's last step down if it has fewer batches to accumulate.
        alone.training_step = lambda batch: alone.loss(batch) * len(batch) / 8
        same = dict({budget}, gradient_clip_val=0.1, use_distributed_sampler=False, **quiet)
        same |= dict(logger=False, enable_checkpointing=False)
        ours = lightning.Trainer(strategy=strategy, accumulate_grad_batches=2, **same)
        ours.fit(model, DataLoader(data, 2), DataLoader(data, 44))
        (plain := lightning.Trainer(**same)).fit(alone, DataLoader(data, 8), DataLoader(data, 44))
        torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=1e-5)
        assert (ours.global_step, ours.current_epoch) == (plain.global_step, plain.current_epoch)
    """
    lab.run((SETUP, script), "--rule=allreduce")
    assert len(lab.events("validation")) == {"3": 3, "5": 5, "2": 2, "4": 4}[budget[-1]]


REPORTING = """
    class Notes(lightning.Callback):
        def on_validation_end(self, trainer, module):
            if not trainer.sanity_checking:
                note("validations", [worker.rank, trainer.current_epoch])

        def on_train_batch_end(self, trainer, module, *_):
            time.sleep(0.03 if worker.rank == 0 else 0.01)
            after_step(trainer.current_epoch)

    def fit(*callbacks, **limits):
        saving = ModelCheckpoint(monitor="score", mode="max", save_last=True, save_top_k=-1)
        trainer = lightning.Trainer(
            strategy=strategy, callbacks=[Notes(), saving, *callbacks], log_every_n_steps=4,
            logger=lightning.pytorch.loggers.CSVLogger("logs"), **quiet, **limits
        )
        trainer.fit(model := Model(), DataLoader(data, 3), DataLoader(data, 48), ckpt_path="last")
        mark(f"best-{worker.rank}", Path(saving.best_model_path).name)
        from safetensors.torch import load_file
        best = Model.load_from_checkpoint(saving.best_model_path).state_dict()
        torch.testing.assert_close(dict(best), load_file("run/best.safetensors"), rtol=0, atol=0)
        center = load_file("run/center.safetensors")
        torch.testing.assert_close(dict(model.state_dict()), center, rtol=0, atol=0)
        trainer.validate(model, DataLoader(data, 48), ckpt_path="best", verbose=False)
        return saving, center

    after_step = lambda epoch: None
"""


def test_the_center_is_validated_saved_and_reported_once(lab):
    script = """
        saving, center = fit(max_epochs=5)
        last = Model.load_from_checkpoint(saving.last_model_path).state_dict()
        torch.testing.assert_close(dict(last), center, rtol=0, atol=0)
        assert Path(saving.dirpath, "epoch=4-step=40.ckpt").exists()
    """
    lab.run((SETUP, REPORTING, script), sync__warmup=0.25)
    assert notes(lab, "validations")[:5] == [[0, epoch] for epoch in range(5)]
    assert len(lab.events("validation")) == 5
    assert "epoch=1-" in lab.value("best-0") and not (lab.folder / "best-1.json").exists()
    (version,) = (lab.folder / "logs/lightning_logs").iterdir()
    assert len(list((version / "checkpoints").iterdir())) == 6
    summary = lab.summary
    assert sum(notes(lab, "trained")) == summary["examples"] == 5 * 48
    assert summary["workers"][0]["steps"] < summary["workers"][1]["steps"]
    assert summary["sync"]["rule"] == "auto"


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_worker_comes_back_and_early_stopping_ends_the_run(lab, victim):
    script = f"""
        def after_step(epoch):
            if worker.rank == {victim} and epoch == 3 and not marked("killed"):
                mark("killed")
                os.kill(os.getpid(), 9)
            if worker.rank == {victim} and marked("killed"):
                mark("back")
            if marked("killed") and not marked("back"):
                time.sleep(0.5)

        fit(EarlyStopping("score", mode="max", patience=4), max_epochs=10_000)
    """
    lab.run((SETUP, REPORTING, script), sync__warmup=48)
    assert len(lab.events("validation")) == 6 and "epoch=1-" in lab.value("best-0")
    assert lab.summary["workers"][victim]["restarts"] == 1


@pytest.mark.slow
def test_an_interrupted_run_is_resumed_and_a_finished_one_trains_no_more(lab):
    script = """
        def after_step(epoch):
            if epoch > 2 and not marked("resumed"):
                mark(f"waiting-{worker.rank}")
                time.sleep(0.3)

        fit(max_epochs=6)
    """
    process = lab.launch((SETUP, REPORTING, script), sync__warmup=0.25)
    lab.value("waiting-0")
    process.terminate()
    process.ends(143)
    lab.mark("resumed")
    for _ in range(2):
        lab.run((SETUP, REPORTING, script), "--resume")
        assert sum(notes(lab, "trained")) == 6 * 48 and "epoch=1-" in lab.value("best-0")
    assert [path.name[:8] for path in lab.folder.rglob("*step=48*")] in (
        ["epoch=5-"],
        ["epoch=5-"] * 2,
    )


@pytest.mark.slow
def test_a_stop_by_the_clock_is_followed_by_a_validation_and_a_checkpoint(lab):
    script = """
        from torch.utils.data import DistributedSampler
        many = data.repeat(10_000, 1, 1)
        loader = DataLoader(many, 3, sampler=DistributedSampler(many, 2, worker.rank))
        saving = ModelCheckpoint(monitor="val_loss")
        trainer = lightning.Trainer(
            strategy=strategy, callbacks=[saving], max_epochs=9, max_time={"seconds": 1}, **quiet
        )
        trainer.fit(model := Model(), loader, DataLoader(data, 48))
        Model.load_from_checkpoint(saving.best_model_path)
        model.predict_step = lambda batch: batch
        note("predicted", [trainer.world_size, len(trainer.predict(model, DataLoader(data, 1)))])
    """
    lab.run((SETUP, script), "--rule=easgd")
    assert len(lab.events("validation")) == 1 and notes(lab, "predicted") == [[1, 48]]


@pytest.mark.slow
def test_manual_optimization_with_two_optimizers_and_prepare_data(lab):
    script = """
        class Manual(Model):
            def __init__(self):
                super().__init__()
                self.automatic_optimization = False

            def prepare_data(self):
                if self is model:
                    note("downloads", 1), time.sleep(1), mark("downloaded")

            def setup(self, stage):
                assert marked("downloaded")

            def training_step(self, batch):
                try:
                    assert self.trainer.is_last_batch in (False, True) and self is alone
                except platoon_like.Error as error:
                    assert "use on_train_epoch_end" in str(error)
                for optimizer in self.optimizers():
                    optimizer.zero_grad()
                    self.manual_backward(self.loss(batch))
                    optimizer.step()

            def configure_optimizers(self):
                return [torch.optim.SGD([weight], 0.1) for weight in self.parameters()]

        alone = copy.deepcopy(model := Manual())
        same = dict(max_epochs=2, use_distributed_sampler=False, logger=False, **quiet)
        (ours := lightning.Trainer(strategy=strategy, **same)).fit(model, DataLoader(data, 4))
        plain = lightning.Trainer(enable_checkpointing=False, **same)
        plain.fit(alone, DataLoader(data, 8))
        assert ours.global_step == plain.global_step
        torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=1e-6)
    """
    lab.run((SETUP, script), "--rule=allreduce")
    assert notes(lab, "downloads") == [1] and len(list(lab.folder.glob("checkpoints/*"))) == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("options", "fitting", "words"),
    [
        ({"sync_batchnorm": True}, {}, "sync_batchnorm cannot be used"),
        ({"limit_train_batches": 1}, {}, "take a Subset"),
        ({"callbacks": "StochasticWeightAveraging"}, {}, "replaces the scheduler"),
        ({}, {"ckpt_path": __file__}, "run --resume"),
        ({}, {"train_dataloaders": 2}, "one training DataLoader"),
    ],
)
def test_what_cannot_work_is_refused(join, options, fitting, words):
    import lightning
    from lightning.pytorch.demos import BoringModel

    from platoon_like.lightning import ElasticStrategy

    model = BoringModel()
    if "callbacks" in options:
        options = {"callbacks": getattr(lightning.pytorch.callbacks, options["callbacks"])(0.1)}
    if "train_dataloaders" in fitting:
        fitting = {"train_dataloaders": [model.train_dataloader(), model.train_dataloader()]}
    quiet = {"logger": False, "enable_checkpointing": False, "max_epochs": 1}
    trainer = lightning.Trainer(strategy=ElasticStrategy(join()), **options, **quiet)
    with pytest.raises(UsageError, match=words):
        trainer.fit(model, **fitting)


@pytest.mark.slow
def test_callbacks_get_every_hook_and_keep_their_state_through_a_resume(lab):
    script = """
        class Counting(Model):
            steps = 0

            def training_step(self, batch):
                self.log("gathered", self.all_gather(self.loss(batch)).mean())
                self.log("mean", self.loss(batch), on_epoch=True, sync_dist=True)
                return -self.layer.bias.sum()

            def on_train_batch_end(self, *_):
                self.steps += 1
                if self.steps == 9 and not marked("resumed"):
                    worker.rank or os.kill(os.getppid(), signal.SIGTERM)
                    while not worker._participant.connection.block.interrupted:
                        time.sleep(0.01)

            def on_save_checkpoint(self, checkpoint):
                checkpoint["steps"] = self.steps
                if self.trainer.is_global_zero:
                    note("exports", self.steps)

            def on_load_checkpoint(self, checkpoint):
                self.steps = checkpoint["steps"]

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 1)

        average = lightning.pytorch.callbacks.EMAWeightAveraging(decay=0.9)
        callbacks = [average, saving := ModelCheckpoint(None, "{mean_epoch:.1f}", "mean_epoch")]
        trainer = lightning.Trainer(strategy=strategy, callbacks=callbacks, max_epochs=4, **quiet)
        torch.nn.init.zeros_((model := Counting()).layer.bias)
        trainer.fit(model, DataLoader(data, 4))
        expected = 1
        for step in range(2, 25):
            expected += 0.1 * (step - expected)
        assert model.steps == 24, model.steps
        torch.load(saving.best_model_path, weights_only=True)
        torch.testing.assert_close(model.layer.bias.data, torch.full([3], expected))
    """
    lab.launch((SETUP, script), "--rule=allreduce").ends(143)
    lab.mark("resumed")
    lab.run((SETUP, script), "--resume")
    assert {*notes(lab, "exports")} <= {6, 12, 18, 24}  # and none by the run's own checkpoints


@pytest.mark.slow
def test_a_successor_validates_all_of_a_set_that_the_script_splits_and_sees_its_own_rate(lab):
    script = """
        class Sharded(Model):
            def val_dataloader(self):
                return DataLoader(torch.arange(100.0)[self.global_rank :: self.trainer.world_size])

            def validation_step(self, batch):
                self.log("val_loss", self.all_gather(batch).sum(0).mean(), sync_dist=True)

            def training_step(self, batch):
                assert self.optimizers().param_groups[0]["lr"] == 0.01
                if worker.rank == 0 and self.current_epoch >= 2:
                    os.kill(os.getpid(), 9)
                self.teacher.data += 1
                time.sleep(0.03)
                return self.loss(batch)

            def configure_optimizers(self):
                return torch.optim.Adam(self.layer.parameters(), 0.01)

        (model := Sharded()).teacher = torch.nn.Parameter(torch.zeros(1), requires_grad=False)
        saving = ModelCheckpoint("saved", save_top_k=-1)
        strategy = platoon_like.lightning.ElasticStrategy(worker, local=["teacher"])
        trainer = lightning.Trainer(strategy=strategy, callbacks=[saving], max_epochs=6, **quiet)
        trainer.fit(model, DataLoader(data, 3))
        mark("saved", [worker.rank, Path(saving.best_model_path).name])
    """
    lab.run((SETUP, script), run__max_restarts=0, sync__warmup=0.25)
    assert {event["metrics"]["val_loss"] for event in lab.events("validation")} == {49.5}
    assert lab.value("saved") == [1, "epoch=5-step=48.ckpt"]


@pytest.mark.slow
@pytest.mark.parametrize("scaled", [False, True])
def test_code_after_a_manual_backward_pass_sees_the_mean(lab, scaled):
    script = f"""
        class Clipping(Model):
            def __init__(self):
                super().__init__()
                self.automatic_optimization = False

            def training_step(self, batch):
                (optimizer := self.optimizers()).zero_grad()
                self.manual_backward(self.loss(batch))
                scale = scaler.get_scale() if self is model else 1
                torch.nn.utils.clip_grad_norm_(self.parameters(), 0.1 * scale)
                optimizer.step()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 1)

        scaler = torch.amp.GradScaler("cpu", 2.0 ** (4 + worker.rank), enabled={scaled})
        precision = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        precision.autocast_context_manager = __import__("contextlib").nullcontext
        alone = copy.deepcopy(model := Clipping())
        same = dict(max_epochs=2, use_distributed_sampler=False, logger=False, **quiet)
        ours = lightning.Trainer(strategy=strategy, plugins=[precision] * {scaled}, **same)
        ours.fit(model, DataLoader(data, 4))
        lightning.Trainer(enable_checkpointing=False, **same).fit(alone, DataLoader(data, 8))
        torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=1e-5)
    """
    lab.run((SETUP, script), "--rule=allreduce")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("loss = self.all_gather(loss, sync_grads=True).mean()", "`platoon-like torchrun`"),
        ("loss = loss * self.trainer.strategy.broadcast(worker.rank)", "broadcast() needs"),
        (
            "self.log('n', 1.0, on_step=False, on_epoch=True, reduce_fx='sum', sync_dist=True)",
            "a sum across ranks",
        ),
    ],
)
def test_what_needs_the_other_ranks_is_refused(lab, line, words):
    script = f"""
        class Gathering(Model):
            def training_step(self, batch):
                loss = self.loss(batch)
                {line}
                return loss

        lightning.Trainer(strategy=strategy, max_epochs=1).fit(Gathering(), DataLoader(data, 4))
    """
    lab.launch((SETUP, script)).refuses(2, words)


@pytest.mark.slow
def test_a_barrier_waits_for_the_lead_and_random_validation_data_is_not_taken_for_a_split(lab):
    script = """
        class Caching(Model):
            def setup(self, stage):
                if self.global_rank == 0:
                    time.sleep(1), mark("cache")
                self.trainer.strategy.barrier()
                assert marked("cache")

            def train_dataloader(self):
                return DataLoader(torch.randn(16, 2, 3), 4)

            def val_dataloader(self):
                order = torch.Generator().manual_seed(1)
                return DataLoader(torch.randn(16, 2, 3), 4, shuffle=True, generator=order)

        lightning.Trainer(strategy=strategy, max_epochs=2, **quiet).fit(Caching())
    """
    assert "differs" not in lab.run((SETUP, script)).err


@pytest.mark.parametrize("accelerator", ["auto", "cpu"])
def test_a_cpu_worker_trains_on_the_cpu_of_a_machine_with_a_gpu(join, monkeypatch, accelerator):
    """The GPU is imaginary."""
    from lightning.pytorch import Trainer, accelerators

    from platoon_like.lightning import ElasticStrategy

    monkeypatch.setattr(accelerators.CUDAAccelerator, "is_available", staticmethod(lambda: True))
    trainer = Trainer(strategy=ElasticStrategy(join()), accelerator=accelerator, logger=False)
    assert isinstance(trainer.accelerator, accelerators.CPUAccelerator)
