"""Which tokens a program works on. A batch is a pack of equal sequences."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels import tiling

CHUNK, SPAN = constexpr(tiling.CHUNK), constexpr(tiling.SPAN)


class Piece(NamedTuple):
    """A run of one sequence's tokens, for one head."""

    sequence: tensor
    head: tensor
    index: tensor  # among the sequence's pieces
    token: tensor  # the first, counted over the whole pack
    left: tensor  # tokens from there to the end of the sequence; negative if there is no such piece
    slot: tensor  # of the first chunk, in the buffers that hold something for every chunk


class Chunk(NamedTuple):
    head: tensor
    token: tensor
    left: tensor
    entry: tensor  # in a [slots, heads] buffer


@triton.jit
def load_border(cu_seqlens: tensor, index: tensor, length: tensor) -> tensor:
    # Clamped, so that a wrong `cu_seqlens` cannot reach outside the tensors.
    return tl.minimum(tl.maximum(tl.load(cu_seqlens + index), 0), length).to(tl.int32)


@triton.jit
def _last_sequence(
    target: tensor, size: tensor, cu_seqlens: tensor, sequences: tensor, length: tensor
) -> tensor:
    """The last whose first piece of `size` has a number up to `target`; with no size, whose first
    token has."""
    sequence, beyond = sequences * 0, sequences
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        first = load_border(cu_seqlens, middle, length)
        if size is not None:
            first = first // size + middle
        sequence = tl.where(first <= target, middle, sequence)
        beyond = tl.where(first <= target, beyond, middle)
    return sequence


@triton.jit
def _extent(sequence: tensor, cu_seqlens: tensor, length: tensor) -> tuple[tensor, tensor, tensor]:
    """A sequence's first token, its length, and its first chunk's slot."""
    if cu_seqlens is None:
        return sequence.to(tl.int64) * length, length, sequence * ((length + CHUNK - 1) // CHUNK)
    else:
        begin = load_border(cu_seqlens, sequence, length)
        count = load_border(cu_seqlens, sequence + 1, length) - begin
        return begin, count, begin // CHUNK + sequence


@triton.jit
def _piece(sequence: tensor, head: tensor, index: tensor, extent: tl.tuple, size: tensor) -> Piece:
    begin, count, slot = extent
    left = count - index * size
    left = tl.where((index == 0) | ((index > 0) & (left > 0)), left, -1)
    token = begin.to(tl.int64) + index * size
    return Piece(sequence.to(tl.int64), head, index, token, left, slot + index * (size // CHUNK))


@triton.jit
def find_piece(
    program: tensor,
    size: tensor,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
) -> Piece:
    """The piece of `size` tokens that a program works on.

    In a pack, sequence n numbers its pieces from cu_seqlens[n] // size + n. That leaves a few
    numbers unused, but needs no table, and the host knows a bound without reading the lengths.
    """
    number = program // SPEC.heads
    if cu_seqlens is None:
        pieces = tl.maximum((length + size - 1) // size, 1)
        sequence, index = number // pieces, number % pieces
        extent = _extent(sequence, cu_seqlens, length)
    else:
        sequence = _last_sequence(number, size, cu_seqlens, sequences, length)
        extent = _extent(sequence, cu_seqlens, length)
        index = number - extent[0] // size - sequence
    return _piece(sequence, program % SPEC.heads, index, extent, size)


@triton.jit
def find_cut(
    program: tensor,
    size: tensor,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
    AFTER: constexpr,
) -> Piece:
    """The piece before a border, or AFTER it. This needs no program for each uncut sequence.

    Program n looks at border n + 1. A border has the number token // size, so if there is one, the
    piece before it holds the token (n + 1) · size − 1.
    """
    token = (program // SPEC.heads + 1).to(tl.int64) * size - 1
    if cu_seqlens is None:
        sequence = (token // length).to(tl.int32)
    else:
        sequence = _last_sequence(token, None, cu_seqlens, sequences, length)
    extent = _extent(sequence, cu_seqlens, length)
    index = ((token - extent[0]) // size).to(tl.int32)
    cut = (token >= extent[0]) & (extent[1] - index * size > size)
    return _piece(sequence, program % SPEC.heads, tl.where(cut, index + AFTER, -1), extent, size)


@triton.jit
def chunk_of(piece: Piece, index: tensor, SPEC: constexpr) -> Chunk:
    entry = (piece.slot + index).to(tl.int64) * SPEC.heads + piece.head
    return Chunk(piece.head, piece.token + index * CHUNK, piece.left - index * CHUNK, entry)


@triton.jit
def chunk_ahead(piece: Piece, index: tensor, SPEC: constexpr) -> Chunk:
    """`chunk_of`, but empty if the index lies before the piece."""
    chunk = chunk_of(piece, index, SPEC)
    return Chunk(chunk.head, chunk.token, tl.where(index < 0, 0, chunk.left), chunk.entry)


@triton.jit
def find_chunk(
    program: tensor, cu_seqlens: tensor, sequences: tensor, length: tensor, SPEC: constexpr
) -> Chunk:
    return chunk_of(find_piece(program, CHUNK, cu_seqlens, sequences, length, SPEC), 0, SPEC)


@triton.jit
def find_record(
    piece: Piece,
    index: tensor,
    sequences: tensor,
    SPEC: constexpr,
    BACKWARD: constexpr,
    EDGES: constexpr,
) -> tuple[tensor, tensor]:
    """The entry of the state before a chunk, or BACKWARD of its gradient after it; and whether
    that is recorded.

    With paired chunks, the borders between spans are numbered by their token. The state that a scan
    starts from is kept, ahead of those, only if the sequences' EDGES have one that is not zero.
    """
    chunk = chunk_of(piece, index, SPEC)
    if SPEC.paired:
        edge = chunk.left <= CHUNK if BACKWARD else piece.index + index == 0
        inner = (chunk.token + BACKWARD * CHUNK) // SPAN + EDGES * sequences
        entry = tl.where(edge, piece.sequence, inner) * SPEC.heads + piece.head
        return entry, (chunk.left > 0) & tl.where(edge, EDGES != 0, index % 2 == BACKWARD)
    else:
        return chunk.entry, chunk.left > 0
