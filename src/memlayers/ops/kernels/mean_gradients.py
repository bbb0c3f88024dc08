"""The mean pass, last step of the backward: from each chunk's state and its gradient to the keys.

The solve needs no backward of its own: the gradient of the matrix that it inverts is −dv eᵀ.
Where w is a multiple of k, its gradient joins k's. The work is ordered to keep few tiles alive.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.decay import (
    Channels,
    Source,
    add_mix,
    between,
    decay_gradient,
    fetch,
    load_running,
    since_start,
    until_end,
)
from memlayers.ops.kernels.mean_scan import state_tile
from memlayers.ops.kernels.tiles import (
    CHUNK,
    Chunk,
    diagonal_of,
    dot,
    find_chunk,
    kernel,
    load_channels,
    load_keys,
    load_numbers,
    load_values,
    lower,
    operand,
    prefetch_entry,
    prefetch_tokens,
    store_channels,
    store_keys,
    store_numbers,
)


@triton.jit
def load_state(
    history: tensor, chunk: Chunk, row: tensor, start: tensor, SPEC: constexpr
) -> tensor:
    at, mask = state_tile(history, chunk.entry, row, start, SPEC.value_dim, SPEC)
    return tl.load(at, mask, other=0.0)


@triton.jit
def pair_gradients(values: tl.tuple, chunk: Chunk, SPEC: constexpr) -> tuple[tensor, tensor]:
    """The gradients of the scores and of the keys' overlaps, unmasked."""
    errors, dy, dv = values
    dscores = tl.zeros([CHUNK, CHUNK], tl.float32)
    doverlap = tl.zeros([CHUNK, CHUNK], tl.float32)
    for row in range(0, SPEC.value_dim, SPEC.value_tile):
        written = tl.trans(load_values(errors, chunk, row, SPEC))
        dscores = dot(load_values(dy, chunk, row, SPEC), written, dscores, SPEC)
        if SPEC.erase:
            doverlap = dot(load_values(dv, chunk, row, SPEC), written, doverlap, SPEC)
    return dscores, -doverlap


