"""The gain pass as PyTorch sees it: buffers, launches and autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from memlayers.ops.backend import Gains
from memlayers.ops.kernels import tiling
from memlayers.ops.kernels.gain_gradients import gain_gradients
from memlayers.ops.kernels.gain_scan import gain_scan, gain_scan_backward
from memlayers.ops.kernels.launch import (
    Pack,
    Tensors,
    contiguous,
    opaque,
    total_of_group,
    total_of_parts,
)
from memlayers.ops.kernels.tiling import CHUNK, Spec


def _spec(k: Tensor, log_decay: Tensor | None, obs_var: Tensor) -> Spec:
    heads, key_heads, key_dim = map(int, (obs_var.shape[2], *k.shape[2:]))
    diagonal = log_decay is not None and log_decay.dim() == 4
    return Spec(heads, heads // key_heads, key_dim, 0, k.dtype == torch.float32, diagonal)


def _scan_buffers(pack: Pack, spec: Spec, wanted: bool) -> tuple[Any, Tensor | None]:
    """The matrix that a scan ends with, and its stash. A streamed scan works in both."""
    streamed = spec.key_tiles > 1
    matrix = stash = None
    if wanted or streamed:
        matrix = pack.per_sequence(spec.heads, spec.key_dim, spec.key_dim)
    if streamed:
        stash = pack.per_sequence(spec.heads, spec.key_tiles * spec.key_tile, CHUNK)
    return matrix, stash


def _symmetric(matrix: Tensor) -> Tensor:
    return (matrix + matrix.mT).mul_(0.5).contiguous()


@opaque
def gain_forward(
    k: Tensor,
    log_decay: Tensor | None,
    process_var: Tensor,
    obs_var: Tensor,
    cov: Tensor,
    cu_seqlens: Tensor | None,
    return_state: bool,
    training: bool,
) -> Tensors:
    pack = Pack.of(k, cu_seqlens)
    spec = tiling.for_gain_scan(_spec(k, log_decay, obs_var), tiling.gpu_of(k.device))
    heads, key_dim, dtype = spec.heads, spec.key_dim, spec.operand_dtype
    writes = pack.per_token(heads, key_dim, dtype=dtype)
    spread = pack.per_token(heads, dtype=torch.float32)
    solves = pack.per_chunk(heads, CHUNK, CHUNK, dtype=spec.solve_dtype)
    history = pack.per_chunk(heads, key_dim, key_dim, dtype=dtype) if training else None
    final, stash = _scan_buffers(pack, spec, return_state)
    if not pack.traced:
        # A prior is one matrix expanded over the sequences, and is read where it lies.
        cov = cov if cov.stride()[2:] == (key_dim, 1) else cov.contiguous()
        inputs = k, log_decay, process_var, obs_var, cov, *cov.stride()[:2]
        outputs = writes, spread, solves, history
        pack.run(gain_scan, pack.sequences, spec, *inputs, final, stash, *outputs)
    return writes, spread, _symmetric(final) if return_state else None, solves, history


@opaque
def gain_backward(
    k: Tensor,
    log_decay: Tensor | None,
    process_var: Tensor,
    obs_var: Tensor,
    writes: Tensor,
    spread: Tensor,
    solves: Tensor,
    history: Tensor,
    cu_seqlens: Tensor | None,
    dwrites: Tensor,
    dspread: Tensor | None,
    dfinal: Tensor | None,
    needs_dcov: bool,
) -> Tensors:
    pack, spec, gpu = Pack.of(k, cu_seqlens), _spec(k, log_decay, obs_var), tiling.gpu_of(k.device)
    scan, tiles = tiling.for_gain_scan(spec, gpu), tiling.for_chunks(spec, gpu)
    heads, key_dim = spec.heads, spec.key_dim
    dcov, stash = _scan_buffers(pack, scan, needs_dcov)
    dk = pack.per_token(heads, key_dim, dtype=k.dtype)
    dnoise = pack.per_token(heads, tiles.key_tiles, dtype=torch.float32)
    dobs_var = pack.per_token(heads, dtype=torch.float32)
    ddecay = None
    if log_decay is not None:
        width, dtype = (key_dim, log_decay.dtype) if spec.diagonal else (tiles.key_tiles, torch.float32)
        ddecay = pack.per_token(heads, width, dtype=dtype)
    if not pack.traced:
        dz, pull, dhistory = map(torch.empty_like, (writes, spread, history))
        dfinal = None if dfinal is None else _symmetric(dfinal)
        pack.run(
            gain_scan_backward,
            pack.sequences,
            scan,
            *(k, log_decay, obs_var, writes, spread, solves, dwrites, dspread, dfinal),
            *(dcov, stash, dz, dobs_var, pull, dhistory),
        )
        pack.run(
            gain_gradients,
            pack.pieces(CHUNK) * tiles.key_tiles,
            tiles,
            (k, log_decay, writes, dz),
            *(process_var, obs_var, spread, pull),
            (history, dhistory),
            (dk, dnoise, ddecay),
        )
    return (
        total_of_group(dk, spec.group),
        ddecay if spec.diagonal else total_of_parts(ddecay),
        total_of_parts(dnoise),
        dobs_var,
        _symmetric(dcov) if needs_dcov else None,
    )


class _GainPass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensors:
        writes, spread, final, solves, history = gain_forward(*args)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(solves)
        ctx.save_for_backward(*args[:4], writes, spread, solves, history, args[5])
        return writes, spread, final, solves

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *output_gradients: Tensor | None) -> Tensors:
        saved = ctx.saved_tensors
        dwrites, dspread, dfinal = contiguous(*output_gradients[:3])
        if dwrites is None:
            dwrites = torch.zeros_like(saved[4])
        gradients = gain_backward(*saved, dwrites, dspread, dfinal, ctx.needs_input_grad[4])
        return *gradients, None, None, None


def gain_pass(
    k: Tensor,
    log_decay: Tensor | None,
    process_var: Tensor,
    obs_var: Tensor,
    cov: Tensor,
    *,
    cu_seqlens: Tensor | None,
    return_state: bool,
) -> Gains:
    """See `Backend.gain_pass`."""
    tensors = *contiguous(k, log_decay, process_var, obs_var), cov, *contiguous(cu_seqlens)
    training = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
    args = *tensors, return_state, training
    return Gains(*(_GainPass.apply(*args) if training else gain_forward(*args)[:4]))
