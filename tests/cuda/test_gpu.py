"""What only a real GPU can show. test_cuda.py has more tests that run on one."""

import pytest
import scenarios
from lab import ROOT
from scenarios import ON_GPU

pytestmark = pytest.mark.gpu


def test_several_stripes_on_every_gpu(gpu_lab):
    devices = [f"cuda:{rank % gpu_lab.gpus}" for rank in range(max(4, gpu_lab.gpus))]
    scenarios.contend(gpu_lab, ON_GPU, devices, 32_000_000)


def test_digits(gpu_lab):
    devices = f"cuda:0,cuda:{1 % gpu_lab.gpus}"
    script, config = ROOT / "workers/digits.py", ROOT / "controller/digits.toml"
    gpu_lab.cli("run", script, "-c", config, "--devices", devices, "--run-dir", gpu_lab.dir).ends()
    assert gpu_lab.summary["best"]["metrics"]["accuracy"] >= 0.96


@pytest.mark.parametrize("center", ["cuda:0", "host"])
def test_pytorch_in_every_dtype_after_work_on_a_side_stream(gpu_lab, center):
    gpu_lab.run(
        """
        import torch
        worker = platoon_like.Worker()
        kinds = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
        model = torch.nn.ParameterList(torch.zeros(100_003, dtype=kind) for kind in kinds)
        model.to(worker.device)
        worker.attach(model, validate=lambda m: {"loss": torch.rand((), device=worker.device)})
        random_state = torch.cuda.get_rng_state()
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            torch.cuda._sleep(500_000_000)
            for weights in model:
                weights.fill_(4)
        worker.step()
        assert all((weights == 3).all() for weights in model)
        assert torch.equal(torch.cuda.get_rng_state(), random_state)
        worker.finish()
        assert all((weights == 1).all() for weights in model)
        """,
        "--alpha=0.25",
        "--tau=1",
        n=1,
        sync__center=center,
        validation__every=1,
    )


def test_a_small_alpha_moves_bfloat16_weights(gpu_lab):
    gpu_lab.run(
        """
        import torch
        worker = platoon_like.Worker()
        model = torch.nn.ParameterList([torch.zeros(1_000_000, dtype=torch.bfloat16)])
        worker.attach(model.to(worker.device))
        model[0].data.fill_(1)
        worker.sync()
        mark("mean", model[0].double().mean().item())
        """,
        "--alpha=0.001",
        n=1,
    )
    assert 1 - gpu_lab.value("mean") == pytest.approx(0.001, rel=0.05)


def test_a_model_moved_to_the_gpu_after_attach_and_one_split_over_devices(gpu_lab):
    process = gpu_lab.launch(
        """
        import torch
        worker = platoon_like.Worker()
        model = torch.nn.ParameterList([torch.zeros(9), torch.zeros(9)])
        worker.attach(model)
        model.to(worker.device)[0].data.fill_(4)
        worker.sync()
        mark("pulled", model[0].tolist())
        model[1].data = model[1].data.cpu()
        worker.sync()
        """,
        "--alpha=0.25",
        n=1,
    )
    process.refuses(1, "move the whole model")
    assert gpu_lab.value("pulled") == [3] * 9


def test_a_device_side_assertion_costs_only_the_worker_that_has_it(gpu_lab):
    process = gpu_lab.run(
        """
        import torch
        worker = platoon_like.Worker()
        model = torch.nn.ParameterList([torch.zeros(1_000_000)]).to(worker.device)
        worker.attach(model)
        worker.step()
        if worker.rank == 1 and worker.steps == 1:
            model[0].data[torch.tensor([2_000_000], device=worker.device)]
            worker.step()
            assert False, "the exchange did not notice"
        barrier("restarted")
        for _ in range(8):
            model[0].data.fill_(1)
            worker.step()
        worker.finish()
        assert 0.99 < model[0].min() <= model[0].max() <= 1
        """,
        "--devices=cuda:0,cuda:0",
        "--alpha=0.5",
        "--tau=1",
        n=None,
        sync__center="cuda:0",
    )
    assert "device-side assert" in process.err
    assert [worker["restarts"] for worker in gpu_lab.summary["workers"]] == [0, 1]


def test_a_pytorch_run_repeats_across_a_resume(gpu_lab):
    scenarios.pytorch_repeats_across_a_resume(gpu_lab, "cuda:0")


@pytest.mark.parametrize("center", ["cuda:0", "host"])
def test_allreduce_equals_one_process_with_the_whole_batch(gpu_lab, center):
    script = """
        import copy, torch
        worker, nn = platoon_like.Worker(), torch.nn
        x, y = torch.randn(2, 203, 300, dtype=torch.float64, device=worker.device)
        model = nn.Sequential(nn.Linear(300, 500), nn.Tanh(), nn.Linear(500, 300)).to(x)
        alone = copy.deepcopy(model)

        def train(model, batches, before_clipping=int, after=int):
            for indices in batches:
                optimizer.zero_grad()
                (model(x[indices]) - y[indices]).square().mean().backward()
                before_clipping()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                after()

        optimizer = torch.optim.AdamW(alone.parameters(), 0.01, fused=True)
        train(alone, np.split(np.random.default_rng([0, 0]).permutation(203), range(8, 203, 8)))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
        worker.attach(model, optimizer)
        train(model, worker.batches(203, 4), worker.average_gradients, worker.step)
        worker.finish()
        torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=1e-9)
    """
    devices = f"--devices=cuda:0,cuda:{1 % gpu_lab.gpus if center == 'host' else 0}"
    gpu_lab.run(script, devices, "--rule=allreduce", n=None, sync__center=center)


