"""The Triton back end. docs/kernels.md derives what it computes.

    gain.py, mean.py, rotation.py      each pass as PyTorch sees it: buffers, launches, autograd
    mean_pieces.py, forgetting.py      cutting a long sequence for the mean scan
    *_prepare.py, *_gradients.py       kernels in which all chunks run at once
    by_channel.py, gain_noise.py       the same, for a decay that differs by channel
    *_scan.py, gain_steps.py           kernels that carry a state from chunk to chunk
    *_hopper*.py, gluon_tiles.py       some of those again in Gluon, where that is faster
    chunks.py, tiles.py, products.py   what kernels share: their tokens, loads, products,
    decay.py, twist.py, triangular.py  ... decays, turns and solves
    tiling.py, pack.py                 what they share on the host: tiles and buffers,
    launch.py, rehearsal.py            ... starting and compiling,
    replay.py                          ... and repeating a call with less Python

The other modules fuse the block around the recurrence, and decode.
block.py chains the convolution, the controls, the mean pass and the norm in one autograd node.
"""

from memlayers.ops.kernels.gain import gain_pass
from memlayers.ops.kernels.mean import mean_pass
from memlayers.ops.kernels.rehearsal import rehearse
from memlayers.ops.kernels.rotation import turn_back

__all__ = ["gain_pass", "mean_pass", "rehearse", "turn_back"]
