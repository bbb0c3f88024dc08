"""Finding, loading, storing and multiplying tiles, on the device.

Every token tensor is contiguous, [tokens, heads, width]. A batch is a pack of equal sequences.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels import tiling

CHUNK = constexpr(tiling.CHUNK)
TABLE_ROWS = constexpr(tiling.TABLE_ROWS)
INTERPRETED = constexpr(triton.knobs.runtime.interpret)
# Six bfloat16 products match float32. The interpreter knows no such mode, and is exact anyway.
FLOAT32_PRODUCT = constexpr("ieee" if INTERPRETED else "bf16x6")

# Sizes that change from call to call must not make Triton compile again.
SIZES = ["sequences", "length", "piece_size", "attempt"]
kernel = triton.jit(do_not_specialize=SIZES)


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
        sequence = number // pieces
        index = number % pieces
        begin = sequence.to(tl.int64) * length
        count = length
        slot = sequence * ((length + CHUNK - 1) // CHUNK)
    else:
        sequence = number * 0
        beyond = sequences
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            reached = load_border(cu_seqlens, middle, length) // size + middle <= number
            sequence = tl.where(reached, middle, sequence)
            beyond = tl.where(reached, beyond, middle)
        begin = load_border(cu_seqlens, sequence, length)
        count = load_border(cu_seqlens, sequence + 1, length) - begin
        index = number - begin // size - sequence
        slot = begin // CHUNK + sequence
    left = count - index * size
    left = tl.where((index == 0) | ((index > 0) & (left > 0)), left, -1)
    token = begin.to(tl.int64) + index * size
    slot += index * (size // CHUNK)
    return Piece(sequence.to(tl.int64), program % SPEC.heads, index, token, left, slot)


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
def token_tile(
    x: tensor,
    chunk: Chunk,
    start: tensor,
    HEADS: constexpr,
    shared_by: tensor,
    WIDTH: constexpr,
    TILE: constexpr,
) -> tuple[tensor, tensor]:
    """Addresses and mask of a chunk's channels from `start`, [CHUNK, TILE]."""
    stored = HEADS // shared_by
    rows = tl.arange(0, CHUNK)[:, None]
    columns = start + tl.arange(0, TILE)[None, :]
    mask = rows < chunk.left
    if WIDTH % TILE != 0:
        mask = mask & (columns < WIDTH)
    first = x + (chunk.token * stored + chunk.head // shared_by) * WIDTH
    return first + (rows * (stored * WIDTH) + columns), mask


@triton.jit
def load_keys(
    x: tensor, chunk: Chunk, start: tensor, SPEC: constexpr, shared_by: tensor = 1
) -> tensor:
    """A tile of any tensor that lives in key space."""
    at, mask = token_tile(x, chunk, start, SPEC.heads, shared_by, SPEC.key_dim, SPEC.key_tile)
    return tl.load(at, mask, other=0.0)


@triton.jit
def store_keys(x: tensor, chunk: Chunk, start: tensor, tile: tensor, SPEC: constexpr) -> None:
    at, mask = token_tile(x, chunk, start, SPEC.heads, 1, SPEC.key_dim, SPEC.key_tile)
    tl.store(at, tile, mask)


@triton.jit
def load_channels(
    x: tensor, chunk: Chunk, start: tensor, SPEC: constexpr, shared_by: tensor = 1
) -> tensor:
    """`load_keys`, transposed to [channels, tokens]."""
    return tl.trans(load_keys(x, chunk, start, SPEC, shared_by))


@triton.jit
def store_channels(x: tensor, chunk: Chunk, start: tensor, tile: tensor, SPEC: constexpr) -> None:
    store_keys(x, chunk, start, transposed(tile, x), SPEC)


@triton.jit
def load_values(x: tensor, chunk: Chunk, start: tensor, SPEC: constexpr) -> tensor:
    """A tile of any tensor that lives in value space."""
    at, mask = token_tile(x, chunk, start, SPEC.heads, 1, SPEC.value_dim, SPEC.value_tile)
    return tl.load(at, mask, other=0.0)


@triton.jit
def store_values(x: tensor, chunk: Chunk, start: tensor, tile: tensor, SPEC: constexpr) -> None:
    at, mask = token_tile(x, chunk, start, SPEC.heads, 1, SPEC.value_dim, SPEC.value_tile)
    tl.store(at, tile, mask)


@triton.jit
def transposed(tile: tensor, out: tensor) -> tensor:
    """Round for `out` first, so that fewer bytes pass through shared memory."""
    return tl.trans(tile.to(out.dtype.element_ty))


@triton.jit
def load_numbers(x: tensor, chunk: Chunk, SPEC: constexpr, PADDING: constexpr = 0.0) -> tensor:
    """One number a token, as float32 [CHUNK]. A missing tensor is all padding."""
    if x is None:
        return tl.full([CHUNK], PADDING, tl.float32)
    else:
        rows = tl.arange(0, CHUNK)
        at = x + (chunk.token * SPEC.heads + chunk.head) + rows * SPEC.heads
        return tl.load(at, rows < chunk.left, other=PADDING).to(tl.float32)


@triton.jit
def store_numbers(
    x: tensor,
    chunk: Chunk,
    numbers: tensor,
    SPEC: constexpr,
    part: tensor = 0,
    PARTS: constexpr = 1,
) -> None:
    """Store one number a token; or one of the PARTS that the host will add up."""
    rows = tl.arange(0, CHUNK)
    first = x + (chunk.token * SPEC.heads + chunk.head) * PARTS + part
    tl.store(first + rows * (SPEC.heads * PARTS), numbers, rows < chunk.left)


@triton.jit
def table_row(table: tensor, chunk: Chunk, ROW: constexpr) -> tensor:
    """Address of one row of a chunk's table, which holds a few numbers for each token.

    A row loads straight into whichever layout needs it, where a computed vector would have to
    pass through shared memory.
    """
    return table + (chunk.entry * TABLE_ROWS + ROW) * CHUNK


@triton.jit
def load_row(table: tensor, chunk: Chunk, ROW: constexpr) -> tensor:
    return tl.load(table_row(table, chunk, ROW) + tl.arange(0, CHUNK))


@triton.jit
def store_row(table: tensor, chunk: Chunk, ROW: constexpr, numbers: tensor) -> None:
    tl.store(table_row(table, chunk, ROW) + tl.arange(0, CHUNK), numbers)


@triton.jit
def prefetch(x: tensor, start: tensor, rows: tensor, stride: tensor, WIDTH: constexpr) -> None:
    """Ask the cache for up to CHUNK rows that will be loaded later. This takes no registers."""
    if x is not None and not INTERPRETED:
        LINE: constexpr = 1024 // x.dtype.element_ty.primitive_bitwidth
        LINES: constexpr = triton.next_power_of_2((WIDTH + LINE - 1) // LINE)
        line = tl.arange(0, CHUNK * LINES)
        row, column = line // LINES, tl.minimum(line % LINES * LINE, WIDTH - 1)
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.u32 $0, 0; }",
            "=r,l,r",
            [x + start + (row * stride + column), rows - row],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def prefetch_tokens(
    x: tensor, chunk: Chunk, WIDTH: constexpr, SPEC: constexpr, shared_by: tensor = 1
) -> None:
    stored = SPEC.heads // shared_by
    start = (chunk.token * stored + chunk.head // shared_by) * WIDTH
    prefetch(x, start, chunk.left, stored * WIDTH, WIDTH)


@triton.jit
def prefetch_entry(x: tensor, chunk: Chunk, SIZE: constexpr) -> None:
    """Prefetch what a per-chunk buffer holds for a chunk."""
    WIDTH: constexpr = max(SIZE // CHUNK, 32)
    prefetch(x, chunk.entry * SIZE, tl.where(chunk.left > 0, SIZE // WIDTH, 0), WIDTH, WIDTH)


@triton.jit
def square_of(x: tensor, chunk: Chunk) -> tensor:
    """Addresses of a chunk's token-by-token matrix."""
    tokens = tl.arange(0, CHUNK)
    return x + chunk.entry * (CHUNK * CHUNK) + (tokens[:, None] * CHUNK + tokens[None, :])


@triton.jit
def matrix_tile(
    x: tensor,
    entry: tensor,
    row: tensor,
    column: tensor,
    HEIGHT: constexpr,
    WIDTH: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
) -> tuple[tensor, tensor]:
    """Addresses and mask of a [ROWS, COLUMNS] tile of x[entry], which is [HEIGHT, WIDTH]."""
    rows = row + tl.arange(0, ROWS)[:, None]
    columns = column + tl.arange(0, COLUMNS)[None, :]
    if HEIGHT % ROWS == 0 and WIDTH % COLUMNS == 0:
        mask = tl.full([ROWS, COLUMNS], 1, tl.int1)
    else:
        mask = (rows < HEIGHT) & (columns < WIDTH)
    return x + entry * (HEIGHT * WIDTH) + (rows * WIDTH + columns), mask


@triton.jit
def channel_row(x: tensor, chunk: Chunk, start: tensor, SPEC: constexpr) -> tuple[tensor, tensor]:
    """Addresses and mask of a tile of a buffer that holds one number a channel for each chunk."""
    channels = start + tl.arange(0, SPEC.key_tile)
    return x + chunk.entry * SPEC.key_dim + channels, channels < SPEC.key_dim


@triton.jit
def load_channel_row(x: tensor, chunk: Chunk, start: tensor, SPEC: constexpr) -> tensor:
    at, mask = channel_row(x, chunk, start, SPEC)
    return tl.load(at, mask, other=0.0)


@triton.jit
def state_tile(
    x: tensor, entry: tensor, row: tensor, column: tensor, HEIGHT: constexpr, SPEC: constexpr
) -> tuple[tensor, tensor]:
    """A tile of a state as the kernels hold it, [values, keys]."""
    return matrix_tile(x, entry, row, column, HEIGHT, SPEC.key_dim, SPEC.value_tile, SPEC.key_tile)


@triton.jit
def load_state(
    history: tensor, chunk: Chunk, row: tensor, start: tensor, SPEC: constexpr
) -> tensor:
    at, mask = state_tile(history, chunk.entry, row, start, SPEC.value_dim, SPEC)
    return tl.load(at, mask, other=0.0)


@triton.jit
def load_matrix(x: tensor, entry: tensor, row: tensor, column: tensor, SPEC: constexpr) -> tensor:
    """A tile of a key-by-key matrix."""
    DIM: constexpr = SPEC.key_dim
    at, mask = matrix_tile(x, entry, row, column, DIM, DIM, SPEC.key_tile, SPEC.key_tile)
    return tl.load(at, mask, other=0.0)


@triton.jit
def store_matrix(
    x: tensor, entry: tensor, row: tensor, column: tensor, tile: tensor, SPEC: constexpr
) -> None:
    DIM: constexpr = SPEC.key_dim
    at, mask = matrix_tile(x, entry, row, column, DIM, DIM, SPEC.key_tile, SPEC.key_tile)
    tl.store(at, tile, mask)


@triton.jit
def lower(x: tensor, DIAGONAL: constexpr = 0) -> tensor:
    """Zero all above a diagonal, like `torch.tril`."""
    index = tl.arange(0, x.shape[0])
    return tl.where(index[:, None] + DIAGONAL >= index[None, :], x, 0.0)


@triton.jit
def with_diagonal(x: tensor, diagonal: tensor) -> tensor:
    index = tl.arange(0, x.shape[0])
    return tl.where(index[:, None] == index[None, :], diagonal, x)


@triton.jit
def diagonal_of(x: tensor) -> tensor:
    return tl.sum(with_diagonal(tl.zeros_like(x), x), 1)


@triton.jit
def operand(x: tensor, SPEC: constexpr) -> tensor:
    """Round as `dot` does. float16 inputs take bfloat16 too: a state can outgrow their range."""
    return x.to(tl.float32 if SPEC.float32 else tl.bfloat16)


@triton.jit
def two_parts(x: tensor) -> tuple[tensor, tensor]:
    """Two bfloat16 tiles whose sum holds 16 bits of x."""
    # Rounded by hand: a conversion whose result is read back takes a unit that is 8 times slower.
    x = x.to(tl.float32)
    high = ((x.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), (x - high).to(tl.bfloat16)


@triton.jit
def dot(
    a: tensor,
    b: tensor,
    total: tensor,
    SPEC: constexpr,
    SPLIT: constexpr = False,
    TURN: constexpr = False,
) -> tensor:
    """total + a b, where `total` may be None.

    SPLIT takes each operand that bfloat16 cannot hold as two parts. TURN transposes `a` after it has
    been rounded, when the tensor cores can do that for nothing.
    """
    if SPEC.float32:
        a = tl.trans(a) if TURN else a
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision=FLOAT32_PRODUCT)
    else:
        SPLIT_A: constexpr = SPLIT and a.dtype != tl.bfloat16
        SPLIT_B: constexpr = SPLIT and b.dtype != tl.bfloat16
        if SPLIT_B:
            b, b_low = two_parts(b)
        b = b.to(tl.bfloat16)
        if SPLIT_A:
            a, a_low = two_parts(a)
            total = tl.dot(tl.trans(a_low) if TURN else a_low, b, total)
        a = tl.trans(a.to(tl.bfloat16)) if TURN else a.to(tl.bfloat16)
        if SPLIT_B:
            total = tl.dot(a, b_low, total)
        return tl.dot(a, b, total)


@triton.jit
def add_products(total: tensor, a: tensor, b: tensor, SPEC: constexpr) -> tensor:
    """Add the column sums of a ∘ b to the diagonal of `total`.

    Multiplying the elements would be simpler, and wrong on Hopper: if a pipelined loop feeds a load
    both to `dot` and to other work, Triton 3.6 gives it one buffer too few and overwrites it in use.
    """
    return dot(a, b, total, SPEC, TURN=True)