@triton.jit
def scalar_gradients(
    inputs: tl.tuple,
    table: tensor,
    values: tl.tuple,
    states: tl.tuple,
    outputs: tl.tuple,
    chunk: Chunk,
    SPEC: constexpr,
) -> None:
    q, k, writes, strength, log_decay = inputs
    errors, dy, dv = values
    dq_out, dk_out, dwrites_out, dstrength_out, ddecay_out = outputs
    running, total = load_running(table, chunk)
    weight = load_numbers(strength, chunk, SPEC, 1.0)

    # Paths from token to token. A token's path to itself passes no decay: left in the decay's
    # gradient, its rounding would swamp a strong decay.
    dscores, doverlap = pair_gradients(values, chunk, SPEC)
    scores = tl.zeros([CHUNK, CHUNK], tl.float32)
    overlap = tl.zeros([CHUNK, CHUNK], tl.float32)
    if strength is not None or log_decay is not None:
        for start in range(0, SPEC.key_dim, SPEC.key_tile):
            keys = load_keys(k, chunk, start, SPEC, SPEC.group)
            w = tl.trans(keys if writes is None else load_keys(writes, chunk, start, SPEC))
            scores = dot(load_keys(q, chunk, start, SPEC, SPEC.group), w, scores, SPEC)
            if SPEC.erase:
                overlap = dot(keys, w, overlap, SPEC)
    decay = between(running)
    dscores *= decay
    paths = dscores * scores
    dscores = operand(dscores * weight[None, :], SPEC)
    own = diagonal_of(paths)
    if SPEC.erase:
        doverlap = lower(doverlap * decay, -1)
        paths += doverlap * overlap
        doverlap = operand(doverlap * weight[None, :], SPEC)
    paths = lower(paths, -1)
    leaving = tl.sum(paths, 0)
    flow = tl.sum(paths * weight[None, :], 1) - leaving * weight
    dstrength = leaving + own

    # Paths through the state.
    since, until = tl.exp2(running), tl.exp2(total - running)
    dsent = tl.zeros([CHUNK], tl.float32)
    through = tl.zeros([SPEC.value_tile], tl.float32)
    for start in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
        dq = tl.zeros([CHUNK, SPEC.key_tile], tl.float32)
        dk = tl.zeros([CHUNK, SPEC.key_tile], tl.float32)
        dw = tl.zeros([CHUNK, SPEC.key_tile], tl.float32)
        for row in range(0, SPEC.value_dim, SPEC.value_tile):
            state = load_state(states[0], chunk, row, start, SPEC)
            dstate = load_state(states[1], chunk, row, start, SPEC)
            dq = dot(load_values(dy, chunk, row, SPEC), state, dq, SPEC)
            dw = dot(load_values(errors, chunk, row, SPEC), dstate, dw, SPEC)
            if SPEC.erase:
                dk = dot(load_values(dv, chunk, row, SPEC), state, dk, SPEC)
            through += tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 1)
        queries = load_keys(q, chunk, start, SPEC, SPEC.group)
        keys = load_keys(k, chunk, start, SPEC, SPEC.group)
        w = keys if writes is None else load_keys(writes, chunk, start, SPEC)
        received = dq * queries
        if SPEC.erase:
            received -= dk * keys
        flow += tl.sum(received, 1) * since
        dsent += tl.sum(dw * w, 1) * until
        dw *= (until * weight)[:, None]
        dk *= -since[:, None]
        if SPEC.erase and writes is None:
            dw = dot(doverlap, w, dw + dk, SPEC)
        elif SPEC.erase:
            store_keys(dk_out, chunk, start, dot(doverlap, w, dk, SPEC), SPEC)
        store_keys(dq_out, chunk, start, dot(dscores, w, dq * since[:, None], SPEC), SPEC)
        dw = dot(tl.trans(dscores), queries, dw, SPEC)
        if SPEC.erase:
            dw = dot(tl.trans(doverlap), keys, dw, SPEC)
        store_keys(dwrites_out, chunk, start, dw, SPEC)

    if strength is not None:
        store_numbers(dstrength_out, chunk, dstrength + dsent, SPEC)
    if log_decay is not None:
        ddecay = decay_gradient(flow, dsent * weight, tl.sum(through) * tl.exp2(total), SPEC)
        store_numbers(ddecay_out, chunk, ddecay, SPEC)


@triton.jit
def through_state(
    history: tensor, x: tensor, chunk: Chunk, start: tensor, SPEC: constexpr
) -> tensor:
    """A state times the chunk's rows of x, as [channels, tokens]."""
    total = tl.zeros([SPEC.key_tile, CHUNK], tl.float32)
    for row in range(0, SPEC.value_dim, SPEC.value_tile):
        state = tl.trans(load_state(history, chunk, row, start, SPEC))
        total = dot(state, tl.trans(load_values(x, chunk, row, SPEC)), total, SPEC)
    return total


