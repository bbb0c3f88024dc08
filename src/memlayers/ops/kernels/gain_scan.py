"""The gain pass, second step: carry the covariance P through the chunks, or its gradient Λ back.

A filter forgets where it started, and that lets the pieces of a long sequence run at once:

0. Every piece runs from a guess, and leaves its last matrix at the next border.
1. Every piece but the first runs again from there, and leaves a second matrix at the next border.
2. One program walks the borders. Where the two matrices agree to rounding, the piece that follows
   started right. Where they do not, it runs that piece again.

Each attempt makes one more piece exact, so a filter that never forgets takes no longer than it
would have in one piece.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.chunks import CHUNK, Chunk, Piece, chunk_ahead, chunk_of, find_piece
from memlayers.ops.kernels.gain_steps import publish, step_backward, step_forward
from memlayers.ops.kernels.tiles import (
    TABLE_ROWS,
    kernel,
    load_matrix,
    prefetch_entry,
    prefetch_tokens,
    store_matrix,
)


@triton.jit
def differ(a: tensor, b: tensor, block: tensor, SPEC: constexpr, BACKWARD: constexpr) -> tensor:
    """Whether two matrices are further apart than one rounding of the products' operands."""
    ROUNDING: constexpr = (
        (1e-6 if BACKWARD else 2e-7) if SPEC.float32 else (2e-3 if BACKWARD else 4e-6)
    )
    excess = block * 0.0
    for start in range(0, SPEC.key_dim * SPEC.key_dim, block.numel):
        at = start + block
        x = tl.load(a + at, at < SPEC.key_dim * SPEC.key_dim, other=0.0)
        y = tl.load(b + at, at < SPEC.key_dim * SPEC.key_dim, other=0.0)
        excess += tl.abs(x - y) - ROUNDING * tl.abs(y)
    return ~(tl.sum(excess, 0) <= 0)


@triton.jit
def prefetch_step(
    k: tensor,
    decays: tl.tuple,
    tensors: tl.tuple,
    chunk: Chunk,
    SPEC: constexpr,
    BACKWARD: constexpr,
) -> None:
    prefetch_tokens(k, chunk, SPEC.key_dim, SPEC, SPEC.group)
    prefetch_entry(decays[1], chunk, TABLE_ROWS * CHUNK)
    if SPEC.diagonal:
        prefetch_tokens(decays[0], chunk, SPEC.key_dim, SPEC)
        prefetch_entry(decays[2], chunk, SPEC.key_dim)
    if BACKWARD:
        prefetch_tokens(tensors[0], chunk, SPEC.key_dim, SPEC)
        prefetch_tokens(tensors[1], chunk, SPEC.key_dim, SPEC)
        prefetch_entry(tensors[2], chunk, CHUNK * CHUNK)
        prefetch_tokens(tensors[3], chunk, 1, SPEC)
    else:
        prefetch_tokens(tensors[0], chunk, SPEC.key_dim, SPEC)


@triton.jit
def indices() -> tensor:
    return tl.arange(0, 4096)


@triton.jit
def run_piece(
    source: tensor,
    target: tensor,
    stash: tensor,
    k: tensor,
    decays: tl.tuple,
    tensors: tl.tuple,
    history_out: tensor,
    piece: Piece,
    chunks: tensor,
    SPEC: constexpr,
    BACKWARD: constexpr,
) -> None:
    """Take the matrix at `source` through a piece's chunks, and leave it at `target`."""
    if SPEC.key_tiles == 1:
        held = load_matrix(source, 0, 0, 0, SPEC)
    else:
        held = 0.0
        for row in range(0, SPEC.key_dim, SPEC.key_tile):
            for column in range(0, SPEC.key_dim, SPEC.key_tile):
                store_matrix(
                    target, 0, row, column, load_matrix(source, 0, row, column, SPEC), SPEC
                )
        publish(SPEC)
    for step in tl.range(chunks, disable_licm=True):
        index = chunks - 1 - step if BACKWARD else step
        ahead = chunk_ahead(piece, index - 1 if BACKWARD else index + 1, SPEC)
        prefetch_step(k, decays, tensors, ahead, SPEC, BACKWARD)
        chunk = chunk_of(piece, index, SPEC)
        if BACKWARD:
            held = step_backward(held, target, stash, k, decays, tensors, history_out, chunk, SPEC)
        else:
            held = step_forward(held, target, stash, k, decays, tensors, history_out, chunk, SPEC)
    if SPEC.key_tiles == 1:
        store_matrix(target, 0, 0, 0, held, SPEC)


@kernel
def gain_scan(
    k: tensor,
    decays: tl.tuple,
    tensors: tl.tuple,
    history_out: tensor,
    initial: tensor,
    sequence_stride: tl.int64,
    head_stride: tl.int64,
    final_out: tensor,
    borders: tensor,
    stash: tensor,
    attempt: tensor,
    piece_size: tensor,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
    BACKWARD: constexpr,
    RUN_PIECE: constexpr,
    INDICES: constexpr,
) -> None:
    """One attempt at one piece. `borders` has room for two matrices at each border.

    This compiles as Triton and as Gluon. RUN_PIECE and INDICES are `run_piece` and `indices` in
    that language.
    """
    MATRIX: constexpr = SPEC.key_dim * SPEC.key_dim
    own = find_piece(tl.program_id(0), piece_size, cu_seqlens, sequences, length, SPEC)
    following = tl.maximum(own.left - 1, 0) // piece_size
    before, after = (following, own.index) if BACKWARD else (own.index, following)
    if attempt == 0:
        turns = ((before == 0) | (after > 0)).to(tl.int32)
    elif attempt == 1:
        turns = (before > 0).to(tl.int32)
    else:
        turns = tl.where(before == 2, after + 1, 0)
    if own.left < 0:
        return
    initial += own.sequence * sequence_stride + own.head * head_stride
    if SPEC.key_tiles > 1:
        stash += tl.program_id(0).to(tl.int64) * (SPEC.key_rows * CHUNK)

    for turn in tl.range(turns, disable_licm=True):
        shift = (-turn if BACKWARD else turn) * piece_size
        token, left = own.token + shift, own.left - shift
        piece = Piece(own.sequence, own.head, own.index, token, left, own.slot + shift // CHUNK)
        incoming = (token // piece_size + BACKWARD) * SPEC.heads + own.head
        outgoing = incoming + (-SPEC.heads if BACKWARD else SPEC.heads)
        source = initial
        if attempt > 0:
            source = borders + (2 * incoming + attempt - 1) * MATRIX
        target = borders + (2 * outgoing + tl.minimum(attempt, 1)) * MATRIX
        if turn == after:
            target = final_out + (own.sequence * SPEC.heads + own.head) * MATRIX
        needed = attempt < 2
        if attempt == 2:
            tl.debug_barrier()
            needed = differ(source - MATRIX, source, INDICES(), SPEC, BACKWARD)
        if needed:
            chunks = tl.cdiv(tl.minimum(left, piece_size), CHUNK)
            RUN_PIECE(
                source,
                target,
                stash,
                k,
                decays,
                tensors,
                history_out,
                piece,
                chunks,
                SPEC,
                BACKWARD,
            )
