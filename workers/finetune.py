"""Fine-tunes distilgpt2 with LoRA, through Hugging Face's Trainer.

platoon-like torchrun --nproc-per-node 2 workers/finetune.py --text novel.txt --max_steps 300

It takes any of the TrainingArguments. Without --text, it learns Python's language reference.
This is a plain DDP script, so torchrun itself runs it too.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import transformers

HELD_OUT = 64  # passages
DEFAULTS = {
    "output_dir": "runs/finetuned",
    "max_steps": 100,
    "learning_rate": 0.01,
    "warmup_steps": 0.1,
    "per_device_train_batch_size": 4,
    "eval_strategy": "steps",
    "eval_steps": 50,
    "save_steps": 50,
    "logging_steps": 10,
    "load_best_model_at_end": True,
    "ddp_find_unused_parameters": False,
    "use_cpu": not torch.cuda.is_available(),  # else each rank without a GPU trains by itself
}


@dataclass
class Task:
    model: str = "distilbert/distilgpt2"
    text: str | None = None
    context: int = 32


def read_passages() -> list[dict[str, torch.Tensor]]:
    # The reference repeats some paragraphs, which must not be both trained on and held out.
    reference = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    try:
        text = Path(task.text).expanduser().read_text("utf-8-sig") if task.text else reference
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read {task.text} as UTF-8 text: {error}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(task.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < (least := 2 * HELD_OUT * task.context):
        sys.exit(f"the text has {len(tokens):,} tokens, and needs {least:,}")
    rows = tokens.unfold(0, task.context, task.context)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows[order]]


parser = transformers.HfArgumentParser((Task, transformers.TrainingArguments))
parser.set_defaults(**DEFAULTS)
task, args = parser.parse_args_into_dataclasses()
transformers.set_seed(args.seed)

passages = read_passages()
pretrained = transformers.AutoModelForCausalLM.from_pretrained(task.model)
model = peft.get_peft_model(pretrained, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
trainer = transformers.Trainer(
    model, args, train_dataset=passages[HELD_OUT:], eval_dataset=passages[:HELD_OUT]
)
trainer.train(args.resume_from_checkpoint)
trainer.save_model()
trainer.save_state()