@triton.jit
def gradients_by_channel(
    inputs: tl.tuple,
    across: tensor,
    values: tl.tuple,
    states: tl.tuple,
    outputs: tl.tuple,
    chunk: Chunk,
    SPEC: constexpr,
) -> None:
    q, k, writes, strength, log_decay = inputs
    errors, dy, dv = values
    dq_out, dk_out, dwrites_out, dstrength_out, ddecay_out = outputs
    dscores, doverlap = pair_gradients(values, chunk, SPEC)
    own = diagonal_of(dscores)[None, :]
    dscores, doverlap = operand(lower(dscores, -1), SPEC), operand(lower(doverlap, -1), SPEC)
    weight = load_numbers(strength, chunk, SPEC, 1.0)[None, :]
    dstrength = tl.zeros([CHUNK], tl.float32)
    queries, keys = Source(q, SPEC.group), Source(k, SPEC.group)
    w = Source(k, SPEC.group, weight) if writes is None else Source(writes)
    for start in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
        decay = Channels(log_decay, chunk, start)
        dq = through_state(states[0], dy, chunk, start, SPEC) * since_start(decay, SPEC)
        flow = dq * fetch(queries, decay, SPEC)
        dq += own * fetch(w, decay, SPEC)
        dq, flow = add_mix(dq, dscores, w, decay, SPEC, False, False, flow, queries)
        store_channels(dq_out, chunk, start, dq, SPEC)
        if SPEC.erase:
            dk = -through_state(states[0], dv, chunk, start, SPEC) * since_start(decay, SPEC)
            flow += dk * fetch(keys, decay, SPEC)
            dk, flow = add_mix(dk, doverlap, w, decay, SPEC, False, False, flow, keys)
            store_channels(dk_out, chunk, start, dk, SPEC)

        dw = own * fetch(queries, decay, SPEC)
        dw, flow = add_mix(dw, dscores, queries, decay, SPEC, True, False, flow, w)
        if SPEC.erase:
            dw, flow = add_mix(dw, doverlap, keys, decay, SPEC, True, False, flow, w)
        ddecay = decay_gradient(flow, None, 0.0, SPEC)
        sent = through_state(states[1], errors, chunk, start, SPEC) * until_end(decay, SPEC)
        dw += sent
        ddecay = decay_gradient(None, sent * fetch(w, decay, SPEC), ddecay, SPEC)
        dstrength += tl.sum(dw * fetch(keys, decay, SPEC), 0)
        if writes is None:
            dw *= weight
            if SPEC.erase:
                tl.debug_barrier()
                dw += load_channels(dk_out, chunk, start, SPEC)
        store_channels(dwrites_out, chunk, start, dw, SPEC)

        through = tl.zeros([SPEC.value_tile, SPEC.key_tile], tl.float32)
        for row in range(0, SPEC.value_dim, SPEC.value_tile):
            state = load_state(states[0], chunk, row, start, SPEC).to(tl.float32)
            through += state * load_state(states[1], chunk, row, start, SPEC)
        channels = start + tl.arange(0, SPEC.key_tile)
        kept = tl.load(across + chunk.entry * SPEC.key_dim + channels, channels < SPEC.key_dim, 0.0)
        ddecay += (tl.sum(through, 0) * kept)[:, None]
        store_channels(ddecay_out, chunk, start, ddecay, SPEC)
    if strength is not None:
        store_numbers(dstrength_out, chunk, dstrength, SPEC)


@kernel
def mean_gradients(
    inputs: tl.tuple,
    scales: tensor,
    values: tl.tuple,
    states: tl.tuple,
    outputs: tl.tuple,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
) -> None:
    """One chunk, from the state before it and the gradient of the state after it."""
    chunk = find_chunk(tl.program_id(0), cu_seqlens, sequences, length, SPEC)
    if chunk.left <= 0:
        return
    if SPEC.ahead > 0:
        for i in tl.static_range(3):
            prefetch_tokens(values[i], chunk, SPEC.value_dim, SPEC)
        prefetch_tokens(inputs[0], chunk, SPEC.key_dim, SPEC, SPEC.group)
        prefetch_tokens(inputs[1], chunk, SPEC.key_dim, SPEC, SPEC.group)
        prefetch_tokens(inputs[2], chunk, SPEC.key_dim, SPEC)
    if SPEC.ahead > 1:
        for i in tl.static_range(2):
            prefetch_entry(states[i], chunk, SPEC.key_dim * SPEC.value_dim)
    if SPEC.diagonal:
        gradients_by_channel(inputs, scales, values, states, outputs, chunk, SPEC)
    else:
        scalar_gradients(inputs, scales, values, states, outputs, chunk, SPEC)
