"""What the Gluon kernels for Hopper share: layouts, and copies and products that overlap.

Gluon places the barriers for shared memory itself. What the tensor cores read there needs a fence.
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
def matrix_at(x: tensor, DIM: constexpr, TILE: constexpr) -> tuple[tensor, tensor]:
    rows, columns = grid(TILE, TILE, coalesced(gl.num_warps(), TILE))
    return x + (rows * DIM + columns), (rows < DIM) & (columns < DIM)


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
def shared(x: tensor) -> tensor:
    return gl.allocate_shared_memory(gl.bfloat16, x.shape, OPERAND, x.to(gl.bfloat16))


@gluon.jit
def shared_parts(x: tensor) -> tuple[tensor, tensor]:
    high, low = two_parts(x)
    return shared(high), shared(low)


@gluon.jit
def turned(buffer: tensor) -> tensor:
    return buffer.permute((1, 0))


@gluon.jit
def start(total: tensor, lefts: tl.tuple, rights: tl.tuple, FRESH: constexpr = True) -> tensor:
    """Start a sum of products on the tensor cores. If FRESH, `total` gives only the layout."""
    fence_async_shared()
    for i in gl.static_range(len(lefts)):
        total = warpgroup_mma(lefts[i], rights[i], total, use_acc=i > 0 or not FRESH, is_async=True)
    return total


@gluon.jit
def finish(total: tensor, operands: tl.tuple) -> tensor:
    """Wait for what was started. Its operands must stay as they are until every warp is done."""
    total = warpgroup_mma_wait(0, (total,) + operands)[0]
    gl.thread_barrier()
    return total


@gluon.jit
def tokens_at(
    x: tensor,
    chunk: Chunk,
    start: tensor,
    HEADS: constexpr,
    SHARED_BY: constexpr,
    WIDTH: constexpr,
    TILE: constexpr,
) -> tuple[tensor, tensor]:
    """`tiles.token_tile`."""
    STORED: constexpr = HEADS // SHARED_BY
    rows, columns = grid(CHUNK, TILE, coalesced(gl.num_warps(), TILE))
    first = x + (chunk.token * STORED + chunk.head // SHARED_BY) * WIDTH + start
    return first + (rows * (STORED * WIDTH) + columns), (rows < chunk.left) & (
        columns < WIDTH - start
    )


@gluon.jit
def keys_at(
    x: tensor, chunk: Chunk, SPEC: constexpr, SHARED_BY: constexpr = 1
) -> tuple[tensor, tensor]:
    return tokens_at(x, chunk, 0, SPEC.heads, SHARED_BY, SPEC.key_dim, SPEC.key_tile)


@gluon.jit
def store_turned(where: tl.tuple, tile: tensor) -> None:
    """Store a [channels, tokens] tile in a token tensor."""
    at, mask = where
    gl.store(at, gl.convert_layout(gl.permute(tile.to(gl.bfloat16), 1, 0), at.type.layout), mask)


@gluon.jit
def copy_square(buffer: tensor, x: tensor, chunk: Chunk) -> None:
    at, mask = matrix_at(x + chunk.entry * (CHUNK * CHUNK), CHUNK, CHUNK)
    copy_in(buffer, (at, mask & (chunk.left > 0)))


@gluon.jit
def copy_table(buffer: tensor, x: tensor, chunk: Chunk, SIZE: constexpr) -> None:
    numbers = gl.arange(0, buffer.shape[0], gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    copy_in(buffer, (x + chunk.entry * SIZE + numbers, (numbers < SIZE) & (chunk.left > 0)))
