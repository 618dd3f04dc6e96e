"""A tiny training with each library that the command line names.

Rank 0 prints its loss before and after, and whether the ranks ever had gradients of their own.
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

ON_CPU = not os.environ.get("ON_GPU")
STEPS, WORDS = 40, [f"w{i}" for i in range(16)]
sums = []  # of the weights and of the gradients, at each step


@register_optimizer_step_post_hook
def note_sums(optimizer, *_):
    if (group := optimizer.param_groups[0])["lr"] != 1e-4 and len(sums) < STEPS // 2:
        weights = [p for p in group["params"] if p.grad is not None]
        pairs = [(p.detach().double().sum(), p.grad.double().sum()) for p in weights]
        sums.append([float(sum(part)) for part in zip(*pairs, strict=True)])


def counting(n):
    """Rows that count up from a random token."""
    return (
        torch.randint(16, (n, 1), generator=torch.Generator().manual_seed(n)) + torch.arange(8)
    ) % 16


def sentences(n):
    return [[WORDS[i] for i in row] for row in counting(n)]


def bigrams():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 16))


def bigram_loss(model, rows):
    return nn.functional.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:])


def gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    calm = {
        "resid_pdrop": 0,
        "embd_pdrop": 0,
        "attn_pdrop": 0,
        "bos_token_id": 16,
        "eos_token_id": 16,
    }
    return GPT2LMHeadModel(GPT2Config(vocab_size=18, n_embd=16, n_layer=1, n_head=2, **calm))


def gpt_loss(model):
    rows = counting(32).to(model.device)
    return model.eval()(rows, labels=rows).loss.item()


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: i for i, word in enumerate([*WORDS, "<end>", "<pad>"])}
    words = Tokenizer(models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<pad>")


def arguments(**changes):
    usual = {"output_dir": "out", "max_steps": STEPS, "learning_rate": 0.02, "save_strategy": "no"}
    usual |= {
        "use_cpu": ON_CPU,
        "ddp_backend": "gloo",
        "bf16": False,
        "disable_tqdm": True,
        "report_to": [],
    }
    return usual | changes


def huggingface():
    from transformers import GPT2LMHeadModel, Trainer, TrainingArguments

    saving = {
        "eval_strategy": "steps",
        "eval_steps": 10,
        "save_strategy": "steps",
        "save_steps": 10,
    }
    args = TrainingArguments(
        **arguments(**saving, load_best_model_at_end=True, gradient_accumulation_steps=2)
    )
    with args.main_process_first():
        data = [{"input_ids": row, "labels": row} for row in counting(128)]
    before = gpt_loss(model := gpt())
    trainer = Trainer(model, args, train_dataset=data, eval_dataset=data[:32])
    trainer.train()
    assert abs(trainer.evaluate()["eval_loss"] - trainer.state.best_metric) < 1e-6
    best = GPT2LMHeadModel.from_pretrained(trainer.state.best_model_checkpoint)
    assert abs(gpt_loss(best) - gpt_loss(model)) < 1e-5
    return before, gpt_loss(model)


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=ON_CPU, gradient_accumulation_steps=2), bigrams()
    before, optimizer = (
        bigram_loss(model, counting(32)),
        torch.optim.AdamW(model.parameters(), 0.02),
    )
    loader = DataLoader(counting(32 * STEPS), 8)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for rows in loader:
        with accelerator.accumulate(model):
            accelerator.backward(bigram_loss(model, rows))
            optimizer.step()
            optimizer.zero_grad()
    saved = bigrams()
    saved.load_state_dict(accelerator.get_state_dict(model))
    return before.item(), bigram_loss(saved, counting(32)).item()


def lightning_options():
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    devices = {"accelerator": "cpu", "devices": 2} if ON_CPU else {"accelerator": "cuda"}
    return devices | {"plugins": [TorchElasticEnvironment()], "strategy": "ddp"}


def lightning():
    import lightning

    class Bigrams(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = bigrams()

        def training_step(self, rows):
            return bigram_loss(self.net, rows)

        def validation_step(self, rows):
            self.log("loss", bigram_loss(self.net, rows), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.02)

    before = bigram_loss((model := Bigrams()).net, counting(32))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=4, gradient_clip_val=1, **lightning_options(), **quiet)
    trainer.fit(model, DataLoader(counting(4 * STEPS), 8), DataLoader(counting(32), 8))
    dist.barrier()
    saved = Bigrams.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, "cpu")
    after = bigram_loss(saved.net, counting(32)).item()
    assert abs(after - trainer.callback_metrics["loss"]) < 1e-5
    return before.item(), after


def fabric():
    from lightning import Fabric

    (fabric := Fabric(**lightning_options())).launch()
    before = bigram_loss(model := bigrams(), counting(32))
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 0.02))
    for rows in fabric.setup_dataloaders(DataLoader(counting(16 * STEPS), 8)):
        optimizer.zero_grad()
        fabric.backward(bigram_loss(model, rows))
        optimizer.step()
    fabric.save("fabric.ckpt", {"model": model})
    (saved := bigrams()).load_state_dict(torch.load("fabric.ckpt", "cpu")["model"])
    return before.item(), bigram_loss(saved, counting(32)).item()


def sft():
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    data = Dataset.from_dict({"text": list(map(" ".join, sentences(128)))})
    before = gpt_loss(model := gpt())
    SFTTrainer(
        model, SFTConfig(**arguments()), train_dataset=data, processing_class=tokenizer()
    ).train()
    return before, gpt_loss(model)


def dpo():
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    pairs = [
        (" ".join(s[:3]), " " + " ".join(s[3:]), " " + " ".join(s[:2:-1])) for s in sentences(128)
    ]
    keys = ("prompt", "chosen", "rejected")
    data = Dataset.from_list([dict(zip(keys, pair, strict=True)) for pair in pairs])
    trainer = DPOTrainer(
        gpt(), gpt(), DPOConfig(**arguments()), train_dataset=data, processing_class=tokenizer()
    )
    before = trainer.evaluate(trainer.train_dataset)["eval_loss"]
    trainer.train()
    return before, trainer.evaluate(trainer.train_dataset)["eval_loss"]


def grpo():
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def says_w3(completions, **_):
        return [float(text.split().count("w3")) for text in completions]

    def loss():
        logits = model.eval()(counting(32).to(model.device)).logits
        return 1 - logits.softmax(-1)[..., 3].mean().item()

    data = Dataset.from_dict({"prompt": [" ".join(s[:3]) for s in sentences(128)]})
    config = GRPOConfig(**arguments(num_generations=4, max_completion_length=4))
    model = gpt()
    before = loss()
    GRPOTrainer(model, says_w3, config, data, processing_class=tokenizer()).train()
    return before, loss()


def sentence_transformers():
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import losses, modules

    torch.manual_seed(0)
    embedding = modules.StaticEmbedding(tokenizer(), embedding_dim=16)
    model = st.SentenceTransformer(modules=[embedding], device="cpu" if ON_CPU else None)
    halves = [{"one": " ".join(s[:2]), "other": " ".join(s[2:4])} for s in sentences(128)]
    loss = losses.MultipleNegativesRankingLoss(model, gather_across_devices=True)
    args = st.SentenceTransformerTrainingArguments(**arguments(learning_rate=0.1))
    data = Dataset.from_list(halves)

    def loss_of_all():
        one, other = (model.encode(list(data[key]), convert_to_tensor=True) for key in halves[0])
        return nn.functional.cross_entropy(
            20 * model.similarity(one, other).cpu(), torch.arange(128)
        ).item()

    before = loss_of_all()
    st.SentenceTransformerTrainer(model, args, data, loss=loss).train()
    return before, loss_of_all()


results = {}
for name in sys.argv[1:]:
    sums.clear()
    losses = globals()[name]()
    dist.all_gather_object(each := [None] * dist.get_world_size(), (sums, losses[1]))
    assert all(after == losses[1] for _, after in each), each
    assert all([step[0] for step in own] == [step[0] for step in sums] for own, _ in each), name
    results[name] = {"losses": losses, "apart": any(own != sums for own, _ in each)}
if dist.get_rank() == 0:
    Path("results.json").write_text(json.dumps(results))
