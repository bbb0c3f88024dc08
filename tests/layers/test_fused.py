"""The fused kernels around the recurrence, each against its plain form."""

import pytest
import torch

from layers.builders import WIDTH, assert_close, build_layer, noise
from memlayers.layers import Sequences
from memlayers.layers.norm import GatedNorm, Norm
from memlayers.layers.routing import Segments
from memlayers.model.causal_lm import _total_cross_entropy
from memlayers.model.decoder import _swiglu

pytest.importorskip("triton")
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
        ("mom", False, False, {"conv_size": 1}),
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
        qkv, parts = layer._convolve(by_token, by_row, segments, history, fused)
        return *qkv, *parts.values(), segments.to_rows(by_token, fused)

    compare(convolve, inputs, dtype, layer.conv)


@pytest.mark.parametrize("slots", [1, 3])
def test_the_gated_norm(slots, dtype, device):
    norm = GatedNorm(200, 1e-6).to(device)
    norm.weight.data = noise(200, device=device)
    inverse = noise(37 * slots, device=device).argsort() if slots > 1 else None
    inputs = [noise(37 * slots, 2, 200, device=device), noise(37, 416, device=device, seed=2)]
    inputs += [noise(37, slots, device=device, seed=3)] * (slots > 1)

    def gated(fused, y, gate, weights=None):
        weights = weights.float() if fused and slots > 1 else weights
        return [norm(y, gate[:, 16:], weights, inverse, fused)]

    compare(gated, inputs, dtype, norm)


def test_the_norm_and_swiglu(dtype, device):
    norm, x = Norm(2200, 1e-6).to(device), noise(3, 3, 2200, device=device)
    norm.weight.data = noise(2200, device=device, seed=2)
    compare(lambda fused, x: [norm(x, fused), _swiglu(30 * x, fused)], [x], dtype, norm)


def test_the_loss(dtype, device):
    logits = 5 * noise(4, 5000, device=device)
    logits[0, :4096] = -torch.inf
    targets = torch.tensor([4999, -100, 0, 77], device=device)

    def loss(fused, logits):
        return [_total_cross_entropy(logits, targets, "triton" if fused else "chunked")[None]]

    compare(loss, [logits], dtype)
