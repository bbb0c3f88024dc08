"""`mean_prepare` for Hopper, in Gluon: bfloat16 inputs, and a decay for each channel.

A thread holds eight tokens in a row, so running sums are mostly its own additions. The portable
kernel cannot choose that, and takes them to the tensor cores and back.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from memlayers.ops.kernels.chunks import CHUNK, Chunk, find_chunk
from memlayers.ops.kernels.decay import LARGEST_EXPONENT, LOG2_E, factor, floored
from memlayers.ops.kernels.gluon_tiles import (
    OPERAND,
    add,
    copy_square,
    finish,
    grid,
    numbers_at,
    prefetch_tokens,
    shared,
    start,
    store_matrix,
    turned,
    widened,
)
from memlayers.ops.kernels.mean_hopper import NARROW, fit_rows
from memlayers.ops.kernels.mean_hopper_fused import invert, keep_square
from memlayers.ops.kernels.products import two_parts
from memlayers.ops.kernels.tiles import SIZES

TILE = constexpr(64)
RUNS = constexpr(gl.BlockedLayout([8, 4], [2, 16], [4, 1], [1, 0]))


@gluon.jit
def runs_at(
    x: tensor, chunk: Chunk, first: tensor, SPEC: constexpr, SHARED_BY: constexpr = 1
) -> tuple[tensor, tensor]:
    """`gluon_tiles.tokens_at`, in this file's layout."""
    STRIDE: constexpr = SPEC.heads // SHARED_BY * SPEC.key_dim
    rows, columns = grid(CHUNK, TILE, RUNS)
    x += chunk.token * STRIDE + (chunk.head // SHARED_BY * SPEC.key_dim + first)
    mask = rows & 7 < chunk.left - (rows & -8)
    if SPEC.key_dim % TILE != 0:
        mask &= columns < SPEC.key_dim - first
    return x + ((rows & -8) * STRIDE + columns) + (rows & 7) * STRIDE, mask


@gluon.jit
def load_runs(
    x: tensor, chunk: Chunk, first: tensor, SPEC: constexpr, SHARED_BY: constexpr = 1
) -> tensor:
    at, mask = runs_at(x, chunk, first, SPEC, SHARED_BY)
    return gl.load(at, mask, 0.0)


@gluon.jit
def store_runs(x: tensor, chunk: Chunk, first: tensor, tile: tensor, SPEC: constexpr) -> None:
    at, mask = runs_at(x, chunk, first, SPEC)
    gl.store(at, tile.to(gl.bfloat16), mask)


@gluon.jit
def row_of_each_block(x: tensor, SIZE: constexpr, ROW: constexpr) -> tensor:
    """Every row of x as the ROW of its block of SIZE rows."""
    rows, _ = grid(CHUNK, TILE, RUNS)
    blocks = gl.reshape(gl.where(rows % SIZE == ROW, x, 0.0), [CHUNK // SIZE, SIZE, TILE])
    picked = gl.sum(blocks, 1)[:, None, :].broadcast_to(blocks.shape)
    return gl.convert_layout(gl.reshape(picked, [CHUNK, TILE]), RUNS, True)


@gluon.jit
def add_scores(
    totals: tl.tuple, readers: tl.tuple, writer: tl.tuple, running: tensor, HALF: constexpr
) -> tl.tuple:
    """`decay.add_scores`, from the blocks of 2 · HALF tokens down. `writer` has w in parts."""
    exponent = running - row_of_each_block(running, 2 * HALF, HALF - 1)
    whole = gl.max(gl.max(gl.abs(exponent), 0), 0) <= LARGEST_EXPONENT if HALF > 1 else True
    earlier = shared(sum_of(writer) * factor(-exponent))
    up = factor(exponent)
    t, s = grid(CHUNK, CHUNK, NARROW)
    first = t & -(2 * HALF)
    served = (s - first).to(gl.uint32) < gl.where(whole, t - first + 1, t & HALF).to(gl.uint32)
    added = ()
    for i in gl.static_range(len(totals)):
        later = shared(widened(readers[i]) * up)
        scores = finish(
            start(gl.zeros_like(totals[i]), (later,), (turned(earlier),)), (later, earlier)
        )
        added = added + (totals[i] + gl.where(served, scores, 0.0),)
    if HALF > 1 and not whole:
        added = add_scores(added, readers, writer, running, HALF // 2)
    return added


@gluon.jit
def sum_of(parts: tl.tuple) -> tensor:
    return widened(parts[0]) + widened(parts[1]) if len(parts) == 2 else widened(parts[0])


@gluon.jit
def load_weights(strength: tensor, chunk: Chunk, SPEC: constexpr, LAYOUT: constexpr) -> tensor:
    at, mask = numbers_at(strength, chunk, SPEC, CHUNK, LAYOUT)
    return gl.load(at, mask, 1.0).to(gl.float32)


@gluon.jit(do_not_specialize=SIZES)
def mean_prepare(
    inputs: tl.tuple,
    scores_out: tensor,
    solves: tensor,
    across_out: tensor,
    folded: tl.tuple,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
    SOLVING: constexpr,
) -> None:
    q, k, writes, strength, log_decay, remainder = inputs
    chunk = find_chunk(gl.program_id(0), cu_seqlens, sequences, length, SPEC)
    if chunk.left <= 0:
        return
    solve = gl.allocate_shared_memory(gl.float16, [CHUNK, CHUNK], OPERAND)
    if SPEC.erase and not SOLVING:
        copy_square(solve, solves, chunk)
        async_copy.commit_group()
    totals = (gl.zeros([CHUNK, CHUNK], gl.float32, NARROW),)
    if SOLVING:
        totals = totals + totals
    for first in tl.range(0, SPEC.key_dim, TILE, disable_licm=True):
        steps = load_runs(log_decay, chunk, first, SPEC)
        readers = (
            load_runs(q, chunk, first, SPEC, SPEC.group),
            load_runs(k, chunk, first, SPEC, SPEC.group),
        )
        writer = (readers[1] if writes is None else load_runs(writes, chunk, first, SPEC),)
        if remainder is not None:
            writer = writer + (load_runs(remainder, chunk, first, SPEC),)
        if first + TILE < SPEC.key_dim:
            for i in gl.static_range(6):
                if inputs[i] is not None and i != 3:
                    prefetch_tokens(
                        inputs[i],
                        chunk,
                        first + TILE,
                        SPEC.heads,
                        SPEC.group if i < 2 else 1,
                        SPEC.key_dim,
                        128 if i == 4 else 64,
                    )

        running = gl.associative_scan(floored(steps.to(gl.float32) * LOG2_E), 0, add)
        total = row_of_each_block(running, CHUNK, CHUNK - 1)
        rows, columns = grid(CHUNK, TILE, RUNS)
        at = across_out + (chunk.entry * SPEC.key_dim + first) + (columns + 0 * rows)
        gl.store(at, gl.exp2(total), (rows == 0) & (columns < SPEC.key_dim - first))
        for i in gl.static_range(1 + SPEC.erase):
            store_runs(folded[i], chunk, first, widened(readers[i]) * gl.exp2(running), SPEC)
        sent = sum_of(writer) * gl.exp2(total - running)
        if strength is not None:
            sent *= load_weights(strength, chunk, SPEC, gl.SliceLayout(1, RUNS))[:, None]
        if SPEC.erase:
            sent, low = two_parts(sent)
            store_runs(folded[3], chunk, first, low, SPEC)
        store_runs(folded[2], chunk, first, sent, SPEC)
        totals = add_scores(totals, readers, writer, running, CHUNK // 2)

    weight = 1.0
    if strength is not None:
        weight = load_weights(strength, chunk, SPEC, gl.SliceLayout(0, NARROW))[None, :]
    scores = totals[0] * weight
    if SPEC.erase:
        fitted, largest = fit_rows(scores)
        if SOLVING:
            invert(
                totals[1] * -weight,  # type: ignore[misc]
                gl.allocate_shared_memory(gl.float16, [CHUNK, CHUNK], OPERAND),
                solve,
            )
            keep_square(solves, solve, chunk, True)
        async_copy.wait_group(0)
        scores = finish(start(scores, (fitted,), (solve,)), (fitted, solve)) * largest
    store_matrix(scores_out + chunk.entry * (CHUNK * CHUNK), scores.to(gl.bfloat16), CHUNK)
