"""Each product loads only the code that it needs."""

import pytest

import kit

SHOW = "import sys; print(*(name for name in sys.modules if name.startswith('trainer_plugins')))"
HEALTHY_RUN = """
import kit, trainer_plugins
kit.trainer(kit.CPU, callbacks=[trainer_plugins.DevicePlacementCallback()]).train()
"""
SFT = """
import contextlib, trainer_plugins._cli
with contextlib.suppress(SystemExit):
    trainer_plugins._cli.main(["sft", "--help"])
"""


@pytest.mark.parametrize(
    ("source", "needed", "unneeded"),
    [
        pytest.param(
            HEALTHY_RUN,
            "_placement.trainers",
            ["_rehearsal", "_run", "_sanity.rules", "repair.fixes", "simulator"],
            marks=pytest.mark.slow,
        ),
        (SFT, "_run.trl_command", ["_rehearsal", "_placement", "simulator"]),
    ],
    ids=["the callback", "sft"],
)
def test_a_product_leaves_the_others_code_alone(source, needed, unneeded):
    loaded = kit.python("-c", source + SHOW).stdout.splitlines()[-1]
    assert (needed in loaded, [name for name in unneeded if f".{name}" in loaded]) == (True, [])
