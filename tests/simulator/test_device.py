"""The corners of torch that a device written in Python has to work for."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import kit
from kit import in_a_thread
from trainer_plugins.simulator import SimulatorError, counts, simulate
from trainer_plugins.simulator import _private as private


@pytest.fixture
def sim(simulated_device):
    return simulated_device


def fail(*args):
    raise KeyError("from backward")


@pytest.mark.parametrize(
    "function", [torch.cov, torch.corrcoef, lambda x: torch.combinations(x[0])]
)
def test_tensors_that_torch_makes_in_cpp_are_versioned_apart(function, sim):
    def gradient(device):
        x = torch.tensor([[1.0, 2, 4], [3, 1, 0]], device=device, requires_grad=True)
        return torch.autograd.grad((function(x) * function(x)).sum(), x)[0].cpu()

    torch.testing.assert_close(gradient(sim), gradient("cpu"))


def test_an_error_in_a_backward_hook_is_raised(sim):
    x = torch.ones(2, device=sim, requires_grad=True)
    (y := x * 2).register_hook(fail)
    with pytest.raises(KeyError, match="from backward"):
        y.sum().backward()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_an_error_in_recomputation_is_raised(use_reentrant, sim):
    steps = iter([torch.sin, fail])
    x = torch.ones(2, device=sim, requires_grad=True)
    with pytest.raises(KeyError, match="from backward"):
        checkpoint(lambda x: next(steps)(x), x, use_reentrant=use_reentrant).sum().backward()


def test_backward_from_another_thread_across_devices(sim):
    x = torch.ones(2, device=sim, requires_grad=True)
    in_a_thread((x.to("sim:1") * 3).sum().backward)
    assert (x.grad.device, x.grad.tolist()) == (sim, [3, 3])


def test_integer_histc(sim):
    result = torch.tensor([0, 1, 1], device=sim).histc(2, 0, 1)
    assert (result.dtype, result.tolist()) == (torch.int64, [1, 2])


def test_numbers_that_cpp_wraps_as_tensors(sim):
    x = torch.tensor([5, 7])
    for operation in (lambda t: t % 3, lambda t: t & 3, lambda t: t.fmod(2.5), lambda t: t << 1):
        torch.testing.assert_close(operation(x.to(sim)).cpu(), operation(x))


def test_a_non_blocking_copy_to_the_host(sim):
    assert torch.ones(2, device=sim).to("cpu", non_blocking=True).tolist() == [1, 1]


def test_a_generator_is_seeded_and_apart(sim):
    generator = torch.Generator(sim).manual_seed(1)
    expected = torch.rand(2, generator=torch.Generator().manual_seed(1))
    assert isinstance(generator, torch.Generator)
    assert generator.device == sim
    assert torch.equal(torch.rand(2, device=sim, generator=generator).cpu(), expected)


def test_lazy_conjugation_and_negation(sim):
    x = torch.tensor([[1 + 2j]], device=sim)
    assert x.conj().cpu().item() == 1 - 2j
    assert x.conj().imag.cpu().item() == -2
    assert (x.conj() @ x).item() == 5


def test_a_lazy_module_moves_and_changes_its_dtype_before_it_has_weights(device):
    model = torch.nn.LazyLinear(2).to(device).double().cpu().to(device)
    assert model(torch.ones(3, dtype=torch.float64, device=device)).shape == (2,)


def test_safetensors_load_onto_the_device(sim, tmp_path):
    safetensors.torch.save_file({"x": torch.ones(2, device=sim)}, tmp_path / "x")
    loaded = safetensors.torch.load_file(tmp_path / "x", device=str(sim))["x"]
    assert (loaded.device, loaded.tolist()) == (sim, [1, 1])


def saved_and_loaded(tensor):
    buffer = io.BytesIO()
    torch.save(tensor, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()))


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda t: pickle.loads(pickle.dumps(t))]
)
def test_copies_stay_on_the_device_and_are_apart(duplicate, sim):
    x = torch.arange(4, device="sim:1")[1:]
    twin = duplicate(x)
    x.zero_()
    assert (twin.device, twin.tolist()) == (x.device, [1, 2, 3])


def test_storage_can_be_allocated(sim):
    storage = torch.UntypedStorage(8, device=sim)
    x = torch.empty(0, device=sim).set_(storage).fill_(2)
    assert (storage.device, storage.new().device, x.tolist()) == (sim, sim, [2, 2])
    assert torch.empty(0, device=sim).set_(storage.cpu().to(device=sim)).tolist() == [2, 2]


def test_storage_can_be_freed_and_grown(sim):
    x = torch.ones(2, device=sim)
    storage = x.untyped_storage()
    if not hasattr(storage, "_swap_data_ptr_"):
        with pytest.raises(SimulatorError, match="torch 2.13"):
            storage.resize_(0)
        return
    assert (storage.resize_(16).nbytes(), x.tolist()) == (16, [1, 1])
    assert storage.resize_(0).nbytes() == 0
    storage.resize_(8)
    assert x.fill_(3).tolist() == [3, 3]


def test_tensors_can_be_resized(sim):
    x = torch.ones(1, device=sim)
    assert x.resize_(3)[0] == 1
    assert torch.arange(5, out=x).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("device", ["sim:0", "sim:1"])
def test_legacy_constructors(device, sim):
    x = torch.ones(1, device=device)
    made = x.new(), x.new(2), x.new([1]), x.new(x), x.new_tensor([1]), x.new_tensor(data=[1])
    assert {tensor.device for tensor in made} == {x.device}
    assert x.new_tensor([1], device="cpu").is_cpu


def test_sparse_gradients(sim):
    def trained(device):
        torch.manual_seed(0)
        table = nn.Embedding(4, 2, sparse=True).to(device)
        optimizer = torch.optim.SparseAdam(table.parameters(), lr=0.1)
        for rows in ([0, 2, 2], [1]):
            table(torch.tensor(rows, device=device)).square().sum().backward()
        assert table.weight.grad.is_sparse
        optimizer.step()
        return table.weight.cpu(), table.weight.grad.cpu().to_dense()

    torch.testing.assert_close(trained(sim), trained("cpu"))


def test_events_and_pinned_memory(sim):
    event = torch.Event(sim)
    event.record()
    event.synchronize()
    assert event.query()
    assert torch.ones(1).pin_memory().is_pinned()
    assert torch.empty(1, pin_memory=True).is_pinned()
    assert not torch.ones(1).is_pinned()


def test_compile_runs_without_inductor(sim):
    x = torch.ones(2, device=sim, requires_grad=True)
    torch.compile(lambda x: (x * x).sum(), mode="max-autotune")(x).backward()
    assert x.grad.tolist() == [2, 2]


def test_a_module_keeps_its_parameters_when_it_moves(sim):
    weight = (layer := nn.Linear(1, 1)).weight
    assert layer.to(sim).weight is weight


def test_copies_are_counted(sim):
    torch.ones(1).to(sim).to("sim:1").cpu()
    assert (
        counts.host_to_device,
        counts.device_to_device,
        counts.device_to_host,
        counts.copies,
    ) == (1, 1, 1, 3)


@pytest.mark.parametrize(
    ("operation", "syncs"),
    [
        (lambda x: x[0].item(), 1),
        (lambda x: bool(x[0]), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: x.unique(), 1),
        (lambda x: x.repeat_interleave(x), 1),
        (lambda x: x.repeat_interleave(x, output_size=3), 0),
        (lambda x: x[x].masked_fill(x > 0, 0).sum(), 0),
        (lambda x: x.to("cpu", non_blocking=True), 0),
    ],
)
def test_syncs_are_counted(operation, syncs, sim):
    operation(torch.arange(3, device=sim))
    assert counts.syncs == syncs


def test_a_device_that_is_not_there(sim):
    with pytest.raises(SimulatorError, match="2 are simulated"):
        torch.ones(1, device="sim:2")


def test_it_does_not_nest_and_leaves_no_accelerator_behind():
    with simulate(), pytest.raises(SimulatorError, match="already active"), simulate():
        pass
    assert not torch.accelerator.is_available()
    assert kit.trainer(None).args.device.type != "sim"


def test_a_torch_without_the_private_apis_is_named(monkeypatch):
    monkeypatch.delattr(torch._C, "_acc")
    with pytest.raises(SimulatorError, match="torch 2.11 or later"):
        private.require_support()


def test_another_backend_in_the_slot_is_named(monkeypatch):
    monkeypatch.setattr(torch._C, "_get_privateuse1_backend_name", lambda: "npu")
    with pytest.raises(SimulatorError, match="'npu' backend holds"):
        private.require_support()


def test_an_operator_with_no_cpu_kernel_is_named(sim):
    x = torch.ones(1, 1, 1, 1, device=sim)
    with pytest.raises(SimulatorError, match="cannot be simulated"):
        torch.cudnn_grid_sampler(x, F.pad(x, (0, 1)))


def test_a_product_of_halves_can_give_float32(simulated_device):
    x = torch.full((2, 2), 300.0, dtype=torch.float16, device=simulated_device)
    total = torch.ones(2, 2, device=simulated_device)
    torch.addmm(total, x, x, out_dtype=torch.float32, out=total)
    assert (
        total.tolist()
        == (torch.mm(x, x, out_dtype=torch.float32) + 1).tolist()
        == [[180001] * 2] * 2
    )


@pytest.mark.parametrize("transform", [torch.func.jacfwd, torch.func.jacrev, torch.func.hessian])
def test_a_function_transform_gives_the_cpus_numbers(transform, sim):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(3)
    expected = transform(model)(x)
    torch.testing.assert_close(transform(model.to(sim))(x.to(sim)).cpu(), expected)


def test_torchscript_keeps_no_trace_of_a_simulation_that_has_ended():
    before = dict(torch.jit._builtins._get_builtin_table())
    with simulate():
        assert torch.jit._builtins._find_builtin(torch.zeros) == "aten::zeros"
    assert torch.jit._builtins._get_builtin_table() == before
