"""What CUDA refuses because of a setting. On hollow CUDA these tests hold the simulator's rules."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import kit

pytestmark = pytest.mark.cuda


def ones(device, *shape, dtype=torch.float32):
    return torch.ones(shape, device=device, dtype=dtype, requires_grad=True)


def labels(device, *shape):
    return torch.zeros(shape, device=device, dtype=torch.long)


LINE, IMAGE, VOLUME = (1, 2, 8), (1, 2, 8, 8), (1, 2, 8, 8, 8)
NOT_DETERMINISTIC = {
    "adaptive_avg_pool2d": lambda d: F.adaptive_avg_pool2d(ones(d, *IMAGE), 3),
    "adaptive_avg_pool3d": lambda d: F.adaptive_avg_pool3d(ones(d, *VOLUME), 3),
    "adaptive_max_pool2d": lambda d: F.adaptive_max_pool2d(ones(d, *IMAGE), 3),
    "avg_pool3d": lambda d: F.avg_pool3d(ones(d, *VOLUME), 2),
    "max_pool3d": lambda d: F.max_pool3d(ones(d, *VOLUME), 2),
    "fractional_max_pool2d": lambda d: F.fractional_max_pool2d(ones(d, *IMAGE), 2, 3),
    "fractional_max_pool3d": lambda d: F.fractional_max_pool3d(ones(d, *VOLUME), 2, 3),
    "linear": lambda d: F.interpolate(ones(d, *LINE), 9, mode="linear"),
    "bicubic": lambda d: F.interpolate(ones(d, *IMAGE), 9, mode="bicubic"),
    "antialias": lambda d: F.interpolate(ones(d, *IMAGE), 4, mode="bilinear", antialias=True),
    "antialias cubic": lambda d: F.interpolate(ones(d, *IMAGE), 4, mode="bicubic", antialias=True),
    "reflect1d": lambda d: F.pad(ones(d, *LINE), (1, 1), "reflect"),
    "reflect3d": lambda d: F.pad(ones(d, *VOLUME), (1,) * 6, "reflect"),
    "grid2d": lambda d: F.grid_sample(ones(d, *IMAGE), ones(d, 1, 3, 3, 2), align_corners=False),
    "grid3d": lambda d: F.grid_sample(ones(d, *VOLUME), ones(d, 1, 3, 3, 3, 3), align_corners=True),
    "pixel loss": lambda d: F.cross_entropy(ones(d, *IMAGE), labels(d, 1, 8, 8)),
    "bag": lambda d: F.embedding_bag(labels(d, 1, 2), ones(d, 3, 2), mode="max"),
    "histc": lambda d: ones(d, 4).detach().histc() * ones(d, 1),
    "bincount": lambda d: labels(d, 4).bincount(ones(d, 4).detach()) * ones(d, 1),
    "median": lambda d: ones(d, 4, 4).median(0).values,
}
DETERMINISTIC = {
    "adaptive_max_pool3d": lambda d: F.adaptive_max_pool3d(ones(d, *VOLUME), 3),
    "trilinear": lambda d: F.interpolate(ones(d, *VOLUME), 9, mode="trilinear"),
    "reflect2d": lambda d: F.pad(ones(d, *IMAGE), (1,) * 4, "reflect"),
    "kthvalue": lambda d: ones(d, 4, 4).kthvalue(1).values,
    "global pool": lambda d: F.adaptive_avg_pool2d(ones(d, *IMAGE), 1),
    "max_pool2d": lambda d: F.max_pool2d(ones(d, *IMAGE), 2),
    "nearest": lambda d: F.interpolate(ones(d, *IMAGE), 9),
    "bilinear": lambda d: F.interpolate(ones(d, *IMAGE), 9, mode="bilinear"),
    "replicate": lambda d: F.pad(ones(d, *IMAGE), (1,) * 4, "replicate"),
    "loss": lambda d: F.cross_entropy(ones(d, 2, 8), labels(d, 2)),
    "each pixel": lambda d: F.cross_entropy(ones(d, *IMAGE), labels(d, 1, 8, 8), reduction="none"),
    "mean bag": lambda d: F.embedding_bag(labels(d, 1, 2), ones(d, 3, 2)),
    "counts": lambda d: labels(d, 4).bincount() * ones(d, 1),
    "integer histc": lambda d: labels(d, 4).histc(2) * ones(d, 1),
    "median of all": lambda d: ones(d, 4, 4).median(),
    "cumsum": lambda d: ones(d, 4).cumsum(0),
}
for name, since in {"bicubic": "2.15", "median": "2.16"}.items():
    if torch.__version__ >= since:
        DETERMINISTIC[name] = NOT_DETERMINISTIC.pop(name)


def skip_what_hollow_cuda_counts_itself(name, device):
    """CUDA's own answers to these show only with HOLLOW_NO_DATA=1."""
    if name.endswith(("histc", "bincount")):
        kit.skip_if_hollow(device, name)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.filterwarnings("ignore:.*does not have a deterministic")
@pytest.mark.parametrize("name", NOT_DETERMINISTIC)
def test_a_kernel_with_no_deterministic_form_is_refused(name, device, deterministic):
    skip_what_hollow_cuda_counts_itself(name, device)
    with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
        NOT_DETERMINISTIC[name](device).sum().backward()
    torch.use_deterministic_algorithms(True, warn_only=True)
    NOT_DETERMINISTIC[name](device).sum().backward()


@pytest.mark.parametrize("name", DETERMINISTIC)
def test_any_other_runs(name, device, deterministic):
    skip_what_hollow_cuda_counts_itself(name, device)
    (result := DETERMINISTIC[name](device)).sum().backward()
    assert result.device == device


FLASH, EFFICIENT = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kernel", "dtype", "width", "mask", "words"),
    [
        (FLASH, torch.bfloat16, 64, torch.bool, "No available kernel"),
        (FLASH, torch.float32, 64, None, "No available kernel"),
        (FLASH, torch.bfloat16, 512, None, "No available kernel"),
        (EFFICIENT, torch.float64, 64, None, "No available kernel"),
        (EFFICIENT, torch.bfloat16, 64, torch.float16, "attn_mask dtype"),
        (SDPBackend.MATH, torch.float32, 64, torch.long, "attn_mask dtype"),
    ],
)
def test_attention_that_no_allowed_kernel_takes(kernel, dtype, width, mask, words, device):
    query = ones(device, 2, 2, 16, width, dtype=dtype)
    mask = mask and torch.ones(16, 16, dtype=mask, device=device)
    with sdpa_kernel(kernel), pytest.raises(RuntimeError, match=words):
        F.scaled_dot_product_attention(query, query, query, mask)


@pytest.mark.parametrize(("kernel", "mask"), [(FLASH, None), (EFFICIENT, torch.bool)])
def test_a_forced_kernel_takes_what_it_can(kernel, mask, simulated_device):
    query = ones(simulated_device, 2, 2, 16, 64, dtype=torch.bfloat16)
    mask = mask and torch.ones(16, 16, dtype=mask, device=simulated_device)
    with sdpa_kernel(kernel):
        assert F.scaled_dot_product_attention(query, query, query, mask).equal(query)
