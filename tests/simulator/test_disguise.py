"""Code that was written for a GPU runs as it is."""

import io
import re
import subprocess
import types
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import kit
from kit import in_a_thread
from trainer_plugins.simulator import SimulatorError, simulate
from trainer_plugins.simulator._backend.autocast import register_torchvisions
from trainer_plugins.simulator._stand_ins.gaps import is_a_gap
from trainer_plugins.simulator._stand_ins.unsupported import as_simulator_error


@pytest.fixture(autouse=True)
def cuda(no_leaked_state):
    with simulate(as_cuda=True):
        yield


def reloaded(tensor, **options):
    buffer = io.BytesIO()
    torch.save(tensor, buffer)
    assert b"sim" not in buffer.getvalue()
    return torch.load(io.BytesIO(buffer.getvalue()), **options)


def with_second_current():
    with torch.cuda.device(1):
        return torch.ones(1).cuda()


def under_a_default_device():
    with torch.device("cuda:1"):
        assert torch.get_default_device() == torch.device("cuda:1")
        return torch.ones(1) + nn.Linear(1, 1).weight


def beside(x):
    return torch.ones(1, device=x.device) + torch.ones(1).cuda(1)


def in_a_custom_operator():
    @torch.library.custom_op("tests::beside", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        return beside(x)

    return operator(torch.ones(1).cuda(1))


def in_a_subclass():
    class Tagged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            return beside(result) if func is torch.sin else result

    return torch.sin(torch.ones(1).cuda(1).as_subclass(Tagged))


def in_a_wrapper_subclass():
    class Wrapper(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return beside(args[0])

    return torch.Tensor._make_wrapper_subclass(Wrapper, (1,), device="cuda:1").sin()


def under_a_default_tensor_type():
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    try:
        return torch.ones(1) + torch.Tensor([1])
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
        assert torch.Tensor([1]).is_cpu


@pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")
@pytest.mark.parametrize(
    ("make", "index"),
    [
        (lambda: torch.ones(1).cuda(), 0),
        (lambda: torch.ones(1).cuda(1), 1),
        (lambda: torch.ones(1).to("cuda", torch.half), 0),
        (lambda: torch.ones(1).to(device=torch.device("cuda", 1)), 1),
        (lambda: torch.ones(1).to(1), 1),
        (lambda: torch.tensor([1], device="cuda:1"), 1),
        (lambda: torch.as_tensor([1], device=0), 0),
        (lambda: torch.zeros_like(torch.ones(1), device="cuda"), 0),
        (lambda: torch.ones(1).type("torch.cuda.HalfTensor"), 0),
        (lambda: torch.ones(1).type(torch.cuda.FloatTensor), 0),
        (lambda: torch.cuda.FloatTensor([1]), 0),
        (lambda: torch.cuda.ShortTensor([1]), 0),
        (lambda: torch.cuda.FloatTensor(torch.ones(1).cuda(1)), 1),
        (lambda: torch.rand(1, device="cuda", generator=torch.Generator(device="cuda")), 0),
        (lambda: nn.Linear(1, 1).cuda().weight, 0),
        (lambda: nn.Linear(1, 1).to("cuda:1").weight, 1),
        (lambda: nn.Linear(1, 1, device="cuda").weight, 0),
        (lambda: nn.DataParallel(nn.Linear(1, 1)).cuda()(torch.ones(2, 1)), 0),
        (lambda: nn.DataParallel(nn.Linear(1, 1), device_ids=[0, 1]).cuda()(torch.ones(2, 1)), 0),
        (lambda: reloaded(torch.ones(1, device="cuda:1")), 1),
        (lambda: reloaded(torch.ones(1), map_location="cuda"), 0),
        (lambda: in_a_thread(torch.ones(1).cuda), 0),
        (lambda: torch.compile(lambda: torch.ones(1, device="cuda"), fullgraph=True)(), 0),
        (lambda: torch.cuda.comm.broadcast(torch.ones(1).cuda(), [0, 1])[1], 1),
        (lambda: torch.rand(1, device="cuda:1", generator=torch.cuda.default_generators[1]), 1),
        (with_second_current, 1),
        (under_a_default_device, 1),
        (in_a_custom_operator, 1),
        (in_a_subclass, 1),
        (in_a_wrapper_subclass, 1),
        (under_a_default_tensor_type, 0),
    ],
)
def test_ways_to_name_a_gpu(make, index):
    tensor = make()
    assert tensor.is_cuda
    assert tensor.device == torch.device("cuda", index) == torch.device(index)


def test_the_usual_questions():
    assert (torch.cuda.is_available(), torch.cuda.device_count(), torch.cuda.current_device()) == (
        True,
        2,
        0,
    )
    assert torch.cuda.get_device_properties(0).total_memory > torch.cuda.max_memory_allocated()
    assert torch.cuda.is_bf16_supported()
    assert torch.Generator("cuda:1").device == torch.device("cuda:1")
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        end.record()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch._C._cuda_clearCublasWorkspaces()
    if hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache()
    assert start.elapsed_time(end) >= 0


def test_a_job_finds_a_cuda_build_and_torch_does_not():
    assert float(torch.version.cuda) >= 11
    assert torch.cuda.nccl.version() >= (2, 10)
    assert torch.backends.cudnn.is_available()
    assert torch.backends.cudnn.version() >= 8000
    assert torch.backends.cuda.is_built()
    assert "sm_80" in torch.cuda.get_arch_list()
    as_torch = {"__name__": "torch.utils", "torch": torch}
    assert eval("torch.version.cuda", as_torch) == vars(torch.version)["cuda"]


@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_a_choice_of_cudas_attention_kernels(kernel):
    def attend(x):
        torch.manual_seed(0)
        return nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    x = torch.randn(1, 2, 4, 8).bfloat16()
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        actual = attend(x.cuda())
    torch.testing.assert_close(actual.cpu(), attend(x))


def test_flex_attention_and_an_offloaded_cache(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        kit.save_checkpoint(tmp_path), device_map="cuda", attn_implementation="flex_attention"
    )
    ids = torch.tensor([[3, 4]])
    tokens = model.generate(ids.cuda(), max_new_tokens=3, cache_implementation="offloaded")
    assert tokens.tolist() == kit.llama().generate(ids, max_new_tokens=3).tolist()


@pytest.mark.parametrize(
    ("use", "words"),
    [
        pytest.param(
            lambda: torch.cuda.CUDAGraph(),
            "part of torch.cuda .*CUDAGraph",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU would make one"),
        ),
        (lambda: torch.cuda.can_device_access_peer(0, 1), "part of torch.cuda .*access_peer"),
        (lambda: ForkingPickler.dumps(torch.ones(1).cuda()), "sent to another process"),
        (lambda: torch.eye(2).cuda().to_sparse_csr(), "sparse_csr tensors cannot"),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_the_end_of_the_disguise_is_not_blamed_on_the_script(use, words):
    with pytest.raises((RuntimeError, AssertionError)) as caught:
        use()
    assert re.search(words, str(as_simulator_error(caught.value)))


def test_cuda_in_recomputation():
    x = torch.ones(1, device="cuda", requires_grad=True)
    checkpoint(lambda x: (x * torch.ones(1).cuda()).square(), x, use_reentrant=False).backward()
    assert x.grad.item() == 2


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("legacy", [False, True])
def test_a_mixed_precision_loop(legacy):
    layer = nn.Linear(2, 2).cuda()
    optimizer, before = torch.optim.AdamW(layer.parameters(), fused=True), layer.weight.clone()
    scaler = torch.cuda.amp.GradScaler(8.0) if legacy else torch.amp.GradScaler(init_scale=8.0)
    with torch.cuda.amp.autocast() if legacy else torch.autocast("cuda"):
        assert torch.is_autocast_enabled()
        assert torch.get_autocast_gpu_dtype() == torch.float16
        output = layer(torch.ones(2).cuda())
    scaler.scale(output.float().sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (output.dtype, scaler.get_scale()) == (torch.float16, 8)
    assert not torch.equal(layer.weight, before)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_trainer_in_mixed_precision(precision):
    trainer = kit.trainer(None, optim="adamw_torch_fused", tf32=True, **{precision: True})
    seen = []
    trainer.model.lm_head.register_forward_hook(
        lambda module, args, output: seen.append(output.dtype)
    )
    trainer.train()
    assert set(seen) == {torch.bfloat16 if precision == "bf16" else torch.float16}
    assert transformers.TrainingArguments(trainer.args.output_dir).n_gpu == 1


@pytest.mark.parametrize(
    ("device_map", "indices"),
    [
        ("auto", {0}),
        ("cuda", {0}),
        ({"": "cuda:1"}, {1}),
        ({"": torch.device("cuda", 0)}, {0}),
        ({"model": 0, "lm_head": "cuda:1"}, {0, 1}),
    ],
)
def test_device_maps_and_flash_attention(device_map, indices, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        kit.save_checkpoint(tmp_path),
        device_map=device_map,
        attn_implementation="flash_attention_2",
    )
    ids = torch.tensor([[3, 4]])
    assert {p.device.index for p in model.parameters()} >= indices
    assert model.config._attn_implementation == "sdpa"
    torch.testing.assert_close(model(ids.to(model.device)).logits.cpu(), kit.llama()(ids).logits)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"deepspeed": {"zero_optimization": {}}}, "DeepSpeed"),
        ({"optim": "paged_adamw_8bit"}, "bitsandbytes"),
    ],
)
def test_what_needs_a_real_gpu_is_named(settings, name):
    with pytest.raises(SimulatorError, match=f"{name} cannot be simulated"):
        kit.arguments(None, **settings)


def test_a_printed_tensor_names_cuda():
    weight = nn.Parameter(torch.ones(1, device="cuda:1"))
    assert f"{weight.detach()}" == "tensor([1.], device='cuda:1')"
    assert repr(weight).endswith("tensor([1.], device='cuda:1', requires_grad=True)")


def test_a_tensors_type_is_cudas():
    half = torch.ones(1).cuda().half()
    assert (half.type(), torch.ones(1).type(half.type()).device.type) == (
        "torch.cuda.HalfTensor",
        "cuda",
    )


on_a_cpu_build = pytest.mark.skipif(torch.backends.cuda.is_built(), reason="a CUDA build has it")


@pytest.mark.parametrize(
    ("ask", "is_ours"),
    [
        (lambda: torch.cuda.get_device_properties(0).uuid, True),
        pytest.param(lambda: torch._C._cuda_getDevice(), True, marks=on_a_cpu_build),
        pytest.param(lambda: torch.distributed.ProcessGroupNCCL, True, marks=on_a_cpu_build),
        (lambda: torch.nn.Module()._cuda_graph, False),
        (lambda: object()._cuda_graph, False),
    ],
)
def test_only_what_a_real_card_or_build_has_is_our_gap(ask, is_ours):
    with pytest.raises(AttributeError) as raised:
        ask()
    assert is_a_gap(raised.value) == is_ours


def test_a_demand_for_real_cuda_is_our_limit_unless_the_job_makes_it():
    with pytest.raises(RuntimeError, match="Only CUDA tensors") as raised:
        torch.sparse.to_sparse_semi_structured(torch.ones(128, 128).half().cuda())
    assert re.search(
        "tests for CUDA.*Only CUDA.* at .*test_", str(as_simulator_error(raised.value))
    )
    with pytest.raises(AssertionError) as own:
        assert torch.ones(1).is_cuda, "only CUDA tensors"
    assert as_simulator_error(own.value) is None


def test_torchvisions_operators_run_in_float32_under_autocast():
    library = torch.library.Library("torchvision", "FRAGMENT")
    library.define("blend(Tensor a, Tensor b) -> Tensor")
    library.impl("blend", torch.dot, "CPU")
    library.impl("blend", torch.library.fallthrough_kernel, "AutocastCUDA")
    register_torchvisions(library)
    x = torch.ones(2).cuda()
    with pytest.raises(RuntimeError, match="same dtype"):
        torch.ops.torchvision.blend(x.half(), x)
    with torch.autocast("cuda"):
        result = torch.ops.torchvision.blend(x.half(), x)
    assert (result.dtype, result.item()) == (torch.float16, 2)


def test_what_dynamo_cannot_trace_is_our_gap():
    with pytest.raises(torch._dynamo.exc.TorchDynamoException) as raised:
        torch._dynamo.export(lambda x: x.sin() if x.sum() else x)(torch.ones(1).cuda())
    assert is_a_gap(raised.value)


def test_an_error_after_nvidia_smi_is_our_limit_until_the_next_kernel():
    x = torch.ones(1).cuda().sin()
    answer = subprocess.run("nvidia-smi -L >/dev/null 2>&1", shell=True, capture_output=True).stdout
    with pytest.raises(IndexError) as raised:
        answer.split()[0]
    assert "had used nvidia-smi" in str(as_simulator_error(raised.value))
    assert in_a_thread(lambda: as_simulator_error(raised.value)) is None
    with pytest.raises(ValueError, match="batch_size") as of_a_library:
        torch.utils.data.DataLoader([], batch_size=0)
    assert as_simulator_error(of_a_library.value) is None
    x.sin()
    assert as_simulator_error(raised.value) is None


def share_of_the_first_operator():
    with torch.profiler.profile() as profile:
        torch.ones(1).cuda().sin()
    times = [event.self_device_time_total for event in profile.key_averages()]
    return times[0] / sum(times)


def require_four_gpus():
    assert torch.cuda.device_count() >= 4


@pytest.mark.parametrize(
    ("use", "advice"),
    [
        (lambda: {"H100": 989}[torch.cuda.get_device_name()], "Name the real one"),
        (lambda: {9: 989}[torch.cuda.get_device_properties(0).major], "Name the real one"),
        (lambda: 1 / (torch.cuda.memory_allocated() - torch.cuda.memory_allocated()), "--gpu"),
        (require_four_gpus, "--devices N"),
        (share_of_the_first_operator, "without profiling"),
        (lambda: (torch.cuda.memory_allocated(), {}["loss"]), None),
        (lambda: (torch.cuda.device_count(), 1 / 0), None),
        (lambda: (torch.cuda.get_device_name(), torch.ones(1).cuda().sin(), {}["loss"]), None),
    ],
)
def test_an_error_that_a_made_up_answer_can_have_caused_is_our_limit(use, advice):
    torch.ones(1).cuda().sin()
    with pytest.raises((LookupError, ArithmeticError, AssertionError)) as raised:
        use()
    limit = as_simulator_error(raised.value)
    assert advice in str(limit) if advice else limit is None


def in_a_library(name, source):
    names = {}
    exec(compile(source, f"/lib/site-packages/{name}/__init__.py", "exec"), names)
    return names["call"]


def test_an_error_in_a_librarys_own_gpu_code_is_our_limit_and_no_other_of_its_errors():
    call = in_a_library("faiss", "def call(place): raise ValueError('no such thing')")
    errors = []
    for use in (
        lambda: call("cuda"),
        lambda: types.ModuleType("faiss").StandardGpuResources,
        lambda: call("host"),
    ):
        with pytest.raises((ValueError, AttributeError)) as raised:
            use()
        errors.append("faiss's own GPU code" in str(as_simulator_error(raised.value)))
    assert errors == [True, True, False]


def test_a_library_that_would_read_the_gpus_memory_is_our_limit():
    call = in_a_library("xgboost", "def call(x): return hasattr(x, '__cuda_array_interface__')")
    assert not call(torch.ones(1))
    with pytest.raises(SimulatorError, match="xgboost on a CUDA tensor"):
        call(torch.ones(1).cuda())


def test_a_storage_says_cuda():
    storage = (x := torch.ones(1).cuda(1)).untyped_storage()
    assert (storage.device, storage.is_cuda) == (x.device, True)
    assert not torch.ones(1).untyped_storage().is_cuda


def test_a_stream_makes_itself_and_its_device_current():
    stream = torch.cuda.Stream(1)
    with torch.cuda.stream(stream), torch.cuda.stream(None):
        assert torch.ones(1).cuda().device == stream.device == torch.device("cuda:1")
        assert torch.cuda.current_stream() == stream != torch.cuda.current_stream(0)
    assert torch.cuda.current_device() == 0
    assert torch.cuda.current_stream(1) == torch.cuda.default_stream(1) != stream


def test_an_error_in_a_client_of_the_driver_is_our_limit():
    with pytest.raises(OSError, match="No such") as raised:
        exec(compile("open('/libnvidia-ml.so')", "/lib/site-packages/pynvml.py", "exec"))
    assert "had used NVML" in str(as_simulator_error(raised.value))


@pytest.mark.parametrize("module", [torch.cuda, torch.accelerator])
def test_a_job_may_divide_by_its_memory(module):
    torch.ones(1).cuda()
    assert 0 < module.max_memory_allocated() / module.memory_reserved() <= 1


def penalise_the_gradient(layer):
    x = torch.ones(2, 1, 4, device="cuda", requires_grad=True)
    (gradient,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    gradient.norm().backward()


def recur(state, layer=nn.GRU):
    return layer(4, 4, 2).cuda()(torch.ones(1, 3, 4).cuda(), state)[0]


def strided():
    return torch.ones(3, 2, 4).cuda().transpose(0, 1)


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda: torch.cuda.set_device(torch.device("cuda")), "specified index"),
        (lambda: torch.cuda.set_rng_state(torch.cuda.get_rng_state().cuda()), "ByteTensor"),
        (lambda: torch.cuda.set_rng_state(torch.cuda.get_rng_state_all()), "ByteTensor"),
        (lambda: torch.cuda.set_rng_state_all([torch.get_rng_state()]), "wrong size"),
        (lambda: torch.ones(2).cuda().histogram(2), "Could not run 'aten::histogram"),
        (lambda: torch.cuda.FloatTensor(torch.ones(1)), "but got torch.FloatTensor"),
        (lambda: recur(None).relu_().sum().backward(), "modified by an inplace"),
        (lambda: recur(strided()), "hx is not contiguous"),
        (lambda: recur((strided().contiguous(), strided()), nn.LSTM), "not contiguous"),
        (lambda: penalise_the_gradient(lambda x: nn.GRU(4, 4).cuda()(x)[0]), "Double backwards"),
    ],
)
def test_what_only_cuda_and_cudnn_refuse(use, words):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=words):
        use()


