"""`check` follows a job that goes around the usual hooks, or that only looks at a GPU package."""

import json

import pytest

import kit

pytestmark = pytest.mark.slow


def test_a_trainer_with_its_own_events_and_evaluation_is_cut(check):
    done, findings = check("""
        import kit, transformers
        class Own(transformers.Trainer):
            def evaluation_loop(self, dataloader, **rest):
                return super().evaluation_loop(dataloader=dataloader, **rest)
        trainer = kit.trainer(None, cls=Own, max_steps=10**6, eval_strategy="steps")
        handler = trainer.callback_handler
        def tell_all(event, args, state, control, **more):
            for callback in handler.callbacks:
                getattr(callback, event)(args, state, control, model=trainer.model, **more)
            return control
        handler.call_event = tell_all
        trainer.train()
        """)
    assert (done.returncode, findings) == (0, []), done.stderr
    assert "3 of 1,000,000 steps" in done.stdout


@pytest.mark.exhaustive
def test_an_evaluation_loop_that_never_calls_the_stock_one_is_cut_and_its_rows_are_seen(check):
    done, (finding,) = check("""
        import kit, torch, transformers
        class Own(transformers.Trainer):
            def evaluation_loop(self, dataloader, *args, **kwargs):
                for inputs in dataloader:
                    print("a batch")
                    self.prediction_step(self.model, inputs, True)
        rows = kit.examples(20_000)
        rows[15_000]["input_ids"][0] = 99
        kit.trainer(None, cls=Own).evaluate(rows)
        """)
    assert finding["subject"] == "row 15000 of the evaluation set", done.stderr
    assert done.stdout.count("a batch") < 100


@pytest.mark.parametrize(
    ("line", "words"),
    kit.first(
        1,
        [
            ("", "shrunk to few layers"),
            ("model.model.layers[5].mlp.register_forward_hook(lambda m, i, o: o.cpu())", "found"),
            ("model.get_submodule('model.lay' + 'ers.5'.lower())", "shrunk,"),
        ],
    ),
)
def test_shrink_leaves_out_layers_only_if_nothing_needs_them(line, words, check, tmp_path):
    kit.llama(num_hidden_layers=6).save_pretrained(tmp_path / "model")
    source = f"""
        import torch, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained("model").cuda()
        {line}
        model(torch.ones(1, 4).long().cuda())
        """
    done, findings = check(source, "--shrink")
    assert (words in done.stdout, len(findings)) == (True, words == "found"), done.stderr


@pytest.mark.exhaustive
def test_a_batch_size_that_is_set_after_the_cap_is_the_real_one(check):
    source = """
        import kit, transformers
        args = kit.arguments(None, max_steps=-1, per_device_train_batch_size=8)
        args.per_device_train_batch_size = 16
        transformers.Trainer(kit.llama(), args, kit.collate, kit.examples(320)).train()
        """
    done, _ = check(source, "--shrink")
    assert (done.returncode, " of 60 steps" in done.stdout) == (0, True), done.stdout + done.stderr


@pytest.mark.parametrize("workers", kit.cases([0, 1], in_ci=[0]))
def test_the_rows_of_a_stateful_loader_are_seen_in_a_loop_with_no_optimizer(workers, check):
    done, (finding,) = check(
        f"""
        import torch; torch.multiprocessing.set_start_method("fork")
        from torchdata.stateful_dataloader import StatefulDataLoader
        labels = torch.zeros(4_000).long().index_fill(0, torch.tensor(3_000), 3)
        rows = torch.utils.data.TensorDataset(torch.randn(4_000, 2), labels)
        model = torch.nn.Linear(2, 3).cuda()
        for x, y in StatefulDataLoader(rows, 2, num_workers={workers}):
            model.zero_grad()
            torch.nn.functional.cross_entropy(model(x.cuda()), y.cuda()).backward()
            model.weight.data.add_(model.weight.grad, alpha=-0.1)
        """,
        "--steps=3",
    )
    assert finding["subject"] == "row 3000 of the training set", done.stderr
    assert "covered 3 steps" in done.stdout


