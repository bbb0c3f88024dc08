"""The fused kernels around the recurrence, each against its plain form."""

from unittest import mock

import pytest
import torch

from layers.builders import WIDTH, assert_close, build_layer, noise
from memlayers.layers import Sequences
from memlayers.layers.norm import GatedNorm, Norm
from memlayers.layers.recurrence import op_controls
from memlayers.layers.routing import Segments
from memlayers.model.causal_lm import total_cross_entropy
from memlayers.model.decoder import _swiglu

pytest.importorskip("triton")
from memlayers.ops.kernels import block

# The interpreter has no 16-bit arithmetic.
DTYPES = [torch.float32, torch.bfloat16] if torch.cuda.is_available() else [torch.float32]
pytestmark = pytest.mark.parametrize("dtype", DTYPES)


def compare(function, inputs, dtype, module=None):
    """`function(fused, *inputs)` in `dtype`, against its plain form in float64."""
    results = []
    for fused, kind in ((True, dtype), (False, torch.float64)):
        leaves = [x.to(dtype).to(kind).requires_grad_() for x in inputs]
        weights = [] if module is None else list(module.to(dtype).to(kind).parameters())
        outputs = function(fused, *leaves)
        seeds = [noise(*y.shape, device=y.device, dtype=dtype, seed=7).to(y) for y in outputs]
        results.append((outputs, torch.autograd.grad(outputs, leaves + weights, seeds)))
    for gradient in (False, True):
        for got, expected in zip(results[0][gradient], results[1][gradient], strict=True):
            assert_close(got, expected, dtype, gradient=gradient)


@pytest.mark.parametrize(
    ("preset", "masked", "continued", "options"),
    [
        ("gated_deltanet", False, False, {}),
        ("mamba2", True, True, {"head_dim": 24, "expand_v": 2, "conv_size": 2}),
        ("mom", True, True, {"head_dim": 48, "num_heads": 1}),
        ("mom", False, False, {"conv_size": 0}),
    ],
)
def test_the_convolution(preset, masked, continued, options, dtype, device):
    layer, x = build_layer(preset, **options).to(device), noise(2, 35, WIDTH, device=device)
    config, mask = layer.config, x[..., 0] > -1 if masked else None
    sequences = Sequences.of(x, mask, torch.tensor([0, 1, 1, 3, 70], device=device))
    route = layer.router(x.flatten(0, 1)) if config.routed else None
    segments = Segments.of(sequences, route, config.total_memories)
    shape = 4 * config.total_memories, config.conv_size - 1, sum(layer.qkv_widths)
    history = noise(*shape, device=device, dtype=dtype) if continued else None
    inputs = [noise(70, layer.in_parts.total, device=device, seed=2)]
    if config.routed:
        inputs.append(noise(210, layer.memory_parts.total, device=device, seed=3))

    def convolve(fused, by_token, by_row=None):
        qkv, *others = layer._convolve(
            by_token, by_row, segments, history, (2, 35 * segments.slots), fused
        )
        return *qkv, *others, segments.to_rows(by_token, fused)

    compare(convolve, inputs, dtype, layer.conv if config.conv_size else None)


@pytest.mark.parametrize(("batch", "length", "continued"), [(3, 50, False), (9, 2, True)])
def test_the_convolution_of_whole_rows(batch, length, continued, dtype, device):
    layer = build_layer("gated_deltanet").to(device)
    x = noise(batch * length, layer.in_parts.total, device=device)
    segments = Segments.of(Sequences.of(x.view(batch, length, -1)), None, 1)
    history = (
        noise(batch, 3, sum(layer.qkv_widths), device=device, dtype=dtype) if continued else None
    )

    def convolve(fused, x):
        qkv, *others = layer._convolve(
            x, None, None if fused else segments, history, (batch, length), fused
        )
        return *qkv, *others

    compare(convolve, [x], dtype, layer.conv)


@pytest.mark.parametrize("length", [1, 3, 5])
@pytest.mark.parametrize("continued", [False, True])
def test_the_history_after_whole_rows(length, continued, dtype, device):
    conv, x = build_layer("gated_deltanet").conv, noise(2, length, 6, device=device, dtype=dtype)
    history = noise(2, 3, 6, device=device, seed=2, dtype=dtype) if continued else None
    segments = Segments.of(Sequences.of(x), None, 1)
    got = conv.history_after_batch(x, history)
    assert torch.equal(got, conv.next_history(lambda row: x.flatten(0, 1)[row], segments, history))
    assert got.untyped_storage().nbytes() == got.nbytes  # or a state would hold the whole input


