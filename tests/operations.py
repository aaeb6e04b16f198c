"""A wide table of operations, each a function of the tensors that follow it."""

import torch
import torch.nn.functional as F

KINDS = {
    "m": lambda: torch.randn(4, 4),  # matrix
    "v": lambda: torch.randn(4),  # vector
    "p": lambda: torch.rand(4) + 0.5,  # positive
    "u": lambda: torch.rand(4, 4),  # in [0, 1)
    "s": lambda: torch.randn(()),  # 0-dim
    "c": lambda: torch.randn(2, 4, 4),  # cube
    "k": lambda: torch.randn(4, 4, 2),  # kernel
    "i": lambda: torch.randperm(4),  # indices
    "j": lambda: torch.rand(4, 4).argsort(1),  # an index for each element
    "n": lambda: torch.tensor(2),  # 0-dim integer
    "b": lambda: torch.rand(4, 4) > 0.5,  # mask
}


def assign(target, index, value):
    target[index] = value


def iadd(target, value):
    target += value


def ior(target, value):
    target |= value


# name: (operation, kinds of its operands, positions that it writes to)
TABLE = {
    "add": (lambda a, b: a + b, "mv", ()),
    "rsub": (lambda a, b: 1 - a - b, "vm", ()),
    "mul_scalar": (lambda a, b: a * b, "ms", ()),
    "scalars": (lambda a, b: a / b, "ss", ()),
    "pow": (lambda a, b: a**b, "pv", ()),
    "floordiv": (lambda a, b: a.detach() // b.detach(), "vp", ()),
    "compare": (lambda a, b: a >= b, "mv", ()),
    "and": (lambda a, b: a & b, "bb", ()),
    "maximum": (torch.maximum, "mm", ()),
    "where": (torch.where, "bmv", ()),
    "where_scalar": (torch.where, "bms", ()),
    "clamp": (lambda a, b: a.clamp(min=b), "mv", ()),
    "clamp_scalar": (lambda a, b: a.clamp(min=b), "ms", ()),
    "logaddexp_scalar": (torch.logaddexp, "ms", ()),
    "lerp": (torch.lerp, "mmu", ()),
    "addcmul": (torch.addcmul, "mmv", ()),
    "isclose": (torch.isclose, "mm", ()),
    "equal": (lambda a, b: torch.tensor(torch.equal(a, b)), "ii", ()),
    "isin": (torch.isin, "ji", ()),
    "cat": (lambda a, b, c: torch.cat([a, b, c]), "mmm", ()),
    "cat_by_keyword": (lambda a, b: torch.cat(tensors=(a, b), dim=1), "mm", ()),
    "stack_scalars": (lambda a, b: torch.stack([a, b]), "ss", ()),
    "hstack": (lambda a, b: torch.hstack([a, b]), "vs", ()),
    "matmul": (lambda a, b: a @ b, "cm", ()),
    "addmm": (torch.addmm, "smm", ()),
    "sparse_mm": (lambda a, b: torch.sparse.mm(a.detach().to_sparse(), b), "mm", ()),
    "einsum": (lambda a, b: torch.einsum("ij,j->i", a, b), "mv", ()),
    "outer": (torch.outer, "vv", ()),
    "solve": (lambda a, b: torch.linalg.solve(a + 9 * torch.eye(4, device=a.device), b), "uv", ()),
    "aten_add": (torch.ops.aten.add.Tensor, "mm", ()),
    "linear": (F.linear, "mmv", ()),
    "conv": (F.conv1d, "ckv", ()),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (4,), w, b), "mvv", ()),
    "attention": (lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask), "cccm", ()),
    "embedding": (F.embedding, "jm", ()),
    "embedding_scalar": (F.embedding, "nm", ()),
    "cross_entropy": (lambda x, y, w: F.cross_entropy(x, y, weight=w.detach()), "mip", ()),
    "bce": (
        lambda x, y, w: F.binary_cross_entropy_with_logits(x, y, pos_weight=w.detach()),
        "mup",
        (),
    ),
    "kl_div": (lambda x, y: F.kl_div(x, y.detach(), reduction="sum"), "mu", ()),
    "mse": (F.mse_loss, "mm", ()),
    "cosine": (F.cosine_similarity, "mm", ()),
    "gather": (lambda a, i: a.gather(1, i), "mj", ()),
    "scatter": (lambda a, i, b: a.scatter(1, i, b), "mjm", ()),
    "index_select": (lambda a, i: a.index_select(0, i), "mi", ()),
    "index_select_scalar": (lambda a, i: a.index_select(0, i), "mn", ()),
    "take_along_dim": (lambda a, i: a.take_along_dim(i, 1), "mj", ()),
    "bucketize": (lambda a, b: torch.bucketize(a.detach(), b.detach().cumsum(0)), "mp", ()),
    "repeat_interleave": (lambda a, i: a.repeat_interleave(i), "vi", ()),
    "masked_fill": (lambda a, m: a.masked_fill(m, 2.0), "mb", ()),
    "masked_fill_tensor": (lambda a, m, s: a.masked_fill(m, s.detach()), "mbs", ()),
    "masked_select": (torch.masked_select, "mb", ()),
    "index": (lambda a, i: a[i], "mi", ()),
    "index_twice": (lambda a, i, j: a[i, j], "mii", ()),
    "index_mask": (lambda a, m: a[m], "mb", ()),
    "index_scalar": (lambda a, n: a[n], "mn", ()),
    "slice_by_tensor": (lambda a, n: a[:n], "mn", ()),
    "view_by_tensor": (lambda a, n: a.view(n, -1), "mn", ()),
    "topk_by_tensor": (lambda a, n: a.topk(n).values, "mn", ()),
    "view_as": (lambda a, b: a.view_as(b), "mm", ()),
    "type_as": (lambda a, b: a.type_as(b), "mv", ()),
    "tensor_split": (lambda a, i: torch.cat(a.tensor_split(i.sort().values)), "mi", ()),
    "numpy": (lambda a: torch.tensor(a.detach().numpy()), "m", ()),
    "iadd": (iadd, "mv", (0,)),
    "iadd_scalar": (iadd, "ss", (0,)),
    "ior": (ior, "bb", (0,)),
    "mul_": (lambda a, b: a.mul_(b.detach()), "mm", (0,)),
    "add_into_view": (lambda a, b: a[1].add_(b), "mv", (0,)),
    "copy_": (lambda a, b: a.copy_(b), "mv", (0,)),
    "out": (lambda o, a, b: torch.add(a.detach(), b.detach(), out=o), "mmm", (0,)),
    "out_unary": (lambda o, a: torch.exp(a.detach(), out=o), "mm", (0,)),
    "assign_rows": (assign, "mim", (0,)),
    "assign_scalar": (lambda a, m, s: assign(a, m, s.detach()), "mbs", (0,)),
    "assign_slice": (lambda a, b: assign(a, slice(1, 3), b), "mv", (0,)),
    "assign_list": (lambda a, b: assign(a, [0, 2], b), "mv", (0,)),
    "index_put_": (lambda a, i, b: a.index_put_((i,), b, accumulate=True), "mim", (0,)),
    "index_add_": (lambda a, i, b: a.index_add_(0, i, b), "mim", (0,)),
    "scatter_add_": (lambda a, i, b: a.scatter_add_(1, i, b), "mjm", (0,)),
    "masked_fill_": (lambda a, m: a.masked_fill_(m, 0), "mb", (0,)),
    "foreach_add_": (
        lambda a, b, c, d: torch._foreach_add_([a, b], [c, d]) and None,
        "mvmv",
        (0, 1),
    ),
    "foreach_mul": (lambda a, b, c, d: torch._foreach_mul([a, b], [c, d])[1], "mvmv", ()),
    "batch_norm": (lambda x, m, v, w: F.batch_norm(x, m, v, w, training=True), "mvpv", (1, 2)),
    "instance_norm": (lambda x, m, v: F.instance_norm(x, m, v), "cvp", (1, 2)),
    "embedding_max_norm": (lambda i, w: F.embedding(i, w, max_norm=0.5), "im", (1,)),
}


def outcome(name, devices, seed):
    """The result, every operand afterwards, and every gradient, for operands on `devices`."""
    operation, kinds, written = TABLE[name]
    torch.manual_seed(seed)
    operands = [KINDS[kind]().to(device) for kind, device in zip(kinds, devices, strict=True)]
    for position, operand in enumerate(operands):
        operand.requires_grad_(operand.is_floating_point() and position not in written)
    result = operation(*operands)
    results = [t for t in (result, *(operands[p] for p in written)) if t is not None]
    if results[0].requires_grad:
        results[0].sin().sum().backward()
    assert [operand.device for operand in operands] == list(devices)
    gradients = [
        operand.grad for operand in operands if operand.is_leaf and operand.grad is not None
    ]
    return [tensor.detach().cpu() for tensor in (*results, *operands, *gradients)]