def test_an_object_that_only_looks_like_a_loader_is_left_alone(check):
    done, _ = check("""
        import torch, types
        from torch.utils.data.dataloader import _SingleProcessDataLoaderIter
        real = torch.utils.data.DataLoader(torch.ones(4, 2))
        fake = types.SimpleNamespace(**{name: getattr(real, name) for name in dir(real)})
        del fake.batch_sampler
        print(sum(x.cuda().sum() for x in _SingleProcessDataLoaderIter(fake)).item())
        """)
    assert (done.returncode, done.stdout[:3]) == (0, "8.0"), done.stderr


def test_a_clean_verdict_says_what_it_has_not_followed(check):
    done, _ = check("import torch; torch.ones(1, device='cuda', requires_grad=True).backward()")
    assert done.stdout.endswith("but no step was counted, and no DataLoader's row was seen\n")


def test_any_name_of_a_gpu_package_imports_and_only_its_use_is_refused(check):
    done, findings = check("""
        import importlib.util, torch, transformers.utils
        from bitsandbytes.optim.optimizer import Optimizer2State
        from deepspeed.moe.layer import MoE
        class Mine(Optimizer2State, MoE): ...
        assert transformers.utils.is_flash_attn_2_available()
        assert importlib.util.find_spec("flash_attn")
        print("imported")
        Mine()
        """)
    assert (done.returncode, findings, "imported" in done.stdout) == (2, [], True), done.stderr
    assert "the stand-in for bitsandbytes has no Optimizer2State" in done.stderr


def test_varlen_attention_keeps_rows_apart_and_an_rnn_trains_only_in_training_mode(check):
    done, (finding,) = check("""
        import torch
        from torch.nn.attention.varlen import varlen_attn
        x, ends = torch.randn(12, 2, 32).cuda().bfloat16(), torch.tensor([0, 5, 12]).int().cuda()
        first = x[:5].transpose(0, 1)
        alone = torch.nn.functional.scaled_dot_product_attention(first, first, first)
        packed = varlen_attn(x, x, x, ends, ends, 7, 7)[:5].transpose(0, 1)
        torch.testing.assert_close(packed, alone, atol=0.05, rtol=0.05)
        layer = torch.nn.LSTM(32, 2).cuda()
        layer(x.float())[0].sum().backward()
        layer.eval()(x.float())[0].sum().backward()
        """)
    assert (finding["line"], "training mode" in finding["problem"]) == (10, True), done.stderr


def test_shrink_keeps_the_generation_config(check, tmp_path):
    (model := kit.llama()).generation_config.suppress_tokens = [7]
    model.save_pretrained(tmp_path / "model")
    source = """
        import transformers
        model = transformers.AutoModelForCausalLM.from_pretrained("model").cuda()
        print("suppressed", model.generation_config.suppress_tokens)
        """
    assert "suppressed [7]" in check(source, "--shrink")[0].stdout


def test_a_colab_notebook_makes_its_folders_and_leaves_none(tmp_path):
    cells = [
        "try:\n    import google.colab\nexcept ImportError:\n    print('not in Colab')",
        "from google.colab import drive\ndrive.mount('/content/drive')\nname = 'weights'",
        "!mkdir -p {name}/best && touch $name/a\n!touch b && pip install nothing\n%cd weights",
        "import os, torch\ntorch.save(torch.ones(1).cuda() + 1, 'best/a.pt')",
        "print(sorted(os.listdir()), os.path.exists('../b'))",
    ]
    notebook = {"cells": [{"cell_type": "code", "source": cell} for cell in cells]}
    (tmp_path / "job.ipynb").write_text(json.dumps(notebook))
    done, _ = kit.check(tmp_path, "job.ipynb", cwd=tmp_path)
    if json.loads((tmp_path / "found.json").read_text())["coverage"]["guard"] != "view":
        pytest.skip("this machine cannot discard what a shell writes")
    assert done.stdout.startswith("not in Colab\n['a', 'best'] False\n"), done.stderr
    assert (done.returncode, (tmp_path / "weights").exists()) == (0, False)


