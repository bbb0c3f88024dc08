"""The Triton back end.

gain.py, mean.py, rotation.py     each pass as PyTorch sees it: buffers, launches, autograd
*_prepare.py, *_gradients.py      kernels in which all chunks run at once
*_scan.py                         kernels that carry a state from chunk to chunk
decay.py, triangular.py, tiles.py what the kernels share on the device
tiling.py, launch.py              what they share on the host
"""

from memlayers.ops.kernels.gain import gain_pass
from memlayers.ops.kernels.mean import mean_pass
from memlayers.ops.kernels.rotation import turn_back

__all__ = ["gain_pass", "mean_pass", "turn_back"]
