"""Parts of scripts for Lightning's Trainer."""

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