FLEX = """
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention
    layer, attend = torch.nn.Linear(16, 16).cuda(), torch.compile(flex_attention)
    optimizer, slopes = torch.optim.SGD(layer.parameters(), 0.1), torch.zeros(2).cuda()
    causal = create_block_mask(lambda b, h, i, j: i >= j, None, None, {length}, {length})
    for _ in range(3):
        x = layer(torch.randn(1, 2, {length}, 16).cuda())
        out = attend(x, x, x, lambda score, b, h, i, j: score + slopes[h], causal)
        out.square().mean().backward(), optimizer.step(), optimizer.zero_grad()
"""


def test_flex_attention_trains_and_gives_sdpas_numbers(check):
    done, findings = check(f"""{FLEX.format(length=128)}
    expected = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
    torch.testing.assert_close(out, expected)
    """)
    assert (done.returncode, findings) == (0, []), done.stderr


@pytest.mark.parametrize(("flat_targets", "status"), kit.first(1, [("long", 1), ("int", 0)]))
def test_ctc_is_deterministic_only_on_cudnn(flat_targets, status, check):
    done, _ = check(f"""
        import torch
        torch.use_deterministic_algorithms(True)
        x, targets = torch.ones(8, 1, 4).cuda().requires_grad_(), torch.ones(2).{flat_targets}()
        torch.nn.functional.ctc_loss(x, targets, [8], [2]).backward()
        """)
    assert (done.returncode, "ctc_loss_backward" in done.stdout) == (status, bool(status))


@pytest.mark.parametrize(
    "line",
    kit.first(
        1, ["torch.from_dlpack(x.detach())", "torch.cond(x > 0, same, same, [x]).backward()"]
    ),
)
def test_what_torch_cannot_do_on_our_device_is_not_the_jobs_crash(line, check):
    done, findings = check(f"""
        import torch
        x, same = torch.ones(()).cuda().requires_grad_(), lambda x: x * 1
        for batch in torch.utils.data.DataLoader(range(9)):
            {line}
        """)
    assert (done.returncode, findings, "simulator" in done.stderr) == (2, [], True), done.stderr


@pytest.mark.parametrize("options", kit.first(1, ["", "affine=False, track_running_stats=False"]))
def test_sync_batch_norm_on_two_ranks_gives_the_whole_batchs_numbers(options, check):
    done, findings = check(
        f"""
        import torch, torch.distributed as dist
        from torch.testing import assert_close
        dist.init_process_group("nccl")
        torch.cuda.set_device(rank := dist.get_rank())
        assert dist.get_backend() == "nccl"
        torch.manual_seed(0)
        x, weights = torch.randn(7, 3, 4, 5) * 2 + 1, torch.randn(7, 3, 4, 5)
        own = slice(2, 7) if rank else slice(2)
        whole, synced = torch.nn.BatchNorm2d(3, {options}), torch.nn.SyncBatchNorm(3, {options})
        part = x[own].cuda().requires_grad_()
        expected, result = whole(x.requires_grad_()), synced.cuda()(part)
        (expected * weights).sum().backward(), (result * weights[own].cuda()).sum().backward()
        assert_close((result.cpu(), part.grad.cpu()), (expected[own], x.grad[own]))
        assert_close(synced.state_dict(), whole.state_dict(), check_device=False)
        for ours, theirs in zip(synced.parameters(), whole.parameters()):
            dist.all_reduce(ours.grad)
            assert_close(ours.grad.cpu(), theirs.grad)
        """,
        "--ranks=2",
    )
    assert (done.returncode, findings) == (0, []), done.stderr


