"""What the Gluon kernels for Hopper share: layouts, and copies and products that overlap.

Gluon places the barriers for shared memory itself.
A copy reads zeros where its mask is off, so a chunk that is not there is safe to ask for.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from memlayers.ops.kernels.chunks import CHUNK, Chunk
from memlayers.ops.kernels.products import two_parts
from memlayers.ops.kernels.tiles import prefetch_lines
from memlayers.ops.kernels.triangular import PANEL

OPERAND = constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
VECTOR = constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def product(warps: int, columns: int) -> gl.NVMMADistributedLayout:
    """Sixteen rows a warp. With eight warps, both halves hold all of a 64-row tile."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])


@gluon.constexpr_function
def coalesced(warps: int, columns: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 8], [256 // columns, columns // 8], [warps, 1], [1, 0])


@gluon.jit
def grid(ROWS: constexpr, COLUMNS: constexpr, LAYOUT: constexpr) -> tuple[tensor, tensor]:
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def tile_at(
    first: tensor,
    height: tensor,
    WIDTH: constexpr,
    STRIDE: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
) -> tuple[tensor, tensor]:
    """Addresses of a tile, and the mask of its first `height` rows and WIDTH columns.

    A thread's rows differ by constants. Added last, they go into the instructions, and one address
    serves them all.
    """
    AT_ONCE: constexpr = gl.num_warps() * 256 // COLUMNS
    rows, columns = grid(ROWS, COLUMNS, coalesced(gl.num_warps(), COLUMNS))
    own, further = rows & (AT_ONCE - 1), rows & -AT_ONCE
    mask = further < height - own
    if WIDTH < COLUMNS:
        mask &= columns < WIDTH
    return first + (own * STRIDE + columns) + further * STRIDE, mask


@gluon.jit
def matrix_at(x: tensor, DIM: constexpr, TILE: constexpr) -> tuple[tensor, tensor]:
    return tile_at(x, DIM, DIM, DIM, TILE, TILE)


@gluon.jit
def store_matrix(x: tensor, matrix: tensor, DIM: constexpr) -> None:
    at, mask = matrix_at(x, DIM, matrix.shape[0])
    gl.store(at, gl.convert_layout(matrix, at.type.layout), mask)


@gluon.jit
def copy_in(buffer: tensor, where: tl.tuple) -> None:
    async_copy.async_copy_global_to_shared(buffer, where[0], where[1])


@gluon.jit
def by_column(table: tensor, ROW: constexpr, LAYOUT: constexpr) -> tensor:
    return table.slice(ROW * CHUNK, CHUNK).load(gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def by_row(table: tensor, ROW: constexpr, LAYOUT: constexpr) -> tensor:
    return table.slice(ROW * CHUNK, CHUNK).load(gl.SliceLayout(1, LAYOUT))[:, None]


@gluon.jit
def last_of(table: tensor, ROW: constexpr, LAYOUT: constexpr) -> tensor:
    """A row's last number, as a [1, 1] tile."""
    return table.slice(ROW * CHUNK + CHUNK - 1, 1).load(gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def left(x: tensor, LAYOUT: constexpr, DTYPE: constexpr = gl.bfloat16) -> tensor:
    """A tile in registers as the left operand of a product in LAYOUT. No data moves."""
    return gl.convert_layout(x.to(DTYPE), gl.DotOperandLayout(0, LAYOUT, 2), assert_trivial=True)


@gluon.jit
def publish() -> None:
    """Let the tensor cores read what threads have stored in shared memory. This waits for the
    thread's stores to global memory too. What was copied in needs no such fence."""
    fence_async_shared()


@gluon.jit
def unpublished(x: tensor) -> tensor:
    return gl.allocate_shared_memory(gl.bfloat16, x.shape, OPERAND, x.to(gl.bfloat16))


@gluon.jit
def shared(x: tensor) -> tensor:
    buffer = unpublished(x)
    publish()
    return buffer


@gluon.jit
def shared_parts(x: tensor) -> tuple[tensor, tensor]:
    high, low = two_parts(x)
    return unpublished(high), shared(low)


@gluon.jit
def turned(buffer: tensor) -> tensor:
    return buffer.permute((1, 0))


@gluon.jit
def start(total: tensor, lefts: tl.tuple, rights: tl.tuple, FRESH: constexpr = True) -> tensor:
    """Start a sum of products on the tensor cores. If FRESH, `total` gives only the layout."""
    for i in gl.static_range(len(lefts)):
        total = warpgroup_mma(lefts[i], rights[i], total, use_acc=i > 0 or not FRESH, is_async=True)
    return total


@gluon.jit
def wait(totals: tl.tuple, operands: tl.tuple) -> tl.tuple:
    """Wait for what was started. Its operands must stay as they are until every warp is done."""
    return warpgroup_mma_wait(0, totals + operands)[: len(totals)]


@gluon.jit
def finish_all(totals: tl.tuple, operands: tl.tuple) -> tl.tuple:
    """`wait`, and then for the other warps."""
    totals = wait(totals, operands)
    gl.thread_barrier()
    return totals


@gluon.jit
def finish(total: tensor, operands: tl.tuple) -> tensor:
    return finish_all((total,), operands)[0]


@gluon.jit
def tokens_at(
    x: tensor,
    chunk: Chunk,
    start: tensor,
    HEADS: constexpr,
    SHARED_BY: constexpr,
    WIDTH: constexpr,
    TILE: constexpr,
    ROWS: constexpr = CHUNK,
) -> tuple[tensor, tensor]:
    """`tiles.token_tile`."""
    STORED: constexpr = HEADS // SHARED_BY
    first = x + (chunk.token * STORED + chunk.head // SHARED_BY) * WIDTH + start
    at, mask = tile_at(first, chunk.left, TILE, STORED * WIDTH, ROWS, TILE)
    if WIDTH % TILE != 0:
        mask &= grid(ROWS, TILE, constexpr(at.type.layout))[1] < WIDTH - start
    return at, mask


@gluon.jit
def prefetch_tokens(
    x: tensor,
    chunk: Chunk,
    start: tensor,
    HEADS: constexpr,
    SHARED_BY: constexpr,
    WIDTH: constexpr,
    TILE: constexpr,
) -> None:
    """Ask the cache for what `tokens_at` points at, one line of 64 channels a thread."""
    STORED: constexpr = HEADS // SHARED_BY
    rows, lines = grid(
        CHUNK, TILE // 64, gl.BlockedLayout([1, 1], [16, 2], [gl.num_warps(), 1], [1, 0])
    )
    first = x + (chunk.token * STORED + chunk.head // SHARED_BY) * WIDTH
    at = first + (rows * (STORED * WIDTH) + gl.minimum(start + lines * 64, WIDTH - 1))
    prefetch_lines(at, chunk.left - rows + 0 * lines)


@gluon.jit
def keys_at(
    x: tensor, chunk: Chunk, SPEC: constexpr, SHARED_BY: constexpr = 1, FIRST: constexpr = 0
) -> tuple[tensor, tensor]:
    return tokens_at(x, chunk, FIRST, SPEC.heads, SHARED_BY, SPEC.key_dim, SPEC.key_tile)


@gluon.jit
def store_turned(where: tl.tuple, tile: tensor) -> None:
    """Store a [channels, tokens] tile in a token tensor."""
    at, mask = where
    # `convert_layout` would do this a quarter at a time, with two barriers for each.
    buffer = gl.allocate_shared_memory(gl.bfloat16, at.shape, OPERAND)
    turned(buffer).store(tile.to(gl.bfloat16))
    gl.store(at, buffer.load(at.type.layout), mask)


@gluon.jit
def copy_square(buffer: tensor, x: tensor, chunk: Chunk) -> None:
    at, mask = matrix_at(x + chunk.entry * (CHUNK * CHUNK), CHUNK, CHUNK)
    copy_in(buffer, (at, mask & (chunk.left > 0)))


@gluon.jit
def copy_table(buffer: tensor, x: tensor, chunk: Chunk, SIZE: constexpr) -> None:
    numbers = gl.arange(0, buffer.shape[0], gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    copy_in(buffer, (x + chunk.entry * SIZE + numbers, (numbers < SIZE) & (chunk.left > 0)))


@gluon.jit
def numbers_at(
    x: tensor, chunk: Chunk, SPEC: constexpr, ROWS: constexpr, LAYOUT: constexpr
) -> tuple[tensor, tensor]:
    rows = gl.arange(0, ROWS, LAYOUT)
    return x + (chunk.token * SPEC.heads + chunk.head) + rows * SPEC.heads, rows < chunk.left


@gluon.jit
def pinned(x: tensor) -> tensor:
    """x, computed just here. The compiler would put the work off until x is used, or hoist it out
    of a loop, and either can take more registers than there are."""
    PACK: constexpr = 32 // x.dtype.primitive_bitwidth
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, PACK)


@gluon.jit
def distances(SIZE: constexpr, LAYOUT: constexpr) -> tuple[tensor, tensor]:
    """A square product's rows and columns, each less the columns that depend on the thread. So
    they compare as the true ones do, and the columns are constants that need no registers."""
    rows, columns = grid(SIZE, SIZE, LAYOUT)
    return pinned(rows) - (columns & 6), columns & ~6


@gluon.jit
def widened(x: tensor) -> tensor:
    """bfloat16 as float32, just here, and in one instruction a number."""
    code: constexpr = "{ .reg .b32 x; mov.b32 x, $2; shl.b32 $0, x, 16; and.b32 $1, x, -65536; }"
    return gl.inline_asm_elementwise(code, "=r,=r,r", [x], gl.float32, False, 2)


@gluon.jit
def packed(x: tensor, DTYPE: constexpr = gl.bfloat16) -> tensor:
    """x in 16 bits, rounded in pairs and just here.

    ptxas sees through `pinned`, and would keep x in float32 until its next use. So the result
    decides whether to signal a profiler's event, which does nothing.
    """
    code: constexpr = """{ .reg .b32 t; .reg .pred p;
        mov.b32 $0, $4; mov.b32 $1, $5; mov.b32 $2, $6; mov.b32 $3, $7;
        lop3.b32 t, $0, $1, $2, 0x69; setp.eq.b32 p, t, $3; @p pmevent 7; }"""
    registers: constexpr = "=&r,=&r,=&r,=&r,r,r,r,r"
    x = x.to(DTYPE)
    return gl.inline_asm_elementwise(code, registers, [x], x.dtype, False, 8)


@gluon.jit
def add(a: tensor, b: tensor) -> tensor:
    return a + b


@gluon.jit
def halves_of(x: tensor) -> tuple[tensor, tensor]:
    """A product's left and right columns. No data moves."""
    return gl.split(gl.permute(gl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), 0, 2, 1))


@gluon.jit
def diagonal_blocks(x: tensor, SIZE: constexpr) -> tensor:
    """The blocks along a square product's diagonal, one below the other."""
    if x.shape[1] == SIZE:
        return x
    else:
        first, second = halves_of(x)
        rows, _ = grid(x.shape[0], first.shape[1], constexpr(first.type.layout))
        return diagonal_blocks(gl.where(rows & first.shape[1] == 0, first, second), SIZE)


@gluon.jit
def diagonal_of(x: tensor) -> tensor:
    blocks = diagonal_blocks(x, 8)
    rows, columns = grid(x.shape[0], 8, constexpr(blocks.type.layout))
    return gl.sum(gl.where(rows % 8 == columns, blocks, 0.0), 1)


@gluon.jit
def panels_of(x: tensor) -> tl.tuple:
    if x.shape[1] == PANEL:
        return (x,)
    else:
        first, second = halves_of(x)
        return panels_of(first) + panels_of(second)


@gluon.jit
def side_by_side(first: tensor, second: tensor) -> tensor:
    return gl.reshape(gl.permute(gl.join(first, second), 0, 2, 1), [CHUNK, 2 * first.shape[1]])
