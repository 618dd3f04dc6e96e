"""A loop of the user's own with Accelerate, as docs/migrating.md has it."""

import pytest


@pytest.mark.slow
def test_the_recipe_fills_a_cache_first_and_gives_the_weights_of_one_process(lab):
    script = """
        import copy, torch
        from accelerate import Accelerator
        worker, data = platoon_like.Worker(), torch.randn(24, 2, 3)
        alone = copy.deepcopy(model := torch.nn.Linear(3, 3))

        def make(model):
            optimizer = torch.optim.AdamW(model.parameters(), 0.1)
            return optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 6)

        accelerator = Accelerator(gradient_accumulation_steps=2)
        mark(f"arrived-{worker.rank}")
        with accelerator.main_process_first():
            if worker.rank == 0:
                wait("arrived-1"), mark("cache")
            assert marked("cache")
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
