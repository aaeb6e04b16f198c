"""The private names that we lean on exist on this stack, and stand in one place."""

import ast
import importlib
import inspect
import re
from importlib.metadata import version
from operator import attrgetter

import pytest
import torch
from packaging.version import Version
from torch import nn

import kit
from trainer_plugins import Finding, Report
from trainer_plugins._core import torch_compat as compat
from trainer_plugins._core import upstream
from trainer_plugins._core.keywords import taking_the_keywords_of
from trainer_plugins._core.patching import Patches
from trainer_plugins._rehearsal.cut.trainers import Progress, ShortRun
from trainer_plugins.simulator._stand_ins import FOR_CHECK, UNDER_DISGUISE

# The names that only some stacks have: the first version with each, and the first without.
SPANS = {
    "_attn_implementation": ("4.36", "99"),
    "_check_and_adjust_attn_implementation": ("4.54", "99"),
    "_compatible_flash_implementations": ("5.27", "99"),
    "_prepare_backend": ("0.29", "99"),
    "_precompute_ref_logps": ("0.29", "99"),
    "_refresh_oauth_token_if_needed": ("2", "99"),
    "_send_to_device": ("0", "0.20"),
    "_validate_device": ("2.5", "99"),
}
STAND_INS = [*UNDER_DISGUISE, *FOR_CHECK, *ShortRun(1, kit.ROOT, None, Progress()).stand_ins()]


@pytest.mark.parametrize(
    "path", sorted({*upstream.PATHS, *(s.target for s in STAND_INS if not s.is_optional)})
)
def test_a_name_held_as_text_exists(path):
    module, _, attributes = path.partition(":")
    *parents, name = attributes.split(".")
    package = pytest.importorskip(module.partition(".")[0]).__name__
    first, end = map(Version, SPANS.get(name, ("0", "99")))
    if name in SPANS and not first <= Version(version(package)) < end:
        pytest.skip(f"this {package} has no {name}")
    owner = importlib.import_module(module)
    for parent in parents:
        owner = getattr(owner, parent)
    # A nested function and an instance's attribute show only in the source.
    assert hasattr(owner, name) or re.search(
        rf"def {name}\(|\.{name}(: [^=]+)? =", inspect.getsource(owner)
    )


@pytest.mark.parametrize("stand_in", STAND_INS, ids=lambda stand_in: stand_in.target)
@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_stand_in_takes_each_call_that_its_target_does(stand_in, by_keyword):
    module, _, path = stand_in.target.partition(":")
    try:
        target = attrgetter(path)(pytest.importorskip(module))
    except AttributeError:
        pytest.skip("this version has no such function")
    target = getattr(target, "fget", getattr(target, "__func__", target))
    parameters = list(inspect.signature(target).parameters.values())
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    count = sum(name in ("self", "cls") for name in names) if by_keyword else len(names)

    def around(*args, **kwargs):
        return inspect.signature(stand_in.around).bind(*args, **kwargs)

    around.__signature__ = inspect.signature(stand_in.around)
    adapted = taking_the_keywords_of(target, around)
    assert adapted(target, *names[:count], **{name: name for name in names[count:]})


def test_a_wrapper_on_one_object_takes_the_originals_keywords():
    class Library:
        def evaluate(self, dataloader, description="", *, prefix=""):
            return dataloader, description, prefix

    with Patches() as patches:
        library = Library()
        patches.wrap(library, "evaluate", lambda call, loader, **rest: call(loader * 2, **rest))
        assert library.evaluate(prefix="p", description="d", dataloader=3) == (6, "d", "p")


def test_torchs_private_names_exist():
    from torch.distributed.algorithms._checkpoint import checkpoint_wrapper
    from torch.distributed.fsdp import _common_utils, _dynamo_utils, _flat_param

    layer = nn.Linear(1, 1)
    samples = [
        layer,
        layer.weight,
        torch.ops.aten.add,
        torch.ops.aten.add.Tensor,
        (layer.weight * 2).grad_fn,
    ]
    for name, value in vars(compat).items():
        if isinstance(value, attrgetter) and value is not compat.communication_hooks_of:
            assert any(hasattr(s, value.__reduce__()[1][-1]) for s in samples), name
    for owner, name in (
        *(compat.RUN_BACKWARD, compat.REPLICATE, compat.CONVERT_TENSORS, compat.SWAP_TENSOR),
        *((layer, compat.CALL), (layer, compat.COMPILED_CALL)),
        (torch.compile(layer, backend="eager"), compat.COMPILED_CHILD),
        *((torch.optim.SGD(layer.parameters()), hooks) for hooks in compat.STEP_HOOKS),
        (torch.distributed.distributed_c10d, "_resolve_process_group"),
        (torch.distributed.distributed_c10d, "_get_default_store"),
    ):
        assert hasattr(owner, name), name
    sources = "".join(
        map(inspect.getsource, (checkpoint_wrapper, _common_utils, _flat_param, _dynamo_utils))
    )
    assert all(name in sources for name in (*compat.FSDP_MARKS, *compat.WRAPPED_CHILDREN[1:]))
    assert "self._comm_hooks" in inspect.getsource(nn.parallel.DistributedDataParallel)
    assert compat.is_coalescing() is False
    assert compat.traced_stack() == []


def test_private_names_are_used_nowhere_else():
    package = kit.ROOT / "trainer_plugins"
    trees = {path: ast.parse(path.read_text()) for path in package.rglob("*.py")}
    # A private attribute is ours only if its own file defines it, or if a public class has it.
    shared = {name for cls in (Finding, Report) for name in vars(cls)}
    pythons = {
        "_getframe",
        "_current_frames",
        "_replace",
        "_asdict",
        "_fields",
        "_make",
        "_actions",
        "_exit",
        "_value_",
    }
    strays = [
        f"{path.relative_to(package)}:{node.lineno} {node.attr}"
        for path, tree in trees.items()
        if path.name not in ("torch_compat.py", "_private.py")
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr)
        if ast.unparse(node.value) not in ("self", "cls", "aten")
        if node.attr not in defined_in(tree) | shared | pythons
    ]
    assert strays == []


def defined_in(tree):
    nodes = list(ast.walk(tree))
    names = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    names |= {ast.unparse(node.target) for node in nodes if isinstance(node, ast.AnnAssign)}
    stored = (n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    return names | {node.attr for node in stored if ast.unparse(node.value) == "self"}
