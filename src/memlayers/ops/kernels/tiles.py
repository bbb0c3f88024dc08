"""Loading, storing and prefetching tiles, on the device.

Every token tensor is contiguous, [tokens, heads, width].
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels import tiling
from memlayers.ops.kernels.chunks import CHUNK, Chunk

TABLE_ROWS = constexpr(tiling.TABLE_ROWS)
INTERPRETED = constexpr(triton.knobs.runtime.interpret)

# Sizes that change from call to call must not make Triton compile again.
SIZES = ["sequences", "length", "piece_size", "attempt", "steps", "period"]
kernel = triton.jit(do_not_specialize=SIZES)


@triton.jit
def only_if(condition: tensor, mask: tensor) -> tensor:
    """`condition & mask`, which Triton 3.9's interpreter gives the wrong type."""
    return mask.to(tl.int32) * condition.to(tl.int32) != 0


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
        prefetch_lines(x + start + (row * stride + column), rows - row)


@triton.jit
def prefetch_lines(at: tensor, wanted: tensor) -> None:
    """Prefetch each address where `wanted` is positive."""
    code: constexpr = (
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.u32 $0, 0; }"
    )
    tl.inline_asm_elementwise(code, "=r,l,r", [at, wanted], tl.int32, is_pure=False, pack=1)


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
