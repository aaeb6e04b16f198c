"""A job is ended before it takes more of the host's memory than its allowance."""

import json

import pytest

import kit
from trainer_plugins._core.cards import GIB, parse_size
from trainer_plugins._rehearsal.launch.allowance import room_in_cgroups

slow = pytest.mark.slow
GROWS = "import time\nkept = [(b'x' * 2**25, time.sleep(0.02)) for _ in range(64)]\nprint('all')"


def report(folder):
    return json.loads((folder / "found.json").read_text())


def test_a_job_that_grows_is_ended_with_its_size_and_the_flags(check, tmp_path):
    done, _ = check(GROWS, "--max-memory=300MiB")
    assert (done.returncode, report(tmp_path)["cause"], "all" in done.stdout) == (
        2,
        "memory",
        False,
    )
    last = done.stderr.splitlines()[-1]
    assert all(words in last for words in ("ended at 0.", "0.3 GiB", "--max-memory", "--shrink"))


@slow
def test_align_has_an_allowance_too(tmp_path):
    (tmp_path / "train.py").write_text(GROWS)
    done = kit.command("align", "--max-memory=1GiB", "train.py", cwd=tmp_path)
    assert (done.returncode, "--max-memory" in done.stderr) == (2, True), done.stderr


def test_shared_pages_count_once_and_a_mapped_file_not_at_all(check):
    source = """
        import mmap, os, time
        shared, file = b"x" * 200 * 2**20, open("rows", "w+b")
        file.truncate(400 * 2**20)
        rows = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        rows.find(b"absent")
        for _ in range(3):
            if os.fork() == 0:
                time.sleep(0.6), os._exit(0)
        os.wait(), print("it has lived")
    """
    assert check(source, "--max-memory=400MiB")[0].stdout.startswith("it has lived")


@slow
@pytest.mark.parametrize(
    "line",
    kit.first(1, ["torch.ones(11 * 2**28, device='cuda')", "torch.empty(11 * 2**28).cuda()"]),
)
def test_a_large_tensor_is_refused_beforehand_even_if_the_job_would_catch_that(line, check):
    source = f"import torch\ntry: {line}\nexcept BaseException: print('caught')"
    done, _ = check(source, "--max-memory=2GiB")
    assert (done.returncode, "caught" in done.stdout) == (2, False)
    assert "asks for 11.0 GiB more for one tensor" in done.stderr


@slow
def test_weights_are_refused_by_their_index(check, tmp_path):
    kit.llama().config.save_pretrained(tmp_path / "model")
    index = {"metadata": {"total_size": 9000 * GIB}, "weight_map": {"a": "absent.safetensors"}}
    (tmp_path / "model/model.safetensors.index.json").write_text(json.dumps(index))
    done, _ = check("import transformers\ntransformers.LlamaModel.from_pretrained('model')")
    assert "9000.0 GiB more for the weights of model" in done.stderr


@slow
@pytest.mark.parametrize(("width", "is_shrunk"), [(4096, True), (256, False)])
def test_shrink_takes_a_large_model_that_is_built_from_a_config(width, is_shrunk, check):
    source = f"""
        import torch, transformers
        sizes = dict(hidden_size={width}, intermediate_size={width}, num_hidden_layers=2)
        model = transformers.LlamaModel(config := transformers.LlamaConfig(**sizes)).cuda()
        head = torch.nn.Linear(config.hidden_size, 1).cuda()
        print(head(model(torch.ones(1, 4).long().cuda())[0]).shape, head.in_features)
    """
    done, _ = check(source, "--shrink")
    assert (done.returncode, f" {64 if is_shrunk else width}\n" in done.stdout) == (0, True)
    assert ("found no model to shrink" in done.stderr) != is_shrunk


def test_each_cgroup_above_this_one_may_set_the_limit(tmp_path):
    files = {
        "proc/self/cgroup": "0::/slurm/job/step\n4:memory:/old\n1:cpu:/\n",
        "sys/fs/cgroup/slurm/job/step/memory.max": "max\n",
        "sys/fs/cgroup/slurm/job/memory.max": "900\n",
        "sys/fs/cgroup/slurm/job/memory.current": "500\n",
        "sys/fs/cgroup/slurm/job/memory.stat": "anon 300\ninactive_file 200\n",
        "sys/fs/cgroup/memory/old/memory.limit_in_bytes": "70\n",
        "sys/fs/cgroup/memory/old/memory.usage_in_bytes": "20\n",
        "sys/fs/cgroup/memory/old/memory.stat": "total_inactive_file 1\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(room_in_cgroups(tmp_path)) == [600, 51]


def test_a_size_is_read_as_people_type_it():
    sizes = ["16GiB", "16 g", "1.5GB", "800mib"]
    assert list(map(parse_size, sizes)) == [16 * GIB, 16 * GIB, 1_500_000_000, 800 * 2**20]
    for text in ("16", "0GiB", "-1G", "lots"):
        with pytest.raises(ValueError, match="such as 16GiB"):
            parse_size(text)