def test_auto_trains_under_a_loss_scaler_through_a_death_on_each_side_of_the_switch(gpu_lab):
    script = """
        import torch
        worker = platoon_like.Worker()
        x = torch.randn(6400, 32, device=worker.device)
        y = x @ torch.randn(32, 8, device=worker.device) / 8
        model = torch.nn.Linear(32, 8).to(worker.device)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0, fused=True)
        scaler = torch.amp.GradScaler(init_scale=2.0**30)  # so that the first steps overflow
        validate = lambda model: {"loss": (model(x) - y).square().mean()}
        worker.attach(model, optimizer, validate=validate, state={"scaler": scaler})
        mark(f"life-{worker.rank}-{marked('first') + marked('second')}")
        batches = worker.batches(len(x), 32)
        for _ in worker.epochs(6):
            for indices in batches:
                optimizer.param_groups[0]["lr"] = 0.01 * (1 - worker.progress)
                with torch.autocast("cuda", torch.float16):
                    loss = torch.nn.functional.mse_loss(model(x[indices]), y[indices])
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                worker.step()
                for death, progress, life in ("first", 0.1, 1), ("second", 0.5, 2):
                    if worker.rank == 1 and worker.progress > progress and not marked(death):
                        mark(death)
                        os.kill(os.getpid(), 9)
                    if marked(death) and not marked(f"life-1-{life}"):
                        time.sleep(0.2)  # or the run would be over before it is back
        worker.finish()
    """
    gpu_lab.run(script, "--devices=cuda:0,cuda:0", "--rule=auto", n=None, sync__warmup=0.25)
    assert [worker["restarts"] for worker in gpu_lab.summary["workers"]] == [0, 2]
    assert gpu_lab.summary["best"]["metrics"]["loss"] < 1e-3


@pytest.mark.parametrize("rule", ["easgd", "local-sgd"])
def test_buffers_are_merged_and_local_tensors_kept(gpu_lab, rule):
    script = """
        import torch
        worker, model = platoon_like.Worker(), torch.nn.Linear(1, 1)
        model.register_buffer("mask", torch.ones(50_001, 2, dtype=torch.bfloat16))
        model.register_buffer("queue", torch.zeros(50_001))
        worker.attach(model.to(worker.device), local=["queue"])
        model.mask[worker.rank :: 3] = 0
        model.queue += worker.rank + 1
        for _ in worker.iterations(3):
            worker.step()
        assert (model.mask.flatten() == (torch.arange(100_002) // 2 % 3 == 2).cuda()).all()
        assert (model.queue == worker.rank + 1).all()
        worker.finish()
    """
    flags = "--devices=cuda:0,cuda:0", "--tau=1", "--rule", rule
    gpu_lab.run(script, *flags, n=None, run__deterministic=True)


@pytest.mark.parametrize("captured", ["before", "after", "never"])
def test_eta_scales_a_rate_on_the_gpu_and_refuses_a_captured_step(gpu_lab, captured):
    script = """
        import torch
        worker = platoon_like.Worker()
        model = torch.nn.ParameterList([torch.zeros(9)]).to(worker.device)
        rate = torch.tensor(0.25, device=worker.device)
        optimizer = torch.optim.Adam(model.parameters(), rate, eps=0, capturable=True)
        model[0].grad = torch.ones_like(model[0])
        optimizer.step()

        def capture():
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
            return graph.replay

        step = capture() if sys.argv[1] == "before" else optimizer.step
        worker.attach(model, optimizer)
        step = capture() if sys.argv[1] == "after" else step
        for _ in worker.iterations(3):
            step()
            worker.step()
        assert abs(model[0][0].item() + 0.25 + 3 * 0.5) < 1e-3
    """
    process = gpu_lab.launch(script, "--eta=0.5", "--", captured, n=1)
    process.ends(0 if captured == "never" else 1)
    assert ("CUDA graph" in process.err) == (captured != "never")


def test_a_graph_on_the_scripts_own_stream_makes_exchanges_block(gpu_lab):
    script = """
        import torch
        worker = platoon_like.Worker()
        model = torch.nn.ParameterList([torch.zeros(9)]).to(worker.device)
        worker.attach(model)
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
            model[0].data.add_(1)
        worker.step()
    """
    assert "uses CUDA graphs" in gpu_lab.run(script, "--tau=1", n=1, sync__overlap=True).err


def test_with_one_stream_an_exchange_follows_the_optimizer_and_an_lstm_loads(gpu_lab):
    script = """
        import safetensors.torch, torch
        worker = platoon_like.Worker()
        model = torch.nn.LSTM(4, 4).to(worker.device)
        worker.attach(model, optimizer := torch.optim.SGD(model.parameters(), 1.0))
        expected = model.weight_hh_l0.detach() - 1
        model.weight_hh_l0.grad = torch.full_like(expected, 4)
        torch.cuda._sleep(500_000_000)
        optimizer.step()
        worker.step()
        assert worker._participant.replica.model.stream(worker.device) == 0
        worker.finish()
        path = os.environ["PLATOON_LIKE_RUN"] + "/center.safetensors"
        safetensors.torch.load_model(fresh := torch.nn.LSTM(4, 4), path)
        torch.testing.assert_close(fresh.to(worker.device).weight_hh_l0.detach(), expected)
    """
    gpu_lab.run(script, "--alpha=0.25", "--tau=1", n=1)
