"""The mean pass, last step of the backward: from each chunk's state and its gradient to the keys.

This is for scalar decay. Where w is a multiple of k, its gradient joins k's. The work is ordered to
keep few tiles alive.
"""

import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.by_channel import pair_gradients
from memlayers.ops.kernels.chunks import CHUNK, find_chunk
from memlayers.ops.kernels.decay import (
    between,
    decay_gradient,
    load_running,
)
from memlayers.ops.kernels.products import add_products, diagonal_of, dot, lower, operand
from memlayers.ops.kernels.tiles import (
    kernel,
    load_keys,
    load_numbers,
    load_state,
    load_values,
    prefetch_tokens,
    store_keys,
    store_numbers,
)
from memlayers.ops.kernels.twist import store_twist_gradient, torque_of, torque_through


@kernel
def mean_gradients(
    inputs: tl.tuple,
    table: tensor,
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
    if SPEC.key_tiles == 2:  # with one tile nothing is left to overlap; with more it is evicted
        for i in tl.static_range(3):
            prefetch_tokens(values[i], chunk, SPEC.value_dim, SPEC)
        prefetch_tokens(inputs[0], chunk, SPEC.key_dim, SPEC, SPEC.group)
        prefetch_tokens(inputs[1], chunk, SPEC.key_dim, SPEC, SPEC.group)
        prefetch_tokens(inputs[2], chunk, SPEC.key_dim, SPEC)
    q, k, writes, strength, log_decay = inputs
    dy, dv, errors = values
    dq_out, dk_out, dwrites_out, dstrength_out, ddecay_out, dtwist_out, dstretch_out = outputs
    running, total = load_running(table, chunk)
    weight = load_numbers(strength, chunk, SPEC, 1.0)

    # Paths from token to token. A token's path to itself passes no decay: left in the decay's
    # gradient, its rounding would swamp a strong decay.
    dscores, doverlap = pair_gradients(values, chunk, SPEC)
    if dstretch_out is not None:
        store_numbers(dstretch_out, chunk, -diagonal_of(doverlap), SPEC)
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
    through = tl.zeros([SPEC.key_tile], tl.float32)
    for start in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
        dq = tl.zeros([CHUNK, SPEC.key_tile], tl.float32)
        dk = tl.zeros([CHUNK, SPEC.key_tile], tl.float32)
        dw = tl.zeros([CHUNK, SPEC.key_tile], tl.float32)
        both = tl.zeros([SPEC.key_tile, SPEC.key_tile], tl.float32)
        for row in range(0, SPEC.value_dim, SPEC.value_tile):
            state = load_state(states[0], chunk, row, start, SPEC)
            dstate = load_state(states[1], chunk, row, start, SPEC)
            dq = dot(load_values(dy, chunk, row, SPEC), state, dq, SPEC)
            dw = dot(load_values(errors, chunk, row, SPEC), dstate, dw, SPEC)
            if SPEC.erase:
                dk = dot(load_values(dv, chunk, row, SPEC), state, dk, SPEC)
            both = add_products(both, state, dstate, SPEC)
        through += diagonal_of(both)
        at_end = torque_through(both) * tl.exp2(total)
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
        if dtwist_out is not None:
            at_end += tl.sum(torque_of(w, dw), 0)
        dq = dot(dscores, w, dq * since[:, None], SPEC)
        store_keys(dq_out, chunk, start, dq, SPEC)
        torque = torque_of(queries, dq)
        if SPEC.erase and writes is None:
            dw = dot(doverlap, w, dw + dk, SPEC)
        elif SPEC.erase:
            dk = dot(doverlap, w, dk, SPEC)
            store_keys(dk_out, chunk, start, dk, SPEC)
            torque += torque_of(keys, dk)
        dw = dot(tl.trans(dscores), queries, dw, SPEC)
        if SPEC.erase:
            dw = dot(tl.trans(doverlap), keys, dw, SPEC)
        store_keys(dwrites_out, chunk, start, dw, SPEC)
        if dtwist_out is not None:
            store_twist_gradient(dtwist_out, chunk, start, torque + torque_of(w, dw), at_end, SPEC)

    if strength is not None:
        store_numbers(dstrength_out, chunk, dstrength + dsent, SPEC)
    if log_decay is not None:
        ddecay = decay_gradient(flow, dsent * weight, tl.sum(through) * tl.exp2(total), SPEC)
        store_numbers(ddecay_out, chunk, ddecay, SPEC)
