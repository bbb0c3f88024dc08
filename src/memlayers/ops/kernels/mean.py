"""The mean pass as PyTorch sees it: buffers, launches and autograd."""

from typing import Any

import torch
from torch import Tensor

from memlayers.ops.backend import Reads
from memlayers.ops.kernels import tiling
from memlayers.ops.kernels.by_channel import state_gradients, throughs, unfold
from memlayers.ops.kernels.launch import Tensors, contiguous, opaque
from memlayers.ops.kernels.mean_gradients import mean_gradients
from memlayers.ops.kernels.mean_pieces import Scan, run_scan
from memlayers.ops.kernels.mean_prepare import mean_prepare
from memlayers.ops.kernels.pack import Pack, aligned, like, total_of_group
from memlayers.ops.kernels.tiling import CHUNK, TABLE_ROWS, Spec
from memlayers.ops.modes import first_order_only, needs_gradients

if tiling.TESTED_TRITON:
    from memlayers.ops.kernels import by_channel_hopper, mean_hopper_gradients

WIDEST_IN_GLUON = 512  # values; the steps of `mean_hopper_gradients` are unrolled


def _gradients_in_gluon(spec: Spec, k: Tensor, twisted: bool) -> bool:
    plain = not (spec.diagonal or twisted) and spec.value_dim <= WIDEST_IN_GLUON
    return plain and tiling.suits_gluon(spec, k)


def _spec(k: Tensor, v: Tensor, log_decay: Tensor | None, erase: bool, twisted: bool) -> Spec:
    spec = Spec.of(k, v.shape[2], v.shape[3], log_decay, erase)
    return tiling.with_spans(spec) if _gradients_in_gluon(spec, k, twisted) else spec


@opaque
def mean_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    writes: Tensor | None,
    strength: Tensor | None,
    log_decay: Tensor | None,
    mean: Tensor | None,
    solves: Tensor | None,
    cu_seqlens: Tensor | None,
    remainder: Tensor | None,
    erase: bool,
    return_errors: bool,
    return_state: bool,
    training: bool,
    twisted: bool,
) -> Tensors:
    pack, spec = Pack.of(v, cu_seqlens), _spec(k, v, log_decay, erase, twisted)
    heads, key_dim, value_dim, dtype = spec.heads, spec.key_dim, spec.value_dim, spec.operand_dtype
    q, k, v = aligned(q, k, v)
    scores = pack.per_chunk(heads, CHUNK, CHUNK, dtype=dtype)
    scales = pack.per_chunk(heads, key_dim if spec.diagonal else TABLE_ROWS * CHUNK)
    errors = new_solves = None
    if erase and solves is None:
        solves = new_solves = pack.per_chunk(heads, CHUNK, CHUNK, dtype=spec.solve_dtype)
    folded: Tensors = (None, None, None)
    low = remainder
    if spec.diagonal:
        folded = tuple(
            pack.per_token(heads, key_dim, dtype=dtype) if needed else None
            for needed in (True, erase, True)
        )
        if erase and not spec.float32:  # folding rounds w again
            low = pack.per_token(heads, key_dim, dtype=dtype)

    def prepare(pack: Pack, skipped: Tensor | None, piece_size: int) -> None:
        tiles = tiling.for_mean_prepare(spec, tiling.gpu_of(v.device))
        args = (
            (q, k, writes, strength, log_decay, remainder),
            scores,
            solves,
            scales,
            (*folded, low),
        )
        chunks, solving = pack.pieces(CHUNK), new_solves is not None
        if spec.diagonal and tiling.suits_gluon(spec, k):
            pack.run(by_channel_hopper.mean_prepare, chunks, tiles, *args, SOLVING=solving)
        else:
            pack.run(mean_prepare, chunks, tiles, *args, skipped, piece_size, SOLVING=solving)

    y = pack.per_token(heads, value_dim, dtype=v.dtype)
    final = pack.per_sequence(heads, key_dim, value_dim) if return_state else None
    history = pack.records(spec, mean is not None) if training else None
    if erase and (training or return_errors):
        errors = pack.per_token(heads, value_dim, dtype=dtype)
    pack.clear_margins(y, errors if return_errors else None)
    prepared = *(folded if spec.diagonal else (q, k, writes)), scores, solves, scales, low
    outputs, numbers = (y, errors, history, final), (strength, log_decay)
    run_scan(Scan(pack, spec, prepared, (v, None, mean), outputs, numbers, prepare))
    return y, errors, final, history, scores, new_solves, scales, *folded