def test_a_job_talks_to_trackers_that_are_off(check, tmp_path):
    (tmp_path / "wandb.py").write_text(
        "run = None\nclass Run(str):\n    dir = 'run/files'\n"
        "def init(mode):\n    global run\n    return (run := Run(f'a {mode} run'))\n"
    )
    done, findings = check(
        """
        import accelerate, torch, wandb
        accelerator = accelerate.Accelerator(log_with=["tensorboard", "wandb"], project_dir="logs")
        accelerator.init_trackers("job", config={"rate": 0.1})
        torch.ones(1, device=accelerator.device, requires_grad=True).sum().backward()
        accelerator.log({"loss": 1.0}, step=1)
        accelerator.get_tracker("tensorboard", unwrap=True).add_images("samples", [], 1)
        accelerator.trackers[0].writer.flush()
        accelerator.get_tracker("wandb").run.summary["best"] = 1
        print([tracker.name for tracker in accelerator.trackers], wandb.run)
        torch.save({}, f"{wandb.run.dir}/model.pt")
        accelerator.end_training()
        """,
        "--allow-writes",
    )
    assert (done.returncode, findings, (tmp_path / "logs").exists()) == (0, [], False), done.stderr
    assert "['tensorboard', 'wandb'] a disabled run" in done.stdout


@pytest.mark.exhaustive
def test_a_loader_that_keeps_one_iterator_for_all_epochs_does_not_run_out(check):
    done, findings = check(
        """
        import itertools, torch
        class Repeat:
            def __init__(self, batches):
                self.batches = batches
            def __iter__(self):
                return itertools.cycle(self.batches)
        class Endless(torch.utils.data.DataLoader):
            def __init__(self, *args):
                super().__init__(*args)
                vars(self)["batch_sampler"] = Repeat(self.batch_sampler)
                self.batches = super().__iter__()
            def __len__(self):
                return len(self.batch_sampler.batches)
            def __iter__(self):
                for _ in range(len(self)):
                    yield next(self.batches)
        model, loader = torch.nn.Linear(4, 1).cuda(), Endless(torch.randn(40, 4), 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for epoch in range(3):
            for batch in loader:
                model(batch.cuda()).square().mean().backward()
                optimizer.step(), optimizer.zero_grad()
        """,
        "--steps=3",
    )
    assert (done.returncode, findings, "running again" in done.stderr) == (0, [], False)


def test_a_stream_that_reads_loaders_keeps_its_length(check):
    done, findings = check(
        """
        import torch
        from torch.utils.data import DataLoader, IterableDataset
        class Tasks(IterableDataset):
            def __iter__(self):
                for pair in zip(*(DataLoader(torch.randn(1000, 2), 2) for _ in "ab")):
                    yield from pair
        model = torch.nn.Linear(2, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for number, x in enumerate(DataLoader(Tasks(), None)):
            (loss := model(x.cuda()).square().mean()).backward()
            optimizer.step(), optimizer.zero_grad()
            if number == 900:
                loss.detach().numpy()
        """,
        "--steps",
        "3",
    )
    assert [finding["source"] for finding in findings] == ["loss.detach().numpy()"], done.stderr


@pytest.mark.exhaustive
def test_a_refusal_that_a_framework_rewords_is_no_second_error(check):
    done, findings = check("""
        import torch
        model = torch.nn.Embedding(4, 2).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        try:
            for step in range(10**6):
                model(torch.tensor([1]).cuda()).sum().backward()
                optimizer.step(), optimizer.zero_grad()
                if step == 500_000:
                    torch.linalg.qr(model.weight.bfloat16())
        except RuntimeError as error:
            error.args = ("It looks as if something is wrong.",)
            raise
        """)
    assert [finding["kind"] for finding in findings] == ["dtype"], done.stderr
    assert "unconfirmed" not in done.stdout + done.stderr
