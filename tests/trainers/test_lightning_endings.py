"""Lightning's Trainer through deaths, stops and resumes."""

import pytest
from lab import notes
from lightning_scripts import REPORTING, SETUP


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
