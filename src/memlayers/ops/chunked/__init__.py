"""The chunk-parallel back end in plain PyTorch, for any device.

`mean`, `gain` and `angle` hold the mathematics, forward and backward, on tensors of chunks.
`layout` cuts sequences into chunks, and `driver` joins it all to autograd and the compiler.
"""

import torch
from torch import Tensor

from memlayers.ops.backend import Gains, Reads, Turned
from memlayers.ops.chunked.driver import run
from memlayers.ops.matrices import symmetric, turn
from memlayers.ops.types import Inputs, count_sequences, state_dtype

FORGOTTEN = -20.0  # a log decay that leaves nothing which float32 could tell from zero


def gain_pass(
    k: Tensor,
    log_decay: Tensor | None,
    process_var: Tensor,
    obs_var: Tensor,
    cov: Tensor,
    *,
    twist: Tensor | None,
    cu_seqlens: Tensor | None,
    return_state: bool,
    return_stretch: bool,
) -> Gains:
    """See `Backend.gain_pass`."""
    tokens = [k, _channels(log_decay), _channels(process_var), _channels(obs_var)]
    size = _chunk_size(k, log_decay)
    cov, (writes, spread), solve = run("gain", size, cu_seqlens, cov, tokens, [k.shape[3], 1])
    return Gains(writes, spread.squeeze(3), symmetric(cov) if return_state else None, solve)


def mean_pass(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None,
    mean: Tensor | None,
    *,
    strength: Tensor | None,
    writes: Tensor | None,
    remainder: Tensor | None,
    stretch: Tensor | None,
    erase: bool,
    solve: Tensor | None,
    twist: Tensor | None,
    cu_seqlens: Tensor | None,
    return_errors: bool,
    return_state: bool,
) -> Reads:
    """See `Backend.mean_pass`."""
    heads, width = v.shape[2:]
    if mean is None:
        mean = _zero_state(v, cu_seqlens, state_dtype(v.dtype), heads, k.shape[3], width)
    tokens = [q, k, v, _channels(log_decay), _channels(strength), writes]
    name, size = "erase" if erase else "add", _chunk_size(k, log_decay)
    widths = [width, width] if return_errors else [width]
    mean, (y, *errors), _ = run(name, size, cu_seqlens, mean, tokens, widths, solve)
    return Reads(y.to(v.dtype), errors[0] if errors else None, mean if return_state else None)


def turn_back(inputs: Inputs) -> Turned:
    """See `Backend.turn_back`. The results keep the state's precision, so they need no twist."""
    q, k, _, log_decay, angle, _, cu_seqlens, _ = inputs
    assert angle is not None
    if log_decay is not None and angle.requires_grad and k.dtype != torch.float64:
        # An angle that turns only what is then forgotten has no gradient, where sums leave noise.
        turns = log_decay > FORGOTTEN
        angle = angle.where(turns if turns.ndim == 4 else turns.unsqueeze(3), angle.detach())
    heads, pairs = angle.shape[2:]
    widest = torch.float32 if angle.device.type == "mps" else torch.float64
    zero = _zero_state(angle, cu_seqlens, widest, heads, 1, pairs)
    whole, (running,), _ = run("angle", 64, cu_seqlens, zero, [angle], [pairs])
    dtype = state_dtype(k.dtype)
    back = -running.to(dtype).unflatten(2, (k.shape[2], -1))
    q, k = (turn(x.unsqueeze(3), back).flatten(2, 3) for x in (q, k))
    return Turned(q, k, whole.squeeze(2).to(dtype), twist=None)


def _chunk_size(k: Tensor, log_decay: Tensor | None) -> int:
    """Longer chunks cost more for each token; shorter ones store more states and take more steps.

    Both passes must choose alike, to share a solve.
    """
    size = 64 if k.shape[3] > 128 or k.device.type != "cpu" else 32
    return size // 2 if log_decay is not None and log_decay.ndim == 4 else size


def _channels(x: Tensor | None) -> Tensor | None:
    return x if x is None or x.ndim == 4 else x.unsqueeze(3)


def _zero_state(x: Tensor, cu_seqlens: Tensor | None, dtype: torch.dtype, *shape: int) -> Tensor:
    return x.new_zeros((), dtype=dtype).expand(count_sequences(x, cu_seqlens), *shape)