def test_the_usual_mends_of_those_refusals_pass():
    torch.cuda.set_rng_state_all(torch.cuda.get_rng_state_all())
    assert recur(strided().contiguous()).is_cuda
    recur(None).clone().relu_().sum().backward()
    cell = nn.LSTMCell(4, 4).cuda()
    assert torch.func.grad(lambda x: cell(x)[0].sum())(torch.ones(1, 4).cuda()).any()
    layer = nn.GRU(4, 4).cuda()
    with torch.backends.cudnn.flags(enabled=False):
        penalise_the_gradient(lambda x: layer(x)[0])
    assert layer.weight_ih_l0.grad.any()


@pytest.mark.parametrize("is_training", [True, False])
def test_a_batch_norm_with_half_weights_keeps_float_statistics(is_training):
    layer, x = nn.BatchNorm1d(2).cuda().train(is_training), torch.eye(2).cuda().half()
    for parameter in layer.parameters():
        parameter.data = parameter.data.half()
    (output := layer(x)).sum().backward()
    expected = nn.BatchNorm1d(2).train(is_training)(torch.eye(2)).half()
    torch.testing.assert_close(output.cpu(), expected)
    assert (layer.running_mean.dtype, layer.weight.grad.dtype) == (torch.float32, torch.float16)


DRAWS = [
    lambda: torch.randn(9, device="cuda"),
    lambda: torch.randperm(99, device="cuda"),
    lambda: nn.functional.dropout(torch.ones(99).cuda()),
    lambda: torch.ones(99).cuda().multinomial(9),
    lambda: nn.functional.scaled_dot_product_attention(
        *[torch.eye(8).cuda()[None, None]] * 3, dropout_p=0.5
    ),
]


