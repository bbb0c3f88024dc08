"""A replayed call gives what the launcher gives, to the bit, and holds no more memory."""

import math
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from layers.builders import WIDTH, build_layer, noise
from memlayers.bench.measure import extra_bytes
from support.cases import DEVICE, Case, evaluate, make_inputs

pytest.importorskip("triton")
from memlayers.ops.kernels import gain, mean_pieces, replay

SHAPE = {"backend": "triton", "batch": 1, "key_heads": 1, "heads": 2, "dim": 8, "width": 8}
if DEVICE == "cuda":  # the sizes that other tests have compiled
    SHAPE = {"backend": "triton", "batch": 1, "dtype": torch.bfloat16}


@pytest.fixture
def check(monkeypatch, device):
    def check(run):
        """`run(seed)` is recorded with one seed, and replayed with another."""
        results, peaks = [], []

        def measure():
            if device.type == "cuda":  # the interpreter holds tensors until the next collection
                peaks.append(extra_bytes(lambda: results.append(run(1)), device))
            else:
                results.append(run(1))

        monkeypatch.setattr(replay, "CALLS_BEFORE_RECORDING", math.inf)
        measure()
        monkeypatch.setattr(replay, "CALLS_BEFORE_RECORDING", 0)
        replay._forms.clear()
        run(0)
        plans = [plan for forms in replay._forms.values() for plan in forms.values()]
        assert plans and all(isinstance(plan, replay.Plan) for plan in plans)
        monkeypatch.delattr(replay, "Recorder")
        measure()
        if peaks:
            assert peaks[1] <= peaks[0]
        torch.testing.assert_close(*results, rtol=0, atol=0)

    return check


@pytest.mark.parametrize(
    "case",
    [
        Case("additive", "rotation", **SHAPE),
        Case("delta", length=300, borders=(0, 30, 30, 290), **SHAPE),
        Case("bayesian", length=300 if DEVICE == "cuda" else 20, **SHAPE),
        Case("bayesian", "diagonal", length=20, **SHAPE),
    ],
    ids=str,
)
def test_ops(case, check, monkeypatch):
    monkeypatch.setattr(gain, "SHORTEST_PIECE", 64)
    monkeypatch.setattr(mean_pieces, "SHORTEST_PIECE", 128)
    check(lambda seed: evaluate(case, make_inputs(case, seed)))


@pytest.mark.parametrize("preset", ["mom", "gated_deltanet", *["bayesian"] * (DEVICE == "cuda")])
def test_layers(preset, check, device):
    layer = build_layer(preset, backend="triton").to(device)

    def run(seed):
        x = noise(1, 9, WIDTH, device=device, seed=seed).requires_grad_()
        y = layer(x).hidden
        return y, torch.autograd.grad(y, [x, *layer.parameters()], x)

    check(run)


def test_compiled_autograd_records_nothing(monkeypatch, device):
    layer = build_layer("gated_deltanet", backend="triton").to(device)
    x = noise(1, 3, WIDTH, device=device).requires_grad_()
    (expected,) = torch.autograd.grad(layer(x).hidden.sum(), x)
    monkeypatch.setattr(replay, "CALLS_BEFORE_RECORDING", 0)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda loss: loss.backward(), backend="eager")(layer(x).hidden.sum())
    torch.testing.assert_close(x.grad, expected)


def often(launcher, *args):
    for _ in range(replay.CALLS_BEFORE_RECORDING + 2):
        results = replay.run_or_replay(launcher, args)
    return results


def test_each_form_has_its_own_plan():
    def describe(x, number):
        return (x.new_tensor([*x.shape, *x.stride(), x.itemsize, x.data_ptr() % 16, number]),)

    flat = torch.zeros(5)
    square = flat[:4].view(2, 2)
    forms = [square, square[:1], square.T, square.int().double(), flat[1:].view(2, 2)]
    for x, number in [*((x, 1) for x in forms), (square, 2)]:
        assert torch.equal(often(describe, x, number)[0], describe(x, number)[0])


def test_a_tensor_given_twice_is_not_recorded_as_one():
    def subtract(a, b):
        return (a - b,)

    a, b = torch.tensor([5.0]), torch.tensor([3.0])
    assert often(subtract, a, a)[0] == 0
    assert often(subtract, a, b)[0] == 2


def test_nothing_is_recorded_where_pytorchs_calls_cannot_be_seen():
    with torch._C.DisableTorchFunction():
        assert often(lambda x: (2 * x,), torch.ones(1))[0] == 2


def test_a_replayed_allocation_has_the_recorded_form(device):
    def allocate(x):
        return x.new_empty(2, 3, dtype=torch.int32), torch.empty_like(x)

    x = torch.ones(4, 5, device=device).T
    forms = [
        [(y.shape, y.stride(), y.dtype, y.device) for y in results]
        for results in (often(allocate, x), allocate(x))
    ]
    assert forms[0] == forms[1]


def test_a_dispatch_mode_sees_the_same_calls_however_often_they_came():
    def allocate(x):
        return (torch.empty_like(x),)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs)

    seen, x = [], torch.ones(3)
    often(allocate, x)
    with Watch():
        replay.run_or_replay(allocate, (x,))
    assert seen == [torch.ops.aten.empty_like.default]


def test_a_tensor_is_freed_after_its_last_use():
    def scale(x, spent):
        y = x * spent[0]
        spent.clear()
        return (y.neg(),)

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.neg:
                freed.append(reference() is None)
            return func(*args)

    freed, calls = [], replay.CALLS_BEFORE_RECORDING + 2
    for _ in range(calls):
        spent = [torch.ones(3)]
        x, reference = torch.ones(3), weakref.ref(spent[0])
        with Watch():
            replay.run_or_replay(scale, (x, spent))
    assert freed == [True] * calls


def test_a_plan_keeps_no_tensor_and_the_plans_are_bounded():
    def double(x):
        return (2 * x,)

    x = torch.ones(3)
    alive = [weakref.ref(x), weakref.ref(often(double, x)[0])]
    del x
    assert [reference() for reference in alive] == [None, None]
    for length in range(2 * replay.MOST_FORMS):
        replay.run_or_replay(double, (torch.ones(length),))
    assert len(replay._forms[double]) <= replay.MOST_FORMS