@pytest.mark.parametrize("preset", ["mamba2", "gated_deltanet", "bayesian"])
def test_the_controls(preset, dtype, device):
    layer = build_layer(preset, num_heads=3, num_key_heads=1).to(device)
    x, v = 2 * noise(70, 20, device=device), torch.empty(2, 35, 3, 1)
    x[:2, :9] = torch.tensor([[-15.0], [35.0]])
    x[0, 3:6] = 0  # or this row's r² would outweigh all others

    def controls(fused, x):
        arguments = op_controls(layer.dynamics, layer.rule, x[:, :16], v, fused)
        return [part.flatten(2) for part in arguments.values() if part is not None]

    compare(controls, [x], dtype, torch.nn.ModuleList([layer.dynamics, layer.rule]))


@pytest.mark.parametrize("options", [{}, {"num_memories": 17, "top_k": 3, "shared_memory": False}])
def test_the_router_and_the_sort(options, dtype, device):
    layer = build_layer("mom", hidden_size=80, **options).to(device)
    x = noise(2, 70, 80, device=device)
    compare(lambda fused, x: layer.router(x, fused)[::2], [x.flatten(0, 1)], dtype, layer.router)
    x[0, 9] = torch.nan
    routes = [layer.router.float()(x.flatten(0, 1), fused) for fused in (True, False)]
    assert torch.equal(routes[0].memories[10:], routes[1].memories[10:])
    assert len(set(routes[0].memories[9].tolist()) & set(range(layer.config.total_memories))) == 3
    sequences = Sequences.of(x, x[..., 0] > -1, torch.tensor([0, 1, 1, 66, 130], device=device))
    sorts = [Segments.of(sequences, routes[0], layer.config.total_memories, f) for f in (1, 0)]
    for got, expected in zip(*sorts, strict=True):
        assert torch.equal(torch.as_tensor(got), torch.as_tensor(expected))


@pytest.mark.parametrize("slots", [1, 3])
def test_the_gated_norm(slots, dtype, device):
    norm = GatedNorm(200, 1e-6).to(device)
    norm.weight.data = noise(200, device=device)
    inverse = noise(37 * slots, device=device).argsort() if slots > 1 else None
    inputs = [noise(37, slots, 2, 200, device=device), noise(37, 416, device=device, seed=2)]
    inputs += [noise(37, slots, device=device, seed=3)] * (slots > 1)

    def gated(fused, y, gate, weights=None):
        weights = weights.float() if fused and slots > 1 else weights
        return [norm(y, gate[:, 16:], weights, inverse, fused)]

    compare(gated, inputs, dtype, norm)


@pytest.mark.parametrize(
    ("preset", "wanted"),
    [
        ("gated_deltanet", {"hidden"}),
        ("gated_deltanet", {"mean"}),
        ("gated_deltanet", set()),
        ("mamba2", {"hidden", "mean"}),
    ],
)
def test_one_node_gives_what_the_separate_ones_give(preset, wanted, dtype, device):
    """`wanted` are the outputs with gradients. A hook on the norm needs the separate nodes."""
    layer = build_layer(preset, backend="triton").to(device, dtype)
    x = noise(2, 5, WIDTH, device=device, dtype=dtype).requires_grad_()

    def run():
        with torch.set_grad_enabled(bool(wanted)):
            out = layer(x, return_state=wanted != {"hidden"})
        outputs = [out.hidden if name == "hidden" else out.state.mean for name in sorted(wanted)]
        if not outputs:
            return out.hidden, out.state
        seeds = [noise(*y.shape, device=device, seed=2).to(y) for y in outputs]
        leaves = [x, *layer.parameters()]
        with torch.autocast(device.type, torch.bfloat16, dtype == torch.bfloat16):
            return outputs, torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)

    with mock.patch.object(block, "run_block", wraps=block.run_block) as one_node:
        joined, hook = run(), mock.Mock(return_value=None)
        layer.out_norm.register_forward_hook(hook)
        torch.testing.assert_close(joined, run(), rtol=0, atol=0)
    assert one_node.call_count == hook.call_count == 1


def test_the_norm_and_swiglu(dtype, device):
    norm, x = Norm(2200, 1e-6).to(device), noise(3, 3, 2200, device=device)
    norm.weight.data = noise(2200, device=device, seed=2)
    compare(lambda fused, x: [norm(x, fused), _swiglu(30 * x, fused)], [x], dtype, norm)


def test_the_loss(dtype, device):
    logits = 5 * noise(4, 5000, device=device)
    logits[0, :4096] = -torch.inf
    targets = torch.tensor([4999, -100, 0, 77], device=device)

    def loss(fused, logits):
        return [total_cross_entropy(logits, targets, "triton" if fused else "chunked")[None]]

    compare(loss, [logits], dtype)
