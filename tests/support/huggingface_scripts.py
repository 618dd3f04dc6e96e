"""Parts of scripts for Transformers' Trainer."""

SETUP = """
    import copy, torch, transformers
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback
    worker = platoon_like.Worker()
    calm = dict(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=16, n_layer=1, n_head=2, **calm))

    def examples(n):
        tokens = (torch.randint(16, (n, 1)) + torch.arange(8)) % 16
        labels = tokens.masked_fill(torch.arange(8) > torch.randint(1, 8, (n, 1)), -100)
        return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels)]

    def arguments(**changes):
        usual = dict(output_dir="out", learning_rate=0.01, disable_tqdm=True, save_strategy="no")
        return transformers.TrainingArguments(**usual | changes, dataloader_pin_memory=False)

    def note(name, value):
        with open(f"{name}.jsonl", "a") as file:
            print(json.dumps(value), file=file)
"""


REPORTING = """
    import peft
    base, data, held_out = copy.deepcopy(model), examples(64), examples(16)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, fan_in_fan_out=True))

    class Notes(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            note("evaluations", [worker.rank, state.global_step, metrics["eval_loss"]])

        def on_log(self, args, state, control, logs, **_):
            note("logs", [worker.rank, state.global_step, logs.get("loss")])

        def on_step_end(self, args, state, control, **_):
            time.sleep(0.03 if worker.rank == 0 else 0.005)
            after_step(state.global_step)

    class Subclass(Trainer):
        def compute_loss(self, model, inputs, *rest, **more):
            note("trained", inputs["input_ids"].shape[0] * model.training)
            loss = super().compute_loss(model, inputs, *rest, **more)
            if model.training:
                note("losses", loss.item())
            return loss

    def train(callbacks=(), **changes):
        usual = dict(eval_strategy="steps", save_strategy="steps", eval_steps=10, save_steps=10)
        usual |= dict(per_device_train_batch_size=4, logging_steps=5, load_best_model_at_end=True)
        trainer = Subclass(
            model,
            arguments(metric_for_best_model="score", **usual | changes),
            train_dataset=data,
            eval_dataset=held_out,
            compute_metrics=lambda _: {"score": score(trainer.state.global_step)},
            callbacks=[Notes(), *callbacks],
        )
        platoon_like.huggingface.prepare(trainer, worker)
        trainer.train()
        state = trainer.state
        mark(f"state-{worker.rank}", [state.best_model_checkpoint, state.global_step])
        trainer.save_model(f"export-{worker.rank}")
        best = peft.PeftModel.from_pretrained(base, "out/checkpoint-20")
        torch.testing.assert_close(model.state_dict(), best.state_dict(), rtol=0, atol=0)
        return trainer

    score = lambda step: -abs(step - 20)
    after_step = lambda step: None
"""