@opaque
def mean_backward(
    q: Tensor,
    k: Tensor,
    writes: Tensor | None,
    strength: Tensor | None,
    log_decay: Tensor | None,
    errors: Tensor,
    history: Tensor,
    scales: Tensor,
    prepared: list[Tensor | None],
    dy: Tensor,
    derrors: Tensor | None,
    dfinal: Tensor | None,
    cu_seqlens: Tensor | None,
    erase: bool,
    had_mean: bool,
    twisted: bool,
    stretched: bool,
) -> Tensors:
    """`prepared` holds what only the scan reads. It is emptied after that, to free the memory."""
    pack, spec = Pack.of(dy, cu_seqlens), _spec(k, dy, log_decay, erase, twisted)
    gpu, chunks = tiling.gpu_of(dy.device), pack.pieces(CHUNK)
    q, k, errors, dy = aligned(q, k, errors, dy)
    dv = torch.empty_like(dy)
    dmean = pack.per_sequence(spec.heads, spec.key_dim, spec.value_dim) if had_mean else None
    states = history, pack.records(spec, dfinal is not None)
    read = *(prepared[2:] if spec.diagonal else (q, k, writes)), *prepared[:2], scales, None
    run_scan(
        Scan(
            pack,
            spec,
            read,
            (dy, derrors, dfinal),
            (dv, None, states[1], dmean),
            (strength, log_decay),
        )
    )
    del read, prepared[:]

    dq = pack.per_token(spec.heads, spec.key_dim, dtype=k.dtype)
    dk, dwrites = torch.empty_like(dq), like(writes)
    dstretch = pack.per_token(spec.heads, dtype=torch.float32) if stretched else None
    dw, values = dk if dwrites is None else dwrites, (dy, dv, errors)
    if spec.diagonal:
        # The results' own buffers hold the gradients of the folded tensors, where there are enough.
        dfolded = dq, dk if erase else None, torch.empty_like(dk) if erase and dw is dk else dw
        dscores = pack.per_chunk(spec.heads, CHUNK, CHUNK, dtype=history.dtype)
        dpairs = dscores, torch.empty_like(dscores) if erase else None, dstretch
        through = throughs(pack, spec, twisted)
        tiles = tiling.for_products(spec, gpu)
        results = dfolded, through, dpairs
        pack.run(state_gradients, chunks, tiles, values, states, scales, *results, SYMMETRIC=False)
        del states
        readers = (q, dfolded[0], dpairs[0], dq), (k, dfolded[1], dpairs[1], dk)
        writer, dynamics = (
            (writes, dfolded[2], dw),
            pack.dynamics_gradients(spec, log_decay, twisted),
        )
        dstrength = unfold(
            pack, spec, readers, writer, strength, log_decay, through, dynamics, False
        )
    else:
        dstrength, dynamics = like(strength), pack.dynamics_gradients(spec, log_decay, twisted)
        args = (q, k, writes, strength, log_decay), scales, values, states
        outputs = dq, dk, dw, dstrength, *dynamics, dstretch
        if _gradients_in_gluon(spec, k, twisted):
            tiles = tiling.for_gluon_gradients(spec)
            edges = had_mean + 2 * (dfinal is not None) if spec.paired else 0
            function = mean_hopper_gradients.mean_gradients
            pack.run(function, pack.pieces(spec.span), tiles, *args, outputs, EDGES=edges)
        else:
            pack.run(mean_gradients, chunks, tiling.for_products(spec, gpu), *args, outputs)
    ddecay, dtwist = dynamics
    pack.clear_margins(dq, dk, dv, dwrites, dstrength, ddecay, dtwist, dstretch)
    dq, dk = total_of_group(dq, spec.group), total_of_group(dk, spec.group)
    return dtwist, dstretch, dq, dk, dv, dwrites, dstrength, ddecay, dmean


class _MeanPass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, twist: Tensor | None, stretch: Tensor | None, *args: Any) -> Tensors:
        q, k, v, writes, strength, log_decay, mean, solves, cu_seqlens = args[:9]
        erase, return_errors = args[10:12]
        y, errors, final, history, scores, new_solves, scales, *folded = mean_forward(*args)
        ctx.flags = erase, mean is not None, args[-1], stretch is not None
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(
            *(cu_seqlens, q, k, writes, strength, log_decay, errors if erase else v, history),
            *(scales, scores, new_solves if solves is None else solves, *folded),
        )
        return y, errors if return_errors else None, final

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *output_gradients: Tensor | None) -> Tensors:
        cu_seqlens, *saved = ctx.saved_tensors
        saved, prepared = saved[:8], saved[8:]
        if not torch.compiler.is_compiling():
            ctx.maybe_clear_saved_tensors()
        dy, derrors, dfinal = contiguous(*output_gradients)
        if dy is None:
            dy = torch.zeros_like(saved[5], dtype=saved[0].dtype)
        gradients = mean_backward(*saved, prepared, dy, derrors, dfinal, cu_seqlens, *ctx.flags)
        return *gradients, *(None,) * 8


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
    tensors = contiguous(q, k, v, writes, strength, log_decay, mean, solve, cu_seqlens, remainder)
    training = needs_gradients(twist, *tensors)
    args = *tensors, erase, return_errors, return_state, training, needs_gradients(twist)
    y, errors, final = (
        _MeanPass.apply(twist, stretch, *args) if training else mean_forward(*args)[:3]
    )
    return Reads(y, v if return_errors and not erase else errors, final)
