"""What CUDA refuses and allows. The same table runs on the simulator and on a real GPU."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from operations import assign
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader

pytestmark = pytest.mark.cuda
MIXED = "Expected all tensors to be on the same device"
INDICES = "indices should be either on cpu or on the same device"


def ones(*shape, device=None):
    return torch.ones(shape, device=device)


def ids(device=None):
    return torch.tensor([0, 1], device=device)


def in_a_forked_worker(d):
    ones(1, device=d)
    return list(
        DataLoader(
            [0],
            num_workers=1,
            multiprocessing_context="fork",
            collate_fn=lambda _: ones(1).to(d).cpu(),
        )
    )


def changing_a_cells_state(d):
    hidden, cell = torch.nn.LSTMCell(2, 2, device=d)(ones(1, 2, device=d))
    cell.mul_(2)
    hidden.sum().backward()


REFUSED = {
    "cell state changed in place": (changing_a_cells_state, "modified by an inplace operation"),
    "elementwise": (lambda d: ones(2) * ones(2, device=d), MIXED),
    "device scalar with a host vector": (lambda d: ones(2) * ones(device=d), MIXED),
    "one-element host vector": (lambda d: ones(1) + ones(2, device=d), MIXED),
    "in place on a host scalar": (lambda d: ones().add_(ones(device=d)), MIXED),
    "where": (lambda d: torch.where(ones(2).bool(), ones(2, device=d), 0), MIXED),
    "cat": (lambda d: torch.cat([ones(2, device=d), ones(2)]), MIXED),
    "stack of scalars": (lambda d: torch.stack([ones(device=d), ones()]), MIXED),
    "mm": (lambda d: ones(2, 2, device=d) @ ones(2, 2), MIXED),
    "gather": (lambda d: ones(2, device=d).gather(0, ids()), MIXED),
    "gather by a scalar": (lambda d: ones(2, device=d).gather(0, ids()[0]), MIXED),
    "scatter": (lambda d: ones(2, device=d).scatter(0, ids(), 2.0), MIXED),
    "index_select": (lambda d: ones(2, device=d).index_select(0, ids()[0]), MIXED),
    "embedding": (lambda d: F.embedding(ids(), ones(2, 2, device=d)), MIXED),
    "loss weight": (lambda d: F.cross_entropy(ones(2, 2, device=d), ids(d), ones(2)), MIXED),
    "host mask": (
        lambda d: ones(2, device=d).masked_fill(ones(2).bool(), 0),
        "expected self and mask",
    ),
    "device index into the host": (lambda d: ones(2)[ids(d)], INDICES),
    "host value by index": (lambda d: assign(ones(2, device=d), ids(d), ones(2)), MIXED),
    "device lengths": (
        lambda d: pack_padded_sequence(ones(2, 1, device=d), ids(d)[1:]),
        "1D CPU int64",
    ),
    "host generator": (
        lambda d: torch.rand(2, device=d, generator=torch.Generator()),
        "Expected a 'cuda' device type",
    ),
    "numpy": (lambda d: ones(2, device=d).numpy(), "can't convert"),
    "pinning": (lambda d: ones(2, device=d).pin_memory(), "cannot pin"),
    "forked worker": (in_a_forked_worker, "Cannot re-initialize CUDA in forked subprocess"),
}
ALLOWED = {
    "host scalar": lambda d: ones() * ones(2, device=d),
    "host scalar in where": lambda d: torch.where(
        ones(2, device=d).bool(), ones(2, device=d), ones()
    ),
    "host fill value": lambda d: ones(2, device=d).masked_fill(ones(2, device=d).bool(), ones()),
    "host index": lambda d: ones(2, device=d)[ids()],
    "host mask as index": lambda d: ones(2, device=d)[ones(2).bool()],
    "device scalar as index": lambda d: ones(2, 2)[ids(d)[0]].to(d),
    "copy_": lambda d: torch.zeros(2, device=d).copy_(ones(2)),
    "slice assignment": lambda d: (x := torch.zeros(2, device=d), assign(x, slice(None), ones(2)))[
        0
    ],
    "scalar by index": lambda d: (x := torch.zeros(2, device=d), assign(x, ids(d), ones()))[0],
    "type_as": lambda d: ones(2).type_as(ones(1, device=d)),
    "view_as": lambda d: ones(1, 2, device=d).view_as(ones(2)),
    "tensor_split": lambda d: ones(3, device=d).tensor_split(ids()[1:])[1],
    "device generator": lambda d: torch.randint(1, 2, (2,), device=d, generator=torch.Generator(d)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name, device):
    operation, message = REFUSED[name]
    with pytest.raises((RuntimeError, TypeError), match=message):
        operation(device)


@pytest.mark.parametrize("name", ALLOWED)
def test_allowed(name, device):
    result = ALLOWED[name](device)
    assert (result.device, result.tolist()) == (device, [1, 1])


def test_two_devices_do_not_mix(device, second_device):
    with pytest.raises(RuntimeError, match=MIXED):
        ones(device=device) + ones(2, device=second_device)


@pytest.mark.parametrize("make", [lambda x: x * 2, lambda x: x.cpu().to(x.device), torch.ones_like])
def test_inference_mode_makes_tensors_that_cannot_be_trained_on(make, device):
    x = ones(2, device=device)
    with torch.inference_mode():
        made, view = make(x), x[:1]
    assert [t.is_inference() for t in (made, view, made.clone(), make(x))] == [1, 0, 0, 0]
    with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
        made * x.requires_grad_()
    with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
        made.add_(1)


@pytest.mark.parametrize(("dtype", "value"), [(torch.float16, -1e9), (torch.bfloat16, -3.4e38)])
def test_a_number_that_overflows_is_refused_but_in_an_older_torchs_assignment(dtype, value, device):
    x = ones(2, device=device).to(dtype)
    refusal = functools.partial(pytest.raises, RuntimeError, match="without overflow")
    for call in (torch.where, lambda mask, *sides: torch.where(mask, *sides[::-1])):
        with refusal():
            call(x > 0, x, value)
    with refusal():
        x.new_full((1,), value)
    for index in (0, x > 0):
        with refusal() if torch.__version__ >= "2.15" else contextlib.nullcontext():
            x[index] = value
    assert x.tolist() == [1 if torch.__version__ >= "2.15" else -torch.inf] * 2
    assert torch.where(x > 1, x, -torch.inf).tolist() == [-torch.inf] * 2


def test_autocast_to_float32_widens(device):
    x = ones(2, 2, device=device)
    with torch.autocast(device.type, torch.float32):
        assert F.linear(x.half(), x).dtype == torch.float32


def test_autocast_policies(device):
    x = ones(2, 2, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        low = F.linear(x, x)
        dtypes = [
            t.dtype for t in (low, low + low, low.softmax(0), low.sum(), torch.addcmul(low, low, x))
        ]
        assert (ones(2, 2) @ ones(2, 2)).dtype == torch.float32
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(x, x)
    assert dtypes == [torch.bfloat16] * 2 + [torch.float32] * 3
