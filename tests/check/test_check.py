import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest
import transformers

import kit
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.stand_ins import install
from trainer_plugins._rehearsal.check.job import shrink
from trainer_plugins._rehearsal.check.job.coverage import CoverageLog
from trainer_plugins._rehearsal.check.job.departures import Departures
from trainer_plugins._rehearsal.check.messages import Settings
from trainer_plugins._rehearsal.folder import RunFolder


def test_five_bugs_get_five_findings_in_one_run(tmp_path):
    script = kit.ROOT / "examples/five_bugs.py"
    done, findings = kit.check(tmp_path, script, cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    assert [(f["file"], f["line"]) for f in findings] == [
        (str(script), n) for n in (20, 21, 23, 24, 25)
    ]
    assert "sim:" not in done.stdout + json.dumps(findings)
    assert not (tmp_path / "outputs").exists()
    readme = (kit.ROOT / "README.md").read_text()
    assert findings[0]["fix"] in readme


@pytest.mark.slow
def test_a_long_run_is_cut_then_evaluates_and_saves_elsewhere(check, tmp_path):
    done, findings = check(
        """
        import kit, torch, transformers
        class Late(transformers.TrainerCallback):
            def on_evaluate(self, args, state, control, model, **kwargs):
                model.lm_head.weight[0] * torch.ones(16)
            def on_save(self, args, state, control, model, **kwargs):
                model.lm_head.weight.detach().numpy()
            def on_prediction_step(self, args, state, control, **kwargs):
                print("batch at step", state.global_step)
        settings = dict(max_steps=10**6, eval_strategy="steps", eval_steps=999, eval_delay=99)
        settings |= dict(output_dir="precious", save_strategy="epoch")
        settings |= dict(push_to_hub=True, report_to="wandb")
        trainer = kit.trainer(None, callbacks=[Late()], **settings)
        trainer.train(resume_from_checkpoint=True)
        trainer.save_model("final")
        trainer.push_to_hub()
        trainer.model.push_to_hub("name")
        """,
        "--steps=2",
    )
    assert (done.returncode, kit.lines(findings)) == (1, [4, 6]), done.stderr
    assert re.search(r"batch at step 999\n", done.stdout)
    assert re.search(r"2 of 1,000,000 steps.*, 1 rank, evaluated, resumed", done.stdout)
    assert {path.name for path in tmp_path.iterdir()} == {"train.py", "found.json"}


def test_a_plain_loop_with_threads_generators_and_a_later_error(check):
    done, findings = check(
        """
        import threading, torch
        model = torch.nn.Linear(2, 2).cuda()
        model(torch.ones(2)).sum().backward()
        torch.randn(2, device="cuda", generator=torch.Generator())
        (thread := threading.Thread(target=lambda: model.bias + torch.ones(2))).start()
        thread.join()
        raise KeyError("unrelated")
        """
    )
    assert (done.returncode, kit.lines(findings)) == (1, [3, 4, 5, 7])
    assert 'train.py", line 7' in done.stderr
    assert "runpy" not in done.stderr
    assert "train.py:3 in <module>" in done.stdout


CUDA = "import os, signal, torch\nx = torch.ones(2).cuda() * 2\n"


@pytest.mark.parametrize(
    ("source", "status", "message"),
    [
        (CUDA + "raise SystemExit(0)", 0, "no device mismatches"),
        ("import torch\ntorch.ones(2) * 2", 2, "nothing ran on the device"),
        (CUDA + "os.kill(os.getpid(), signal.SIGSEGV)", 2, "died of signal SIGSEGV"),
        ("import sglang", 2, "SGLang cannot be simulated"),
        (CUDA + "os._exit(3)", 2, "exited with status 3"),
        ("def broken(:", 2, "SyntaxError"),
    ],
)
@pytest.mark.slow
def test_exit_statuses(source, status, message, check):
    done, _ = check(source)
    assert (done.returncode, message in done.stdout + done.stderr) == (status, True), done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_device_in_a_forked_worker_is_a_finding(check):
    done, findings = check(
        CUDA + "list(torch.utils.data.DataLoader([1], num_workers=1,\n"
        "    collate_fn=lambda rows: torch.ones(1).cuda(), multiprocessing_context='fork'))"
    )
    assert (done.returncode, kit.lines(findings), findings[0]["repaired"]) == (1, [4], False)


@pytest.mark.slow
def test_a_worker_that_is_not_forked_may_put_its_batch_on_the_device(check):
    done, findings = check("""
        import torch
        def collate(rows):
            return torch.tensor(rows).cuda()
        if __name__ == "__main__":
            options = dict(collate_fn=collate, num_workers=1, multiprocessing_context="forkserver")
            for x in torch.utils.data.DataLoader([1, 2], 2, **options):
                print(x.device, x.abs().tolist())
        """)
    assert (done.returncode, findings, "cuda:0 [1, 2]" in done.stdout) == (0, [], True), done.stderr


@pytest.mark.slow
@kit.needs_torchscript
def test_a_mismatch_in_torchscript_is_a_finding(check):
    frozen = "torch.jit.freeze(torch.jit.script(torch.nn.ReLU().eval()))(x)"
    done, findings = check(
        CUDA + f"@torch.jit.script\ndef f(a, b):\n    return a * b\nf({frozen}, x.cpu())"
    )
    assert (done.returncode, kit.lines(findings)) == (1, [5])
    assert findings[0]["problem"].startswith("Expected all tensors")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_legacy_constructor_on_a_device_tensor_is_a_finding(check):
    done, findings = check(CUDA + "torch.FloatTensor(x)")
    assert (done.returncode, kit.lines(findings)) == (1, [3])
    assert ".float()" in findings[0]["fix"]


def test_a_refusal_in_a_thread_or_under_except_is_a_finding(check):
    done, findings = check(
        CUDA + "import threading\n"
        "def unwatched():\n"
        "    with torch._C.DisableTorchFunction():\n"
        "        torch.mul(x, x.cpu())\n"
        "(thread := threading.Thread(target=unwatched)).start()\n"
        "thread.join()\n"
        "try: unwatched()\n"
        "except RuntimeError: pass\n"
    )
    (finding,) = findings
    assert (done.returncode, finding["line"], finding["operation"], finding["count"]) == (
        1,
        6,
        "mul",
        2,
    )
    assert [operand["device"] for operand in finding["operands"]] == ["cuda:0", "cpu"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "error",
    kit.first(1, ["ValueError('unexpected device name')", "RuntimeError('expected device id')"]),
)
def test_a_scripts_own_error_is_shown_as_written(error, check):
    done, findings = check(CUDA + f"use_sim = sim = 1\nif use_sim: x[sim:2]; raise {error}")
    assert (done.returncode, findings) == (2, [])
    assert "if use_sim: x[sim:2]" in done.stderr


@pytest.mark.slow
def test_a_trainer_with_all_the_gpu_settings_is_clean(check, tmp_path):
    settings = "fsdp='full_shard', fp16=True, torch_compile=True, dataloader_num_workers=1"
    done, _ = check(f"import kit\nkit.trainer(None, {settings}).train()", "--ranks=2")
    assert (done.returncode, "3 of 3 steps, 12 of 12 rows, 2 ranks" in done.stdout) == (0, True), (
        done.stderr
    )
    stored = json.loads((tmp_path / "found.json").read_text())
    assert (stored["coverage"]["stand_ins"], "'loss': " in done.stdout) == ([], True)
    assert "torch.compile runs eagerly, without Inductor" in stored["notes"]


@pytest.mark.slow
def test_ranks_are_distributed_and_their_findings_merged(check):
    done, findings = check(
        """
        import accelerate, torch
        accelerator = accelerate.Accelerator()
        model = accelerator.prepare(torch.nn.Linear(2, 2))
        output = model(torch.ones(2).cuda())
        accelerator.backward((output * torch.ones(2, device="cuda:0")).sum())
        assert accelerator.gather(torch.tensor([accelerator.process_index])).tolist() == [0, 1]
        """,
        "--ranks=2",
    )
    assert done.returncode == 1, done.stderr
    assert sorted((f["line"], f["ranks"], f["count"]) for f in findings) == [
        (5, [1], 1),
        (6, [0, 1], 2),
    ]


STUCK = """
    import os, signal, subprocess, sys, time, torch, torch.distributed as dist
    dist.init_process_group("nccl")
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"],
                              start_new_session=True)
    dist.barrier()
    os.write(1, f"PIDS {{os.getpid()}} {{helper.pid}}\\n".encode())  # one write: ranks share it
    dist.barrier()
    if dist.get_rank() == 1:
        {}
    dist.barrier()
"""


def assert_all_gone(output):
    ranks, _, _ = output.partition("trainer-plugins")
    pids = [int(word) for word in ranks.replace("PIDS", " ").split() if word.isdecimal()]
    assert len(pids) == 4
    time.sleep(2)
    assert [
        p.pid
        for p in psutil.process_iter(["status"])
        if p.pid in pids and p.info["status"] != "zombie"
    ] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    kit.first(
        1,
        [
            ("os.kill(os.getpid(), signal.SIGKILL)", "rank 1 died of signal SIGKILL"),
            ("1 / 0", "rank 1: the script raised ZeroDivisionError"),
            ("time.sleep(300)", "still running after 25 s"),
        ],
    ),
)
def test_a_rank_that_dies_or_hangs_ends_the_run(fault, message, check):
    done, _ = check(STUCK.format(fault), "--ranks=2", "--timeout=25")
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert_all_gone(done.stdout)


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 2), (signal.SIGKILL, -9)])
def test_no_process_outlives_the_command(stop, status, tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(STUCK.format("time.sleep(300)")))
    command = [sys.executable, "-m", "trainer_plugins", "check", "--ranks=2", tmp_path / "train.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.readline() + process.stdout.readline()
        os.kill(process.pid, stop)
        assert process.wait(10) == status
    assert_all_gone(output)


FAMILIES = "llama qwen2 qwen3 mistral gemma2 gemma3_text mixtral qwen3_moe gpt2 bert t5"
LARGE = {
    "hidden_size": 8192,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_hidden_layers": 80,
}


@pytest.mark.parametrize("keep_width", [False, True])
@pytest.mark.parametrize("name", FAMILIES.split())
def test_shrink_builds_a_working_model_from_the_config_alone(name, keep_width, tmp_path):
    sizes = {
        "hidden_size": 384,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "vocab_size": 500,
        "num_hidden_layers": 5,
    }
    transformers.AutoConfig.for_model(name, **sizes, decoder_start_token_id=0).save_pretrained(
        tmp_path
    )
    auto = {"bert": "MaskedLM", "t5": "Seq2SeqLM"}.get(name, "CausalLM")
    with Patches() as patches:
        coverage = CoverageLog(folder := RunFolder.create(tmp_path))
        departures = Departures(folder, settings := Settings(keep_width=keep_width), coverage)
        install(patches, shrink.stand_ins(settings, departures, coverage, may_drop=bool))
        model = getattr(transformers, f"AutoModelFor{auto}").from_pretrained(tmp_path)
    batch = kit.collate(kit.examples(2))
    assert model(**batch).logits.shape == (2, 6, 500)
    assert model.config.hidden_size == (384 if keep_width else 64)
    assert model.config.num_hidden_layers == 5
    assert model.num_parameters() < (4 * 10**7 if keep_width else 3 * 10**6)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_shrink_checks_a_large_model_and_caps_the_batch(check, tmp_path):
    transformers.LlamaConfig(**LARGE).save_pretrained(tmp_path / "large")
    done, findings = check(
        """
        import kit, transformers
        load = transformers.AutoModelForCausalLM.from_pretrained
        flash = {"attn_implementation": "flash_attention_2"}
        model = load("large", dtype="bfloat16", device_map="auto", **flash)
        buggy = kit.with_loss(kit.weighted_loss)
        kit.trainer(None, model=model, cls=buggy, per_device_train_batch_size=8).train()
        """,
        "--shrink",
        "-v",
    )
    assert (done.returncode, findings[0]["operands"][0]["shape"]) == (1, [2, 6]), done.stderr
    assert "caps per_device_train_batch_size at 2" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("ranks", kit.cases([1, 2], in_ci=[2]))
@pytest.mark.parametrize(
    "name", kit.cases(["sft", "dpo", "grpo", "kto", "reward", "rloo"], in_ci=["grpo"])
)
def test_trls_own_scripts_are_clean(name, ranks, tmp_path):
    rows = [{"prompt": text, "chosen": " device", "rejected": " host"} for text in kit.texts()]
    settings = {
        "model_name_or_path": kit.save_checkpoint(tmp_path / "model"),
        "dataset_name": "data",
    }
    settings |= {
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "eval_strategy": "epoch",
    }
    if name == "sft":
        rows = [{"text": text} for text in kit.texts()]
    elif name in ("grpo", "rloo"):
        rows = [{"prompt": text} for text in kit.texts()]
        kit.llama("ForSequenceClassification", num_labels=1).save_pretrained(tmp_path / "reward")
        kit.tokenizer().save_pretrained(tmp_path / "reward")
        settings |= {
            "reward_model_name_or_path": "reward",
            "num_generations": 2,
            "max_completion_length": 4,
        }
    (tmp_path / "data").mkdir()
    for split in ("train", "test"):
        (tmp_path / f"data/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "x.yaml").write_text(json.dumps(settings))
    done, findings = kit.check(tmp_path, f"--ranks={ranks}", "--config=x.yaml", name, cwd=tmp_path)
    assert (done.returncode, findings) == (0, []), done.stderr
    assert "eval_loss" in done.stdout