@pytest.mark.parametrize("draw", DRAWS)
def test_cudas_seed_alone_repeats_a_draw_and_leaves_the_cpus_stream(draw):
    torch.manual_seed(7)
    first, on_the_host = draw(), torch.get_rng_state()
    torch.cuda.manual_seed(7)
    assert draw().equal(first)
    assert not draw().equal(first)
    assert torch.get_rng_state().equal(on_the_host)
    torch.cuda.manual_seed_all(8)
    assert (torch.cuda.initial_seed(), torch.initial_seed()) == (8, 7)


@pytest.mark.parametrize("draw", DRAWS)
def test_cudas_state_alone_repeats_a_draw(draw):
    for _ in range(2):  # The second state is one of the device's own stream.
        state, first = torch.cuda.get_rng_state(), draw()
        torch.rand(3)
        torch.cuda.set_rng_state(state)
        assert draw().equal(first)


def test_a_default_generator_is_the_devices_stream():
    generator = torch.cuda.default_generators[0]
    generator.manual_seed(5)
    state, first = generator.get_state(), DRAWS[0]()
    generator.set_state(state)
    assert (DRAWS[0]().equal(first), torch.cuda.initial_seed()) == (True, 5)


def test_a_job_that_seeds_and_restores_both_streams_draws_the_cpus_numbers():
    def draws(device):
        torch.cuda.manual_seed(1)
        torch.manual_seed(2)
        torch.cuda.manual_seed_all(2)
        with torch.random.fork_rng([0]):
            torch.rand(3, device=device)
        return [torch.rand(1, device=place).item() for place in ("cpu", device, "cpu", device)]

    assert draws("cuda") == draws("cpu")


