"""The kernels in half precision that only CUDA has, and those that it lacks as the CPU does."""

import pytest
import torch
from torch import fft, linalg

import kit

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:ComplexHalf|A window")]
HALVES = [torch.float16, torch.bfloat16]
SOLVERS = {
    "orthogonal_": torch.nn.init.orthogonal_,
    "cholesky": linalg.cholesky,
    "eigh": linalg.eigh,
    "eigvalsh": lambda a: linalg.eigvalsh(a, "U"),
    "qr": lambda a: linalg.qr(a, "complete"),
    "det": linalg.det,
    "solve": lambda a: linalg.solve(a, a),
    "solve_triangular": lambda a: linalg.solve_triangular(a, a, upper=True),
    "pdist": torch.pdist,
}
# Each transforms a signal of the size n, whatever the size of its input.
TRANSFORMS = {
    "fft": lambda x, n: fft.fft(x, n),
    "rfft": lambda x, n: fft.rfft(x[:, :n]),
    "irfft": lambda x, n: fft.irfft(x[:, : n // 2 + 1]),
    "rfft2": lambda x, n: fft.rfft2(x[:4, :n]),
    "ifftn": lambda x, n: fft.ifftn(x[:n], dim=0, norm="ortho"),
    "stft": lambda x, n: torch.stft(x, n, center=False, return_complex=True),
}


def signal(device, dtype):
    return torch.randn(8, 8, generator=torch.Generator().manual_seed(0)).to(dtype).to(device)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", SOLVERS)
def test_a_solver_takes_no_half(name, dtype, device):
    with pytest.raises(RuntimeError, match="not implemented for|Low precision"):
        SOLVERS[name](torch.eye(4, dtype=dtype, device=device))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_in_float16_takes_only_a_power_of_two(name, device):
    with pytest.raises(RuntimeError, match=r"powers of two .* size of\[(4, )?6\]"):
        TRANSFORMS[name](signal(device, torch.float16), 6)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_in_float16_gives_the_values_of_float32(name, device):
    kit.skip_if_hollow(device, "cuFFT")
    x = signal(device, torch.float16)
    result, expected = TRANSFORMS[name](x, 4), TRANSFORMS[name](x.cpu().float(), 4)
    assert result.dtype == (torch.complex32 if expected.is_complex() else torch.float16)
    torch.testing.assert_close(result.cpu().to(expected.dtype), expected, atol=0.03, rtol=0.01)


def test_a_transform_takes_bfloat16_of_any_size_from_torch_2_14(device):
    kit.skip_if_hollow(device, "cuFFT")
    x = signal(device, torch.bfloat16)
    if torch.__version__ < "2.14":
        with pytest.raises(RuntimeError, match="Unsupported dtype BFloat16"):
            fft.rfft(x, 6)
    else:
        torch.testing.assert_close(fft.rfft(x, 6).cpu(), fft.rfft(x.cpu().float(), 6))


def test_a_filter_in_float16_gets_the_gradient_of_float32(device):
    kit.skip_if_hollow(device, "cuFFT")

    def gradient(where, dtype):
        x = signal(where, dtype)
        taps = x[0].clone().requires_grad_()
        fft.irfft(fft.rfft(x) * fft.rfft(taps) / 8).square().mean().backward()
        return taps.grad.cpu().float()

    expected = gradient("cpu", torch.float32)
    torch.testing.assert_close(gradient(device, torch.float16), expected, atol=2e-3, rtol=0.02)


def test_complex_halves_keep_their_imaginary_part_and_have_no_product(device):
    z = torch.full((2, 2), 1 + 2j).to(torch.complex32).to(device)
    with pytest.raises(RuntimeError, match="not implemented for 'ComplexHalf'"):
        z @ z
    kit.skip_if_hollow(device, "a kernel that the CPU lacks")
    assert z.sum(0).dtype == torch.complex32
    assert z.sum(0).cpu().to(torch.complex64).tolist() == [2 + 4j] * 2
