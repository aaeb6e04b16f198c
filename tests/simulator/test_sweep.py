import pytest

import kit


@pytest.mark.slow
def test_the_simulator_gives_cudas_recorded_verdicts():
    done = kit.python("-m", "tools.sweep", "simulator")
    assert done.returncode == 0, done.stdout + done.stderr
