"""What only Ascend's torch_npu can show."""

import pytest
import torch

import kit

needs_an_npu = pytest.mark.skipif("not hasattr(torch, 'npu')", reason="needs an NPU")
pytestmark = [pytest.mark.gpu, needs_an_npu]


@pytest.mark.parametrize("operation", [torch.xlogy, torch.fmod, torch.isclose])
def test_a_host_scalar_that_cuda_takes_is_moved(operation):
    x, scalar = torch.linspace(1, 5, 3), torch.tensor(3.0)
    with pytest.raises(RuntimeError, match=kit.REFUSAL):
        operation(x.npu(), scalar)
    with kit.repairing(torch.device("npu", 0)) as report:
        torch.testing.assert_close(operation(x.npu(), scalar).cpu(), operation(x, scalar))
    assert [finding.operands[1].moved_to for finding in report.findings] == ["npu:0"]


def test_a_host_scalar_that_it_takes_is_left_alone():
    with kit.repairing(torch.device("npu", 0), strict=True) as report:
        assert (torch.ones(2).npu() * torch.tensor(2.0)).tolist() == [2, 2]
    assert not report.findings


def test_the_yaml_flag(tmp_path):
    (tmp_path / "job.yaml").write_text("device_placement: true")
    (tmp_path / "job.py").write_text("import kit\nkit.trainer(None, cls=kit.Weighted).train()")
    done = kit.command("run", "--config=job.yaml", "job.py", cwd=tmp_path)
    assert (done.returncode, "moved to npu:0" in done.stderr) == (0, True), done.stderr
