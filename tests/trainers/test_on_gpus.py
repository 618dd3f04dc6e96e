"""Both trainers under `platoon-like run`, with two workers on real GPUs."""

import importlib.util

import pytest

SCRIPTS = {
    "transformers": """
        import torch, transformers
        worker = platoon_like.Worker()
        config = transformers.GPT2Config(vocab_size=16, n_embd=16, n_layer=1, n_head=2)
        model = transformers.GPT2LMHeadModel(config)
        rows = (torch.randint(16, (64, 1)) + torch.arange(8)) % 16
        data = [{"input_ids": row, "labels": row} for row in rows]
        args = transformers.TrainingArguments("out", max_steps=60, learning_rate=0.02)
        trainer = transformers.Trainer(model, args, train_dataset=data)
        platoon_like.huggingface.prepare(trainer, worker)
        trainer.train()
        assert str(model.device) == worker.device
        assert trainer.evaluate(data)["eval_loss"] < 0.5
    """,
    "lightning": """
        import lightning, torch
        strategy = platoon_like.lightning.ElasticStrategy()

        class Copy(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(3, 3)

            def training_step(self, x):
                assert str(x.device) == strategy.worker.device
                return (self.layer(x) - x).square().mean()

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters(), 0.05)

        loader = torch.utils.data.DataLoader(torch.randn(160, 3), 8)
        lightning.Trainer(strategy=strategy, max_epochs=12).fit(model := Copy(), loader)
        assert torch.allclose(model.layer.weight.cpu(), torch.eye(3), atol=0.1)
    """,
}


@pytest.mark.gpu
@pytest.mark.parametrize("library", SCRIPTS)
def test_it_learns_on_each_workers_own_gpu(gpu_lab, library):
    if not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed")
    devices = ["cuda:0", f"cuda:{min(gpu_lab.gpus - 1, 1)}"]
    gpu_lab.run(SCRIPTS[library], n=0, run__devices=devices, sync__warmup=0.25)
    assert gpu_lab.summary["sync"]["switched_at"]