def test_a_generator_takes_a_state_that_cuda_has_saved():
    generator = torch.Generator("cuda").set_state(torch.cuda.get_rng_state())
    assert generator.initial_seed() == torch.initial_seed()


def test_autocast_takes_a_devices_whole_name_and_can_be_set_by_hand():
    x = torch.ones(1, 1).cuda()
    with torch.autocast(str(x.device)):
        assert (x @ x).dtype == torch.float16
        torch.set_autocast_dtype("cuda", torch.bfloat16)
        assert (x @ x).dtype == torch.bfloat16
        torch.set_autocast_enabled(False)
        assert (x @ x).dtype == torch.float32


def test_custom_fwd_casts_its_inputs():
    class Double(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x * 2

    with torch.autocast("cuda"):
        assert Double.apply(torch.ones(1).cuda().half()).dtype == torch.float32


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@kit.needs_torchscript
@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("is_traced", [True, False])
def test_a_model_on_the_gpu_becomes_torchscript(is_traced):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolve, self.recur = nn.Conv1d(2, 3, 1), nn.LSTM(4, 4)

        def forward(self, x):
            assert not torch.is_autocast_enabled()
            return self.recur(self.convolve(x))[0] + torch.ones(1, device=x.device)

    model, (example, x) = Net().cuda(), torch.randn(2, 1, 2, 4).cuda()
    script = torch.jit.trace(model, example) if is_traced else torch.jit.script(model)
    loaded = torch.jit.load(io.BytesIO(script.save_to_buffer()))
    torch.testing.assert_close(loaded(x).cpu(), model(x).cpu())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@kit.needs_torchscript
def test_torchscript_that_names_cuda_is_our_limit():
    with pytest.raises(RuntimeError) as caught:
        torch.jit.CompilationUnit("def f():\n    return torch.ones(1, device='cuda')\n").f()
    assert "TorchScript code that names CUDA" in str(as_simulator_error(caught.value))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@kit.needs_torchscript
def test_torchscript_loads_onto_a_gpu():
    file = io.BytesIO(torch.jit.script(nn.Linear(1, 1)).save_to_buffer())
    assert torch.jit.load(file, map_location="cuda:1").weight.device == torch.device("cuda:1")
