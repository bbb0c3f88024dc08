"""Small layers and models whose every parameter matters to the output."""

import torch

from memlayers.layers import Attention, MemoryLayer
from support import tolerances

WIDTH = 32
HEAD_DIM = 32  # the same everywhere, because each head size compiles its own kernels
# A sequence's first read is (q·k) v, which can be nearly zero. With a tiny epsilon the output norm
# then magnifies rounding without bound, whatever the back end.
NORM_EPS = 1e-3


def randomise(module, seed=0):
    """Weights that keep activations of order 1, and memories that last tens of tokens."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in module.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if weight.ndim > 1:
                weight.copy_(noise * (1 if "embed" in name else weight.shape[-1] ** -0.5))
            else:
                centre = {"A_log": -1, "dt_bias": -2, "weight": 1}.get(name.split(".")[-1], -1)
                weight.copy_(centre + 0.3 * noise)
    return module


def build_layer(preset, **options):
    if preset == "attention":
        return randomise(Attention(WIDTH, head_dim=16))
    defaults = {"hidden_size": WIDTH, "num_heads": 2, "head_dim": HEAD_DIM, "norm_eps": NORM_EPS}
    return randomise(MemoryLayer.from_preset(preset, **defaults | options))


def noise(*shape, device="cpu", dtype=torch.float32, seed=1):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(device, dtype)


def assert_close(got, want, dtype, bayesian=False, gradient=False):
    """The shared tolerances, for a single tensor."""
    __tracebackhide__ = True
    name = "d_tensor" if gradient else "tensor"
    tolerances.assert_close({name: got}, {name: want}, dtype, bayesian=bayesian)
