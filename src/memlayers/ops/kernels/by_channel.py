"""Kernels for decay by channel, which both passes use. All chunks run at once.

Folding the decay into q, k and w leaves the paths through the state as plain products. The paths
from token to token are apart from those, so that neither kernel spills its registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from memlayers.ops.kernels import tiling
from memlayers.ops.kernels.chunks import CHUNK, Chunk, find_chunk
from memlayers.ops.kernels.decay import (
    add_scores,
    anchor_blocks,
    decay_gradient,
    factor,
    load_steps,
    to_border,
)
from memlayers.ops.kernels.launch import Tensors
from memlayers.ops.kernels.pack import Pack
from memlayers.ops.kernels.products import add_products, diagonal_of, dot, lower, operand, two_parts
from memlayers.ops.kernels.tiles import (
    channel_row,
    kernel,
    load_channel_row,
    load_keys,
    load_numbers,
    load_state,
    load_values,
    prefetch_entry,
    prefetch_tokens,
    square_of,
    store_keys,
    store_numbers,
)
from memlayers.ops.kernels.tiling import Spec
from memlayers.ops.kernels.twist import pair_row, store_twist_gradient, torque_of, torque_through


@triton.jit
def fold_and_score(
    inputs: tl.tuple,
    across_out: tensor,
    folded: tl.tuple,
    chunk: Chunk,
    SPEC: constexpr,
    READERS: constexpr,
    Q_GROUP: constexpr = None,
) -> tuple[tensor, tensor]:
    """Store Φₜ₀q, Φₜ₀k, Φ_Ct w and Φ_C0 where asked.

    Returns qₜᵀΦₜₛwₛ and kₜᵀΦₜₛwₛ, of which the first READERS are computed.
    """
    q, k, writes, strength, log_decay, remainder = inputs
    q_out, k_out, writes_out, remainder_out = folded
    weight = load_numbers(strength, chunk, SPEC, 1.0)[:, None]
    scores = tl.zeros([CHUNK, CHUNK], tl.float32)
    overlap = tl.zeros([CHUNK, CHUNK], tl.float32)
    for start in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
        steps = load_steps(log_decay, chunk, start, SPEC)
        queries = load_keys(q, chunk, start, SPEC, SPEC.group if Q_GROUP is None else Q_GROUP)
        keys = load_keys(k, chunk, start, SPEC, SPEC.group)
        w = keys if writes is None else load_keys(writes, chunk, start, SPEC)
        if remainder is not None:
            w = w.to(tl.float32) + load_keys(remainder, chunk, start, SPEC)
        if across_out is not None:
            at, mask = channel_row(across_out, chunk, start, SPEC)
            tl.store(at, tl.exp2(tl.sum(steps, 0)), mask)
        if q_out is not None:
            since = to_border(steps, SPEC, False, True)
            store_keys(q_out, chunk, start, queries * since, SPEC)
            if k_out is not None:
                store_keys(k_out, chunk, start, keys * since, SPEC)
            sent = w * to_border(steps, SPEC, True, True) * weight
            if remainder_out is not None:
                sent, low = two_parts(sent)
                store_keys(remainder_out, chunk, start, low, SPEC)
            store_keys(writes_out, chunk, start, sent, SPEC)
        if READERS == 1:
            scores = add_scores((scores,), (queries,), w, steps, SPEC, True)[0]
        elif READERS == 2:
            scores, overlap = add_scores((scores, overlap), (queries, keys), w, steps, SPEC, True)
    return scores, overlap


@kernel
def state_gradients(
    sources: tl.tuple,
    states: tl.tuple,
    across: tensor,
    outputs: tl.tuple,
    through_out: tl.tuple,
    pairs_out: tl.tuple,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
    SYMMETRIC: constexpr,
) -> None:
    """The gradients of the folded q, k and w: dy M, −dv M and e dM. Each may overwrite the source
    of an earlier one.

    A covariance is SYMMETRIC. It decays on both sides, so that each path through it counts twice.
    """
    chunk = find_chunk(tl.program_id(0), cu_seqlens, sequences, length, SPEC)
    if chunk.left <= 0:
        return
    for i in tl.static_range(3):
        prefetch_tokens(sources[i], chunk, SPEC.value_dim, SPEC)
    for i in tl.static_range(3):
        if outputs[i] is not None:
            for start in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
                total = tl.zeros([CHUNK, SPEC.key_tile], tl.float32)
                both = tl.zeros([SPEC.key_tile, SPEC.key_tile], tl.float32)
                for row in range(0, SPEC.value_dim, SPEC.value_tile):
                    state = load_state(states[i // 2], chunk, row, start, SPEC)
                    total = dot(load_values(sources[i], chunk, row, SPEC), state, total, SPEC)
                    if i == 2:
                        before = load_state(states[0], chunk, row, start, SPEC)
                        if SYMMETRIC:
                            before *= 2 * load_channel_row(across, chunk, row, SPEC)[:, None]
                        both = add_products(both, before, state, SPEC)
                if i == 2:
                    kept = load_channel_row(across, chunk, start, SPEC)
                    at, mask = channel_row(through_out[0], chunk, start, SPEC)
                    tl.store(at, diagonal_of(both) * kept, mask)
                    if through_out[1] is not None:
                        at, mask = pair_row(through_out[1], chunk, start, SPEC)
                        kept = tl.load(pair_row(across, chunk, start, SPEC)[0], mask, other=0.0)
                        tl.store(at, torque_through(both) * kept, mask)
                    total *= 1.0 + SYMMETRIC
                store_keys(
                    outputs[i], chunk, start, -total if i == 1 and not SYMMETRIC else total, SPEC
                )
            tl.debug_barrier()
    if not SYMMETRIC:
        dscores, doverlap = pair_gradients(sources, chunk, SPEC)
        tl.store(square_of(pairs_out[0], chunk), dscores)
        if SPEC.erase:
            tl.store(square_of(pairs_out[1], chunk), lower(doverlap, -1))
        if pairs_out[2] is not None:
            store_numbers(pairs_out[2], chunk, -diagonal_of(doverlap), SPEC)


@triton.jit
def pair_gradients(values: tl.tuple, chunk: Chunk, SPEC: constexpr) -> tuple[tensor, tensor]:
    """The gradients of the scores and of the keys' overlaps, unmasked.

    The solve needs no backward of its own: the gradient of the matrix that it inverts is −dv eᵀ.
    """
    dy, dv, errors = values
    dscores = tl.zeros([CHUNK, CHUNK], tl.float32)
    doverlap = tl.zeros([CHUNK, CHUNK], tl.float32)
    for row in range(0, SPEC.value_dim, SPEC.value_tile):
        written = tl.trans(load_values(errors, chunk, row, SPEC))
        dscores = dot(load_values(dy, chunk, row, SPEC), written, dscores, SPEC)
        if SPEC.erase:
            doverlap = dot(load_values(dv, chunk, row, SPEC), written, doverlap, SPEC)
    return dscores, -doverlap


@triton.jit
def load_pairs(dpairs: tensor, chunk: Chunk, served: tensor) -> tensor:
    weights = tl.load(square_of(dpairs, chunk))
    return tl.where(served, weights, tl.zeros_like(weights))


@kernel
def unfold_gradients(
    queries: tl.tuple,
    keys: tl.tuple,
    writes: tl.tuple,
    strength: tensor,
    log_decay: tensor,
    through: tl.tuple,
    dstrength_out: tensor,
    ddecay_out: tensor,
    dtwist_out: tensor,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
    SYMMETRIC: constexpr,
) -> None:
    """From the gradients of the folded tensors and of the pairs to those of the op's arguments.

    `queries` and `keys` each hold the tensor, those two gradients, and room for the result.
    `writes` has no pairs of its own. Where w is a multiple of k, its gradient joins k's.

    A pair adds to the decay's gradient at t what it takes at s. Both ends see the same rounded
    operands, so the two cancel outside the pair's span. The readers and the writer take turns, and
    tiles are loaded again where they are next used: kept, they would spill the registers.
    """
    part = tl.program_id(0) % SPEC.key_tiles
    chunk = find_chunk(tl.program_id(0) // SPEC.key_tiles, cu_seqlens, sequences, length, SPEC)
    if chunk.left <= 0:
        return
    start = part * SPEC.key_tile
    READERS: constexpr = 1 + SPEC.erase
    readers, groups = (queries, keys), (1 if SYMMETRIC else SPEC.group, SPEC.group)
    writer, writer_group = (keys[0], SPEC.group) if writes[0] is None else (writes[0], 1)
    prefetch_tokens(writes[1], chunk, SPEC.key_dim, SPEC)
    prefetch_tokens(writer, chunk, SPEC.key_dim, SPEC, writer_group)
    for i in tl.static_range(READERS):
        prefetch_entry(readers[i][2], chunk, CHUNK * CHUNK)
    weight = load_numbers(strength, chunk, SPEC, 1.0)[:, None]
    steps = load_steps(log_decay, chunk, start, SPEC)

    flow = tl.zeros([CHUNK, SPEC.key_tile], tl.float32)
    torque = tl.zeros([CHUNK, SPEC.key_tile // 2], tl.float32)
    since, dxs = to_border(steps, SPEC, False, True), ()
    for i in tl.static_range(READERS):
        dxs = dxs + (load_keys(readers[i][1], chunk, start, SPEC) * since,)
        x = load_keys(readers[i][0], chunk, start, SPEC, groups[i])
        flow, torque = flow + x * dxs[i], torque + torque_of(x, dxs[i])
    half = tl.full([], CHUNK // 2, tl.int32)
    while half > 0:
        exponent, pairs, half = anchor_blocks(steps, half, SPEC, True)
        w = load_keys(writer, chunk, start, SPEC, writer_group)
        w, up, added = operand(w * weight * factor(-exponent), SPEC), factor(exponent), ()
        for i in tl.static_range(READERS):
            mixed = dot(load_pairs(readers[i][2], chunk, pairs), w, None, SPEC)
            x = operand(load_keys(readers[i][0], chunk, start, SPEC, groups[i]) * up, SPEC)
            flow, torque = flow + x * mixed, torque + torque_of(x, mixed)
            added = added + (dxs[i] + up * mixed,)
        dxs = added
    for i in tl.static_range(READERS):
        if readers[i][3] is not None:
            store_keys(readers[i][3], chunk, start, dxs[i], SPEC)
    tl.debug_barrier()

    dw = tl.zeros([CHUNK, SPEC.key_tile], tl.float32)
    half = tl.full([], CHUNK // 2, tl.int32)
    while half > 0:
        exponent, pairs, half = anchor_blocks(steps, half, SPEC, True)
        up, mixed = factor(exponent), tl.zeros_like(dw)
        for i in tl.static_range(READERS):
            x = operand(load_keys(readers[i][0], chunk, start, SPEC, groups[i]) * up, SPEC)
            served = load_pairs(readers[i][2], chunk, pairs)
            mixed = dot(served, x, mixed, SPEC, TURN=True)
        down = factor(-exponent)
        w = operand(load_keys(writer, chunk, start, SPEC, writer_group) * weight * down, SPEC)
        flow, torque = flow - w * mixed, torque + torque_of(w, mixed)
        dw += down * mixed
    tl.debug_barrier()
    raw = load_keys(writer, chunk, start, SPEC, writer_group)
    sent = load_keys(writes[1], chunk, start, SPEC) * to_border(steps, SPEC, True, True)
    dacross = load_channel_row(through[0], chunk, start, SPEC)
    store_keys(
        ddecay_out, chunk, start, decay_gradient(flow, sent * raw * weight, dacross, SPEC), SPEC
    )
    if dtwist_out is not None:
        at, mask = pair_row(through[1], chunk, start, SPEC)
        leaving = torque_of(raw * weight, sent)
        at_end = tl.load(at, mask, other=0.0) + tl.sum(leaving, 0)
        store_twist_gradient(dtwist_out, chunk, start, torque + leaving, at_end, SPEC)
    if writes[2] is not None:
        dw += sent
        if dstrength_out is not None:
            store_numbers(dstrength_out, chunk, tl.sum(dw * raw, 1), SPEC, part, SPEC.key_tiles)
        if writes[0] is None:
            dw *= weight
            if SPEC.erase:
                dw += load_keys(keys[3], chunk, start, SPEC)
        store_keys(writes[2], chunk, start, dw, SPEC)


def throughs(pack: Pack, spec: Spec, twisted: bool) -> Tensors:
    """Room for the paths right through each chunk: the decay's, and the twist's."""
    through = pack.per_chunk(spec.heads, spec.key_dim)
    return through, torch.empty_like(through) if twisted else None


def unfold(
    pack: Pack,
    spec: Spec,
    readers: tuple[Tensors, Tensors],
    writer: Tensors,
    strength: Tensor | None,
    log_decay: Tensor | None,
    through: Tensors,
    results: Tensors,
    symmetric: bool,
) -> Tensor | None:
    """Fill `results` with the gradients of the decay and the twist, and return the strength's."""
    spec = tiling.square(spec)
    parts = None
    if strength is not None and not symmetric:
        parts = pack.per_token(spec.heads, spec.key_tiles, dtype=torch.float32)
    args = *readers, writer, strength, log_decay, through, parts, *results
    pack.run(
        unfold_gradients,
        pack.pieces(CHUNK.value) * spec.key_tiles,
        spec,
        *args,
        SYMMETRIC=symmetric,
    )
    return None if parts is None else parts.sum(3)
