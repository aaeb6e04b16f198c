"""Records which operand of which call a device takes from another place: the repairs' rules."""

import json
import re
from collections import defaultdict

import torch
from torch.overrides import TorchFunctionMode

from trainer_plugins._placement.repair import recorded, rules
from trainer_plugins._placement.repair.call import Call

from .questions import KIND, operators, samples
from .verdicts import ABOUT_DEVICES

FIRST = f"{KIND}:0"
# The devices of the one operand, and of the rest.
PLACES = {
    recorded.HOST: ("cpu", FIRST),
    recorded.OTHER_DEVICE: (f"{KIND}:1", FIRST),
    recorded.ONLY_ONE_ON_A_DEVICE: (FIRST, "cpu"),
}


class Spy(TorchFunctionMode):
    """Collects calls as the repairs would see them."""

    def __init__(self):
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls.append(Call(func, args, kwargs or {}))
        return self.calls[-1].run()


def spellings(info):
    """The operator as a function, a method, an operator and in place, under each of its names."""
    for variant in (info, *info.aliases):
        for name in ("op", "method_variant", "inplace_variant"):
            yield getattr(variant, name)
    yield from (info.operator_variant, info.inplace_operator_variant)


def calls_of(info):
    for sample in samples(info, limit=12):
        for function in filter(None, spellings(info)):
            args, kwargs = sample.arguments(torch.clone)
            with Spy() as spy:
                error_of(Call(function, args, kwargs))
            yield from (call for call in spy.calls if 1 < len(call.tensors()) <= 8)


def with_scalars(call):
    """The call, and the same with each tensor in turn, and all of them, cut down to 0-dim."""
    yield call
    if re.match(
        "_(?!prelu)[a-z]", call.func.__name__
    ):  # private operators trust their callers, and crash
        return
    scalars = {slot: t.flatten()[0] for slot, t in call.tensors().items() if t.numel()}
    yield call.replacing(scalars)
    yield from (call.replacing({slot: scalar}) for slot, scalar in scalars.items())


def error_of(call):
    try:
        call.run()
    except Exception as error:
        return error
    return None


def placed(call, stray=None, place=None, rest=FIRST):
    tensors = call.tensors().items()
    return call.replacing({s: t.to(place if s == stray else rest, copy=True) for s, t in tensors})


def ask(call, name, contexts):
    """Put each operand alone in each other place. One refusal outweighs any acceptance."""
    labels = recorded.labels(call, name, call.tensors())
    for slot, label in labels.items():
        for place, devices in PLACES.items():
            error = error_of(placed(call, slot, *devices))
            accepted = contexts[recorded.context(labels)].setdefault(label, set(PLACES))
            if error is not None:
                accepted.discard(place)
            if error is not None and ABOUT_DEVICES.search(str(error)):
                yield type(error)


def is_stricter(name, contexts):
    return any(
        (recorded.other_places("cuda", name, context, label) or set()) - places
        for context, labels in contexts.items()
        for label, places in labels.items()
    )


def record():
    table, errors = defaultdict(lambda: defaultdict(dict)), {}
    for _, info in operators():
        for call in (variant for seen in calls_of(info) for variant in with_scalars(seen)):
            name = rules.torch_name(call.func)
            is_dense = all(t.layout == torch.strided for t in call.tensors().values())
            if name and is_dense and not error_of(placed(call, None)):
                for kind in ask(call, name, table[name]):
                    if not issubclass(kind, RuntimeError):
                        errors[name] = kind.__name__
    if KIND != "cuda":
        table = {name: contexts for name, contexts in table.items() if is_stricter(name, contexts)}
    rows = ",\n".join(
        f"{json.dumps(name)}: {json.dumps(table[name], sort_keys=True, default=sorted)}"
        for name in sorted(table)
    )
    head = f'"torch": "{torch.__version__}", "errors": {json.dumps(errors, sort_keys=True)}'
    file = recorded.FOLDER / f"{KIND}.json"
    file.write_text(f'{{{head}, "operations": {{\n{rows}\n}}}}\n')
    print(f"{file}: {len(table)} operations")
