"""The Triton back end. docs/kernels.md derives what it computes.

    gain.py, mean.py, rotation.py      each pass as PyTorch sees it: buffers, launches, autograd
    *_prepare.py, *_gradients.py       kernels in which all chunks run at once
    by_channel.py, gain_noise.py       the same, for a decay that differs by channel
    *_scan.py, gain_steps.py           kernels that carry a state from chunk to chunk
    *_hopper.py, gluon_tiles.py        those scans again in Gluon, where that is faster
    chunks.py, tiles.py, products.py   what kernels share: their tokens, loads, products,
    decay.py, triangular.py            ... decays and solves
    tiling.py, launch.py               what they share on the host

The other modules fuse the block around the recurrence, and decode.
"""

from memlayers.ops.kernels.gain import gain_pass
from memlayers.ops.kernels.mean import mean_pass
from memlayers.ops.kernels.rotation import turn_back

__all__ = ["gain_pass", "mean_pass", "turn_back"]
