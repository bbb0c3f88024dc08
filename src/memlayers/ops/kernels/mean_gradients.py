"""The mean pass, last step of the backward: from each chunk's state and its gradient to the keys."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.decay import (
    add_score_gradients,
    channel_decay,
    decay_gradient,
    scalar_decay,
)
from memlayers.ops.kernels.mean_scan import state_tile
from memlayers.ops.kernels.tiles import (
    CHUNK,
    Chunk,
    diagonal_of,
    dot,
    find_chunk,
    kernel,
    load_keys,
    load_numbers,
    load_values,
    lower,
    operand,
    store_keys,
    store_numbers,
)


@triton.jit
def finish_scalar(
    sums: tl.tuple,
    inputs: tl.tuple,
    outputs: tl.tuple,
    chunk: Chunk,
    part: tensor,
    SPEC: constexpr,
) -> None:
    dscores, doverlap, dq, dk, dw, dacross = sums
    q, k, writes, strength, log_decay = inputs
    dq_out, dk_out, dwrites_out, dstrength_out, ddecay_out = outputs
    start = part * SPEC.key_tile
    queries = load_keys(q, chunk, start, SPEC, SPEC.group)
    keys = load_keys(k, chunk, start, SPEC, SPEC.group)
    w = keys if writes is None else load_keys(writes, chunk, start, SPEC)
    weight = load_numbers(strength, chunk, SPEC, 1.0)
    decay = scalar_decay(log_decay, chunk, SPEC)

    # Paths through the state.
    dq *= decay.since[:, None]
    received = dq * queries
    dsent = tl.sum(dw * w, 1) * decay.until
    dw *= (decay.until * weight)[:, None]
    if SPEC.erase:
        dk *= -decay.since[:, None]
        received += dk * keys
    flow = tl.sum(received, 1)
    if writes is None:
        dw += dk

    # Paths from token to token.
    dscores *= decay.within
    paths = dscores * dot(queries, tl.trans(w), None, SPEC)
    dscores = operand(dscores * weight[None, :], SPEC)
    store_keys(dq_out, chunk, start, dot(dscores, w, dq, SPEC), SPEC)
    dw = dot(tl.trans(dscores), queries, dw, SPEC)
    if SPEC.erase:
        doverlap = lower(-doverlap * decay.within, -1)
        paths += doverlap * dot(keys, tl.trans(w), None, SPEC)
        doverlap = operand(doverlap * weight[None, :], SPEC)
        dw = dot(tl.trans(doverlap), keys, dw, SPEC)
        if writes is None:
            dw = dot(doverlap, w, dw, SPEC)
        else:
            store_keys(dk_out, chunk, start, dot(doverlap, w, dk, SPEC), SPEC)
    store_keys(dwrites_out, chunk, start, dw, SPEC)

    # A token's path to itself passes no decay. Left in, its rounding would swamp a strong decay.
    spanning = lower(paths, -1)
    leaving = tl.sum(spanning, 0)
    if strength is not None:
        dstrength = dsent + leaving + diagonal_of(paths)
        store_numbers(dstrength_out, chunk, dstrength, SPEC, part, SPEC.key_tiles)
    if log_decay is not None:
        flow += tl.sum(spanning * weight[None, :], 1) - leaving * weight
        ddecay = decay_gradient(flow, dsent * weight, tl.sum(dacross) * decay.across, SPEC)
        store_numbers(ddecay_out, chunk, ddecay, SPEC, part, SPEC.key_tiles)


@triton.jit
def finish_by_channel(
    sums: tl.tuple,
    inputs: tl.tuple,
    outputs: tl.tuple,
    chunk: Chunk,
    part: tensor,
    SPEC: constexpr,
) -> None:
    dscores, doverlap, dq, dk, dw, dacross = sums
    q, k, writes, strength, log_decay = inputs
    dq_out, dk_out, dwrites_out, dstrength_out, ddecay_out = outputs
    start = part * SPEC.key_tile
    own = diagonal_of(dscores)[:, None]
    dscores = operand(lower(dscores, -1), SPEC)
    doverlap = operand(lower(-doverlap, -1), SPEC)
    queries = load_keys(q, chunk, start, SPEC, SPEC.group)
    keys = load_keys(k, chunk, start, SPEC, SPEC.group)
    weight = load_numbers(strength, chunk, SPEC, 1.0)[:, None]
    w = keys * weight if writes is None else load_keys(writes, chunk, start, SPEC)
    decay = channel_decay(log_decay, chunk, start, SPEC)

    dq *= decay.since
    dw *= decay.until
    dsent = dw * w
    flow = dq * queries
    if SPEC.erase:
        dk *= -decay.since
        flow += dk * keys
    dq, dw, flow = add_score_gradients(
        dq + own * w, dw + own * queries, flow, dscores, queries, w, decay.within, SPEC
    )
    store_keys(dq_out, chunk, start, dq, SPEC)
    if SPEC.erase:
        dk, dw, flow = add_score_gradients(dk, dw, flow, doverlap, keys, w, decay.within, SPEC)
    if strength is not None:
        store_numbers(dstrength_out, chunk, tl.sum(dw * keys, 1), SPEC, part, SPEC.key_tiles)
    if writes is None:
        dw = dw * weight + dk
    else:
        store_keys(dk_out, chunk, start, dk, SPEC)
    store_keys(dwrites_out, chunk, start, dw, SPEC)
    ddecay = decay_gradient(flow, dsent, tl.sum(dacross, 0) * decay.across, SPEC)
    store_keys(ddecay_out, chunk, start, ddecay, SPEC)


@kernel
def mean_gradients(
    inputs: tl.tuple,
    errors: tensor,
    dy: tensor,
    dv: tensor,
    history: tensor,
    dhistory: tensor,
    outputs: tl.tuple,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
) -> None:
    """One chunk and one tile of the keys. Where w is a multiple of k, its gradient joins k's.

    The solve needs no backward of its own: the gradient of the matrix it inverts is −dv eᵀ.
    """
    part = tl.program_id(0) % SPEC.key_tiles
    chunk = find_chunk(tl.program_id(0) // SPEC.key_tiles, cu_seqlens, sequences, length, SPEC)
    if chunk.left <= 0:
        return
    dscores = tl.zeros([CHUNK, CHUNK], tl.float32)
    doverlap = tl.zeros([CHUNK, CHUNK], tl.float32)
    dq = tl.zeros([CHUNK, SPEC.key_tile], tl.float32)
    dk = tl.zeros([CHUNK, SPEC.key_tile], tl.float32)
    dw = tl.zeros([CHUNK, SPEC.key_tile], tl.float32)
    dacross = tl.zeros([1, SPEC.key_tile], tl.float32)
    for row in range(0, SPEC.value_dim, SPEC.value_tile):
        at, mask = state_tile(history, chunk.entry, row, part * SPEC.key_tile, SPEC.value_dim, SPEC)
        state = tl.load(at, mask, other=0.0)
        at, mask = state_tile(dhistory, chunk.entry, row, part * SPEC.key_tile, SPEC.value_dim, SPEC)
        dstate = tl.load(at, mask, other=0.0)
        written = load_values(errors, chunk, row, SPEC)
        dread = load_values(dy, chunk, row, SPEC)
        dscores = dot(dread, tl.trans(written), dscores, SPEC)
        dq = dot(dread, state, dq, SPEC)
        dw = dot(written, dstate, dw, SPEC)
        if SPEC.erase:
            dvalues = load_values(dv, chunk, row, SPEC)
            doverlap = dot(dvalues, tl.trans(written), doverlap, SPEC)
            dk = dot(dvalues, state, dk, SPEC)
        dacross += tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 0)[None, :]

    sums = dscores, doverlap, dq, dk, dw, dacross
    if SPEC.diagonal:
        finish_by_channel(sums, inputs, outputs, chunk, part, SPEC)
    else:
        finish_scalar(sums, inputs, outputs, chunk, part, SPEC)
