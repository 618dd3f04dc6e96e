"""Lightning's Trainer with ElasticStrategy."""

import pytest
from lab import notes
from lightning_scripts import REPORTING, SETUP

from platoon_like.errors import UsageError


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
