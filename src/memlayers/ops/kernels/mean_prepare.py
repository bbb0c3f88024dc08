"""The mean pass, first step: all that a chunk can work out without knowing the state."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.by_channel import fold_and_score
from memlayers.ops.kernels.chunks import CHUNK, Chunk, Piece, chunk_of, find_piece
from memlayers.ops.kernels.decay import (
    RUNNING,
    between,
    running_decay,
)
from memlayers.ops.kernels.forgetting import far_border
from memlayers.ops.kernels.products import dot, lower
from memlayers.ops.kernels.tiles import (
    kernel,
    load_channels,
    load_keys,
    load_numbers,
    prefetch_tokens,
    square_of,
    store_row,
)
from memlayers.ops.kernels.triangular import fit_rows, invert_unit_lower, solve_dot

# Rows of the table for scalar decay: a token's scale when it reads the incoming state, and when it
# writes to the outgoing one.
READ, WRITE = constexpr(1), constexpr(2)


@triton.jit
def scalar_pairs(
    inputs: tl.tuple, table: tensor, chunk: Chunk, SPEC: constexpr
) -> tuple[tensor, tensor]:
    q, k, writes, strength, log_decay, remainder = inputs
    weight = load_numbers(strength, chunk, SPEC, 1.0)
    steps = load_numbers(log_decay, chunk, SPEC)
    scores = tl.zeros([CHUNK, CHUNK], tl.float32)
    overlap = tl.zeros([CHUNK, CHUNK], tl.float32)
    for start in range(0, SPEC.key_dim, SPEC.key_tile):
        keys = load_keys(k, chunk, start, SPEC, SPEC.group)
        w = keys if writes is None else load_keys(writes, chunk, start, SPEC)
        queries = load_keys(q, chunk, start, SPEC, SPEC.group)
        if remainder is not None:
            low = load_channels(remainder, chunk, start, SPEC)
            scores, overlap = dot(queries, low, scores, SPEC), dot(keys, low, overlap, SPEC)
        scores = dot(queries, tl.trans(w), scores, SPEC)
        overlap = dot(keys, tl.trans(w), overlap, SPEC)
    running, total = running_decay(steps)
    store_row(table, chunk, RUNNING, running)
    store_row(table, chunk, READ, tl.exp2(running))
    store_row(table, chunk, WRITE, tl.exp2(total - running) * weight)
    pair_weight = between(running) * weight[None, :]
    return scores * pair_weight, overlap * pair_weight


@kernel
def mean_prepare(
    inputs: tl.tuple,
    scores_out: tensor,
    solves: tensor,
    scales_out: tensor,
    folded: tl.tuple,
    skipped: tensor,
    piece_size: tensor,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
    SOLVING: constexpr,
) -> None:
    """Store the solve (I + strictly lower kₜᵀΦₜₛwₛ)⁻¹, the scores qₜᵀΦₜₛwₛ times it, and decays.

    Scalar decay is stored as a table. Decay by channel is `folded` into copies of q, k and w, and
    the scales are then the state's own decay. Given what is `skipped`, this prepares only the
    chunks that summaries need.
    """
    own = find_piece(tl.program_id(0), CHUNK, cu_seqlens, sequences, length, SPEC)
    chunk = chunk_of(own, 0, SPEC)
    needed = chunk.left > 0
    if skipped is not None:
        before = own.index * CHUNK % piece_size
        piece = Piece(
            own.sequence, own.head, own.index, own.token - before, own.left + before, own.slot
        )
        needed &= piece.left > piece_size
        needed &= before >= CHUNK * tl.load(
            skipped + far_border(piece, piece_size, SPEC, False), needed, other=0
        )
    if not needed:
        return
    if SPEC.diagonal:
        prefetch_tokens(inputs[0], chunk, SPEC.key_dim, SPEC, SPEC.group)
        prefetch_tokens(inputs[1], chunk, SPEC.key_dim, SPEC, SPEC.group)
        prefetch_tokens(inputs[2], chunk, SPEC.key_dim, SPEC)
        prefetch_tokens(inputs[4], chunk, SPEC.key_dim, SPEC)
        scores, overlap = fold_and_score(inputs, scales_out, folded, chunk, SPEC, 1 + SOLVING)
        weight = load_numbers(inputs[3], chunk, SPEC, 1.0)[None, :]
        scores, overlap = scores * weight, overlap * weight
    else:
        scores, overlap = scalar_pairs(inputs, scales_out, chunk, SPEC)
    if SPEC.erase:
        scores, scale = fit_rows(scores, SPEC)
        if SOLVING:
            solve = invert_unit_lower(lower(overlap, -1), SPEC)
            tl.store(square_of(solves, chunk), solve)
        else:
            solve = tl.load(square_of(solves, chunk))
        scores = solve_dot(scores, solve, SPEC) * scale
    tl.store(square_of(scores_out, chunk), scores)
