"""The gain pass as PyTorch sees it: buffers, launches and autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from memlayers.ops.backend import Gains
from memlayers.ops.kernels import tiling
from memlayers.ops.kernels.gain_gradients import gain_gradients
from memlayers.ops.kernels.gain_prepare import gain_prepare
from memlayers.ops.kernels.gain_scan import gain_scan
from memlayers.ops.kernels.launch import (
    Pack,
    Tensors,
    contiguous,
    opaque,
    total_of_group,
)
from memlayers.ops.kernels.tiling import CHUNK, TABLE_ROWS, Spec

# A piece must be long enough for the filter to forget a wrong start.
SHORTEST_PIECE = 512


def _spec(k: Tensor, log_decay: Tensor | None, obs_var: Tensor) -> Spec:
    heads, key_heads, key_dim = map(int, (obs_var.shape[2], *k.shape[2:]))
    diagonal = log_decay is not None and log_decay.dim() == 4
    return Spec(heads, heads // key_heads, key_dim, 0, k.dtype == torch.float32, diagonal)


def _scan(pack: Pack, spec: Spec, args: tuple[Any, ...], initial: Tensor, backward: bool) -> Tensor:
    """Run `gain_scan` from `initial`, and return the matrices that the sequences end with."""
    gpu = tiling.gpu_of(initial.device)
    spec = tiling.for_gain_scan(spec, gpu, backward)
    size = pack.piece_size(spec.heads, gpu.multiprocessors * 8 // spec.warps, SHORTEST_PIECE)
    cut = size < pack.length
    final = pack.per_sequence(spec.heads, spec.key_dim, spec.key_dim)
    borders = final.new_empty(cut * (pack.tokens // size + 1), 2, *final.shape[1:])
    stash = None
    if spec.key_tiles > 1:
        stash = final.new_empty(pack.pieces(size), spec.heads, spec.key_rows, CHUNK)
    # A prior is one matrix expanded over the sequences, and is read where it lies.
    initial = initial if initial.stride()[2:] == (spec.key_dim, 1) else initial.contiguous()
    buffers = initial, *initial.stride()[:2], final, borders, stash
    for attempt in range(3 if cut else 1):
        pack.run(
            gain_scan, pack.pieces(size), spec, *args, *buffers, attempt, size, BACKWARD=backward
        )
    return final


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
    pack, spec = Pack.of(k, cu_seqlens), _spec(k, log_decay, obs_var)
    heads, key_dim, dtype = spec.heads, spec.key_dim, spec.operand_dtype
    writes = pack.per_token(heads, key_dim, dtype=dtype)
    spread = pack.per_token(heads, dtype=torch.float32)
    solves = pack.per_chunk(heads, CHUNK, CHUNK, dtype=spec.solve_dtype)
    history = pack.per_chunk(heads, key_dim, key_dim, dtype=dtype) if training else None
    table = pack.per_chunk(heads, TABLE_ROWS, CHUNK, dtype=torch.float32)
    channels = noise = None
    if spec.diagonal:
        channels = pack.per_chunk(heads, 2, spec.key_rows, dtype=torch.float32)
        noise = pack.per_chunk(heads, spec.key_rows, CHUNK, dtype=torch.float32)
    if not pack.traced:
        tiles = tiling.for_gain_prepare(spec)
        inputs = k, log_decay, process_var, obs_var
        pack.run(gain_prepare, pack.pieces(CHUNK), tiles, *inputs, table, channels, noise)
        args = k, (log_decay, table, channels), (noise, writes, spread, solves), history
        cov = _scan(pack, spec, args, cov, backward=False)
    final = _symmetric(cov) if return_state else None
    return writes, spread, final, solves, history, table, channels


@opaque
def gain_backward(
    k: Tensor,
    log_decay: Tensor | None,
    process_var: Tensor,
    obs_var: Tensor,
    cu_seqlens: Tensor | None,
    writes: Tensor,
    spread: Tensor,
    solves: Tensor,
    history: Tensor,
    table: Tensor,
    channels: Tensor | None,
    dwrites: Tensor,
    dspread: Tensor | None,
    dfinal: Tensor | None,
    needs_dcov: bool,
) -> Tensors:
    pack, spec = Pack.of(k, cu_seqlens), _spec(k, log_decay, obs_var)
    dk = pack.per_token(spec.heads, spec.key_dim, dtype=k.dtype)
    ddecay, dnoise, dobs_var = map(pack.gradient_of, (log_decay, process_var, obs_var))
    if dfinal is None:
        dcov = table.new_zeros(spec.key_dim, spec.key_dim).expand(
            pack.sequences, spec.heads, -1, -1
        )
    else:
        dcov = _symmetric(dfinal)
    if not pack.traced:
        dz, pull, dhistory = map(torch.empty_like, (writes, spread, history))
        decays = log_decay, table, channels
        tensors = writes, dwrites, solves, spread, dspread, dz, dobs_var, pull
        dcov = _scan(pack, spec, (k, decays, tensors, dhistory), dcov, backward=True)
        pack.run(
            gain_gradients,
            pack.pieces(CHUNK),
            tiling.for_gain_gradients(spec, tiling.gpu_of(k.device)),
            *((k, writes, dz), decays, process_var, spread, pull),
            *((history, dhistory), (dk, dnoise, ddecay)),
        )
    dk = total_of_group(dk, spec.group)
    return dk, ddecay, dnoise, dobs_var, _symmetric(dcov) if needs_dcov else None


class _GainPass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensors:
        writes, spread, final, solves, *kept = gain_forward(*args)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(solves)
        ctx.save_for_backward(*args[:4], args[5], writes, spread, solves, *kept)
        return writes, spread, final, solves

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *output_gradients: Tensor | None) -> Tensors:
        saved = ctx.saved_tensors
        dwrites, dspread, dfinal = contiguous(*output_gradients[:3])
        if dwrites is None:
            dwrites = torch.zeros_like(saved[5])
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
