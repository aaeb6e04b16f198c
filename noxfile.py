"""`nox` runs the integration tests on every supported stack; `nox -s 'stack(trl-0.2.1)'` on one.

A stack is installed without dependencies and laid over the current environment, which supplies
torch and the test tools. That saves a torch for each, and old pins need not agree with new tools.
"""

import hashlib
import os
import shutil
import sys
from pathlib import Path

import nox

_REQUESTS = ["requests", "urllib3", "charset_normalizer", "certifi"]
_OLD_HUB = [
    *("huggingface_hub==0.36.0", "datasets==3.6.0", "fsspec==2025.3.0", "dill==0.3.8"),
    *("multiprocess==0.70.16", *_REQUESTS),
]
STACKS = {
    "newest": [],
    "trl-1.12.0": ["trl==1.12.0", *_REQUESTS],
    "trl-0.16.1": [
        *("trl==0.16.1", "transformers==4.51.3", "accelerate==1.6.0", "tokenizers==0.21.*"),
        *("peft==0.15.2", *_OLD_HUB),
    ],
    "trl-0.11.4": [
        *("trl==0.11.4", "transformers==4.45.2", "accelerate==0.34.2", "tokenizers==0.20.*"),
        *("peft==0.13.2", "tyro==0.8.14", "docstring_parser", "shtab", *_OLD_HUB),
    ],
    "trl-0.2.1": [
        *("trl==0.2.1", "transformers==4.26.1", "accelerate==0.16.0", "tokenizers==0.13.3"),
        *("setuptools<80", *_OLD_HUB),
    ],
}
_FILES = """
    ranks/test_collectives core/test_config core/test_upstream
    trainers/test_batches trainers/test_ppo trainers/test_trainer trainers/test_trl
"""
INTEGRATION_TESTS = [f"tests/{name}.py" for name in _FILES.split()]
# transformers 4.26 predates Llama, on which most tests train.
WITHOUT_LLAMA = [
    *("tests/trainers/test_ppo.py", "tests/trainers/test_trainer.py"),
    *("tests/core/test_upstream.py", "-k", "ppo or step_1000 or seq2seq or upstream"),
]
DEEPSPEED_NEEDS = ["hjson", "ninja", "py-cpuinfo", "pydantic", "msgpack", "einops"]
nox.options.sessions = ["stack"]


def installed(session, name, pins, *options):
    """The folder that holds those packages. The first call for them installs them."""
    overlay = Path(
        ".nox", f"{name}-{hashlib.sha256(repr([pins, sys.version]).encode()).hexdigest()[:8]}"
    ).absolute()
    if pins and not overlay.exists():
        draft = overlay.with_name(f"incomplete-{name}")
        shutil.rmtree(draft, ignore_errors=True)
        pip = sys.executable, "-m", "pip", "install", "-q", "--target", str(draft)
        session.run(*pip, *options, *pins)
        draft.rename(overlay)
    return overlay


@nox.session(venv_backend="none")
@nox.parametrize("version", ["0.20.4", "0.18.9"], ids=["0.20.4", "0.18.9"])
def deepspeed(session, version):
    """Real DeepSpeed on the CPU. Its first run compiles an optimizer, which takes minutes."""
    needs = installed(session, "deepspeed-needs", DEEPSPEED_NEEDS)
    options = "--no-deps", "--no-build-isolation"
    overlay = installed(session, f"deepspeed-{version}", [f"deepspeed=={version}"], *options)
    environment = {
        "PYTHONPATH": os.pathsep.join(map(str, [overlay, needs])),
        "PATH": os.pathsep.join([os.environ["PATH"], str(needs / "bin")]),
        "TORCH_EXTENSIONS_DIR": str(overlay / "compiled"),
    }
    tests = "tests/learning/test_under_deepspeed.py", "-m", "slow"
    session.run(sys.executable, "-m", "pytest", "-q", *tests, env=environment)


@nox.session(venv_backend="none")
@nox.parametrize("name", list(STACKS), ids=list(STACKS))
def stack(session, name):
    overlay = installed(session, name, STACKS[name], "--no-deps")
    # Plugins by name: the environment's newer libraries advertise some that a stack lacks.
    plugins = ["-p", "xdist", "-p", "trainer_plugins._pytest_plugin"]
    environment = {
        "PYTHONPATH": str(overlay),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1",  # old transformers cannot resume without
    }
    tests = WITHOUT_LLAMA if name == "trl-0.2.1" else INTEGRATION_TESTS
    if any(argument.startswith("tests/") for argument in session.posargs):
        tests = []
    session.run(
        sys.executable, "-m", "pytest", "-q", *plugins, *tests, *session.posargs, env=environment
    )
