"""The gain pass as PyTorch sees it: buffers, launches and autograd."""

from typing import Any

import torch
from torch import Tensor

from memlayers.ops.backend import Gains
from memlayers.ops.kernels import gain_scan as portable
from memlayers.ops.kernels import tiling
from memlayers.ops.kernels.by_channel import state_gradients, throughs, unfold
from memlayers.ops.kernels.gain_gradients import fold_or_score, gain_gradients
from memlayers.ops.kernels.gain_noise import add_noise_gradients, gather_noise
from memlayers.ops.kernels.gain_prepare import gain_prepare
from memlayers.ops.kernels.launch import Tensors, contiguous, opaque
from memlayers.ops.kernels.pack import Pack, aligned, like, total_of_group
from memlayers.ops.kernels.tiling import CHUNK, TABLE_ROWS, Spec
from memlayers.ops.matrices import symmetric
from memlayers.ops.modes import first_order_only, needs_gradients

if tiling.TESTED_TRITON:
    from memlayers.ops.kernels import gain_hopper

# A piece must be long enough for the filter to forget a wrong start.
SHORTEST_PIECE = 512


def _scan(
    pack: Pack, spec: Spec, args: tuple[Any, ...], initial: Tensor, backward: bool, gluon: bool
) -> Tensor:
    """Run `gain_scan` from `initial`, and return the matrices that the sequences end with.

    `gluon` says that the arguments suit `gain_hopper`.
    """
    final = pack.per_sequence(spec.heads, spec.key_dim, spec.key_dim)
    if pack.traced:
        return final
    gpu = tiling.gpu_of(initial.device)
    spec = tiling.for_gain_scan(spec, gpu)
    size = pack.piece_size(spec.heads, gpu.programs(spec), SHORTEST_PIECE)
    cut = size < pack.length
    borders = final.new_empty(cut * (pack.tokens // size + 1), 2, *final.shape[1:])
    stash = None
    if spec.key_tiles > 1:
        stash = final.new_empty(pack.pieces(size), spec.heads, spec.key_rows, CHUNK)
    # A prior is one matrix expanded over the sequences, and is read where it lies.
    initial = initial if initial.stride()[2:] == (spec.key_dim, 1) else initial.contiguous()
    buffers = initial, *initial.stride()[:2], final, borders, stash
    scans: Any = gain_hopper if gluon and spec.key_tiles == 1 and not spec.diagonal else portable
    parts = {"BACKWARD": backward, "RUN_PIECE": scans.run_piece, "INDICES": scans.indices}
    for attempt in range(3 if cut else 1):
        pack.run(scans.gain_scan, pack.pieces(size), spec, *args, *buffers, attempt, size, **parts)
    return final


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
    pack, spec = Pack.of(k, cu_seqlens), Spec.of(k, obs_var.shape[2], k.shape[3], log_decay, True)
    heads, key_dim, dtype = spec.heads, spec.key_dim, spec.operand_dtype
    (k,) = aligned(k)
    writes = pack.per_token(heads, key_dim, dtype=dtype)
    remainder = None if spec.float32 else torch.empty_like(writes)
    spread = pack.per_token(heads, dtype=torch.float32)
    pack.clear_margins(spread)
    solves = pack.per_chunk(heads, CHUNK, CHUNK, dtype=spec.solve_dtype)
    history = pack.per_chunk(heads, key_dim, key_dim, dtype=dtype) if training else None
    table = pack.per_chunk(heads, TABLE_ROWS, CHUNK)
    inputs = k, log_decay, process_var, obs_var, table
    across = fresh = noise = None
    if spec.diagonal:
        across, fresh = pack.per_chunk(heads, key_dim), pack.per_chunk(heads, key_dim)
        noise = pack.per_token(heads, key_dim, dtype=torch.float32)
        pack.run(
            gather_noise,
            pack.pieces(CHUNK),
            tiling.whole_rows(spec, 1),
            *inputs,
            across,
            fresh,
            noise,
        )
    else:
        pack.run(gain_prepare, pack.pieces(CHUNK), tiling.whole_rows(spec, 4), *inputs)
    args = k, (log_decay, table, across), (noise, fresh, writes, spread, solves, remainder), history
    cov = _scan(pack, spec, args, cov, False, tiling.suits_gluon(spec, k))
    final = symmetric(cov).contiguous() if return_state else None
    return writes, spread, final, solves, remainder, history, table, across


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
    across: Tensor | None,
    dwrites: Tensor,
    dspread: Tensor | None,
    dstretch: Tensor | None,
    dfinal: Tensor | None,
    needs_dcov: bool,
    twisted: bool,
) -> Tensors:
    pack, spec = Pack.of(k, cu_seqlens), Spec.of(k, obs_var.shape[2], k.shape[3], log_decay, True)
    k, dwrites = aligned(k, dwrites)
    dobs_var = like(obs_var)
    if dfinal is None:
        dcov = table.new_zeros(spec.key_dim, spec.key_dim).expand(
            pack.sequences, spec.heads, -1, -1
        )
    else:
        dcov = symmetric(dfinal)
    dz, pull, trace, dhistory = map(torch.empty_like, (writes, spread, spread, history))
    tensors = writes, dwrites, solves, spread, dspread, dz, dobs_var, pull, trace, dstretch
    gluon = dspread is None and dstretch is not None and tiling.suits_gluon(spec, k)
    dcov = _scan(pack, spec, (k, (log_decay, table, across), tensors, dhistory), dcov, True, gluon)
    dcov = symmetric(dcov).contiguous() if needs_dcov else None

    chunks, tokens = pack.pieces(CHUNK), (k, writes, dz)
    tiles = tiling.for_products(spec, tiling.gpu_of(k.device))
    dnoise = like(process_var)
    if spec.diagonal:
        # To save memory, each product overwrites the source of the last, and Λ goes when it can.
        square, inputs = tiling.square(spec), (dz, k, writes, None, log_decay, None)
        folded_dz, folded_k, folded_w, cov_k = (torch.empty_like(writes) for _ in range(4))
        pack.run(fold_or_score, chunks, square, inputs, (folded_dz, folded_k, folded_w, None), None)
        cov_dz, dcov_w, through = folded_k, folded_dz, throughs(pack, spec, twisted)
        pack.run(
            state_gradients,
            chunks,
            tiles,
            *((folded_k, folded_dz, folded_w), (history, dhistory), across),
            *((cov_k, cov_dz, dcov_w), through, None),
            SYMMETRIC=True,
        )
        diagonal = dhistory.diagonal(0, 2, 3).float().contiguous()
        del dhistory, folded_w

        k_w, dz_w = (torch.empty_like(solves, dtype=writes.dtype) for _ in range(2))
        pack.run(fold_or_score, chunks, square, inputs, (None,) * 4, (k_w, dz_w))
        dk = cov_dz if k.dtype == cov_dz.dtype else torch.empty_like(dz, dtype=k.dtype)
        readers = (dz, cov_k, k_w, None), (k, cov_dz, dz_w, dk)
        writer, pivots = (writes, dcov_w, None), spread + obs_var
        ddecay, dtwist = pack.dynamics_gradients(spec, log_decay, twisted)
        unfold(pack, spec, readers, writer, -pivots, log_decay, through, (ddecay, dtwist), True)
        args = tokens, log_decay, process_var, pull, trace, diagonal, cov_k, (dk, dnoise, ddecay)
        pack.run(add_noise_gradients, chunks, tiling.whole_rows(spec, 1), *args)
    else:
        dk = pack.per_token(spec.heads, spec.key_dim, dtype=k.dtype)
        ddecay, dtwist = pack.dynamics_gradients(spec, log_decay, twisted)
        numbers = table, process_var, spread, pull, trace
        outputs = dk, dnoise, ddecay, dtwist
        pack.run(gain_gradients, chunks, tiles, tokens, *numbers, history, dhistory, outputs)
    pack.clear_margins(dk, ddecay, dnoise, dobs_var, dtwist)
    return dtwist, total_of_group(dk, spec.group), ddecay, dnoise, dobs_var, dcov


class _GainPass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, twist: Tensor | None, return_stretch: bool, *args: Any) -> Tensors:
        writes, spread, final, solves, remainder, *kept = gain_forward(*args)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(solves, *() if remainder is None else (remainder,))
        ctx.save_for_backward(*args[:4], args[5], writes, spread, solves, *kept)
        stretch = like(spread) if return_stretch and remainder is not None else None
        return writes, spread, final, solves, remainder, stretch

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *output_gradients: Tensor | None) -> Tensors:
        saved = ctx.saved_tensors
        dwrites, dspread, dfinal, _, _, dstretch = contiguous(*output_gradients)
        if dstretch is not None:  # then nothing used the spread, though a compiler passes zeros
            dspread = None
        if dwrites is None:
            dwrites = torch.zeros_like(saved[5])
        needs = ctx.needs_input_grad[6], ctx.needs_input_grad[0]
        dtwist, *gradients = gain_backward(*saved, dwrites, dspread, dstretch, dfinal, *needs)
        return dtwist, None, *gradients, None, None, None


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
    tensors = *contiguous(k, log_decay, process_var, obs_var), cov, *contiguous(cu_seqlens)
    training = needs_gradients(twist, *tensors)
    args = *tensors, return_state, training
    return Gains(
        *(_GainPass.apply(twist, return_stretch, *args) if training else gain_forward(*args)[:5])
    )
