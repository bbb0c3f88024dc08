"""`mean_gradients` for Hopper, in Gluon, for bfloat16 inputs.

Once e and dv are known, the gradients are those of an additive rule, for chunks of any length. So
this takes a *span* at a time. Where that is two chunks, the scans record half as many states.

The work is a fixed list of steps that each read up to three tiles, copied in a step or two ahead.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from memlayers.ops.kernels.chunks import CHUNK, Chunk, chunk_of, find_piece, find_record
from memlayers.ops.kernels.decay import RUNNING
from memlayers.ops.kernels.gluon_tiles import (
    OPERAND,
    VECTOR,
    add,
    coalesced,
    copy_in,
    diagonal_of,
    distances,
    halves_of,
    left,
    numbers_at,
    packed,
    pinned,
    product,
    publish,
    start,
    tile_at,
    tokens_at,
    turned,
    wait,
    widened,
)
from memlayers.ops.kernels.products import two_parts
from memlayers.ops.kernels.tiles import SIZES, table_row

TILE = constexpr(64)
# The weight is folded into the pairs and divided out again, so it must not be zero.
LEAST_WEIGHT = constexpr(2.0**-60)
CLEAR_WEIGHT = constexpr(2.0**-6)  # below it, dv may be lost beside the other tokens' in float16
# The kinds of step. They read: dy, dv, e; dy, dv, M; e, dM, M; and q, k, w.
PAIRS, READS, WRITES, KEYS, NOTHING = (constexpr(kind) for kind in range(5))


class Span(NamedTuple):
    chunk: Chunk  # the first
    records: tl.tuple  # `find_record` of the state before it, and of the gradient after it
    sources: tl.tuple
    ring: tl.tuple  # for each of a step's three tiles, a buffer with a place for each stage
    sequences: tensor


@gluon.constexpr_function
def plan(spec: Any, step: int) -> tuple[int, int, int]:
    """A step's kind, its first key channel and its first value channel."""
    keys, key_tile = spec.key_dim.value, spec.key_tile.value
    rows = range(0, spec.value_dim.value, 64)
    steps = [(PAIRS.value, 0, row) for row in rows]
    for first in range(0, keys, key_tile):
        steps += [(kind.value, first, row) for kind in (READS, WRITES) for row in rows]
        steps += [(KEYS.value, key, 0) for key in range(first, first + key_tile, 64)]
    return steps[step] if step < len(steps) else (NOTHING.value, 0, 0)


@gluon.jit
def span_at(
    x: tensor,
    chunk: Chunk,
    first: constexpr,
    WIDTH: constexpr,
    SPEC: constexpr,
    SHARED_BY: constexpr = 1,
) -> tuple[tensor, tensor]:
    return tokens_at(x, chunk, first, SPEC.heads, SHARED_BY, WIDTH, TILE, SPEC.span)


@gluon.jit
def unknown_zero(span: Span, STEP: constexpr) -> tensor:
    """If the compiler saw that two steps use one buffer, it would keep all its addresses from the
    first to the second, and spill them."""
    return (span.sequences.to(gl.int32) + STEP) >> 31


@gluon.jit
def tiles_of(span: Span, STEP: constexpr) -> tl.tuple:
    return [tiles.index(STEP % tiles.shape[0] + unknown_zero(span, STEP)) for tiles in span.ring]


@gluon.jit
def as_state(tile: tensor, SPEC: constexpr) -> tensor:
    return tile._reinterpret(gl.bfloat16, [TILE, SPEC.key_tile], OPERAND)


@gluon.jit
def copy_state(
    tile: tensor, states: tensor, record: tl.tuple, KEY: constexpr, ROW: constexpr, SPEC: constexpr
) -> None:
    first = states + (record[0] * SPEC.value_dim + ROW) * SPEC.key_dim + KEY
    height = gl.where(record[1], SPEC.value_dim - ROW, 0)
    where = tile_at(first, height, SPEC.key_dim - KEY, SPEC.key_dim, TILE, SPEC.key_tile)
    copy_in(as_state(tile, SPEC), where)


@gluon.jit
def copy_step(span: Span, STEP: constexpr, SPEC: constexpr) -> None:
    """Start copying a step's tiles, over those of the step that has last ended."""
    KIND: constexpr = plan(SPEC, STEP)[0]
    KEY: constexpr = plan(SPEC, STEP)[1]
    ROW: constexpr = plan(SPEC, STEP)[2]
    chunk, tiles = span.chunk, tiles_of(span, STEP)
    chunk = Chunk(chunk.head + unknown_zero(span, STEP), chunk.token, chunk.left, chunk.entry)
    inputs, values, states = span.sources
    if KIND == KEYS:
        for i in gl.static_range(2 + (inputs[2] is not None)):
            at = span_at(inputs[i], chunk, KEY, SPEC.key_dim, SPEC, SPEC.group if i < 2 else 1)
            copy_in(tiles[i], at)
    elif KIND == WRITES:
        copy_in(tiles[0], span_at(values[2], chunk, ROW, SPEC.value_dim, SPEC))
        copy_state(tiles[1], states[1], span.records[1], KEY, ROW, SPEC)
    elif KIND != NOTHING:
        for i in gl.static_range(1 + SPEC.erase):
            copy_in(tiles[i], span_at(values[i], chunk, ROW, SPEC.value_dim, SPEC))
    if KIND == PAIRS:
        copy_in(tiles[2], span_at(values[2], chunk, ROW, SPEC.value_dim, SPEC))
    elif KIND < KEYS:
        copy_state(tiles[2], states[0], span.records[0], KEY, ROW, SPEC)
    async_copy.commit_group()


@gluon.jit
def arrived(span: Span, STEP: constexpr) -> tl.tuple:
    """This is also the barrier after the last step's products."""
    async_copy.wait_group(span.ring[0].shape[0] - 2)
    return tiles_of(span, STEP)


@gluon.jit
def multiply_readers(span: Span, FIRST: constexpr, WIDTH: constexpr, SPEC: constexpr) -> tl.tuple:
    """dy and, if the rule erases, dv: times eᵀ in a span's first steps, and later times M."""
    totals = (gl.zeros([SPEC.span, WIDTH], gl.float32, product(SPEC.warps, WIDTH)),)
    if SPEC.erase:
        totals = totals + totals
    for step in gl.static_range(FIRST, FIRST + SPEC.value_tiles):
        tiles, started = arrived(span, step), ()
        right = turned(tiles[2]) if FIRST == 0 else as_state(tiles[2], SPEC)
        for i in gl.static_range(len(totals)):
            started = started + (start(totals[i], (tiles[i],), (right,), step == FIRST),)
        copy_step(span, step + SPEC.stages - 1, SPEC)
        totals = wait(started, (right,))
    return totals


@gluon.jit
def multiply_writers(span: Span, FIRST: constexpr, SPEC: constexpr) -> tuple[tensor, tensor]:
    """e times dM; and parts of the sum of M ∘ dM, which are added up meanwhile."""
    WARPS: constexpr = SPEC.warps
    FLAT: constexpr = coalesced(WARPS, SPEC.key_tile)
    ROWS: constexpr = WARPS * 256 // SPEC.key_tile
    total = gl.zeros([SPEC.span, SPEC.key_tile], gl.float32, product(WARPS, SPEC.key_tile))
    through = gl.zeros([ROWS, SPEC.key_tile], gl.float32, FLAT)
    for step in gl.static_range(FIRST, FIRST + SPEC.value_tiles):
        tiles = arrived(span, step)
        dstate, state = as_state(tiles[1], SPEC), as_state(tiles[2], SPEC)
        started = start(total, (tiles[0],), (dstate,), step == FIRST)
        copy_step(span, step + SPEC.stages - 1, SPEC)
        for top in gl.static_range(0, TILE, ROWS):
            through += widened(state.slice(top, ROWS).load(FLAT)) * widened(
                dstate.slice(top, ROWS).load(FLAT)
            )
        through = pinned(through)
        total = wait((started,), (dstate,))[0]
    return total, pinned(gl.sum(gl.reshape(through, [WARPS, 256]), 1))


@gluon.jit
def narrow_tiles(x: tensor) -> tl.tuple:
    if x.shape[1] == TILE:
        return (x,)
    else:
        NARROW: constexpr = product(gl.num_warps(), TILE)
        first, second = halves_of(x)
        return gl.convert_layout(first, NARROW, True), gl.convert_layout(second, NARROW, True)


@gluon.jit
def load_scales(
    table: tensor, strength: tensor, chunk: Chunk, SPEC: constexpr
) -> tuple[tensor, tensor, tensor]:
    """The running decay over the whole span, its last value, and each token's weight."""
    NUMBERS: constexpr = gl.BlockedLayout([1], [32], [SPEC.warps], [0])
    token, first = gl.arange(0, SPEC.span, NUMBERS), table_row(table, chunk, RUNNING)
    running, total = gl.load(first + gl.minimum(token, CHUNK - 1)), gl.load(first + CHUNK - 1)
    if SPEC.paired:
        second = Chunk(chunk.head, chunk.token, chunk.left, chunk.entry + SPEC.heads)
        second = table_row(table, second, RUNNING)
        running += gl.load(second + token - CHUNK, (token >= CHUNK) & (chunk.left > CHUNK), 0.0)
        total += gl.load(second + CHUNK - 1, chunk.left > CHUNK, 0.0)
    weight = gl.full([SPEC.span], 1.0, gl.float32, NUMBERS)
    if strength is not None:
        at, mask = numbers_at(strength, chunk, SPEC, SPEC.span, NUMBERS)
        weight = gl.load(at, mask, 1.0).to(gl.float32)
    return running, total, weight


@gluon.jit
def store_tile(x: tensor, span: Span, KEY: constexpr, tile: tensor, SPEC: constexpr) -> None:
    at, mask = span_at(x, span.chunk, KEY, SPEC.key_dim, SPEC)
    gl.store(at, gl.convert_layout(tile.to(gl.bfloat16), at.type.layout), mask)


@gluon.jit
def row_sums(x: tensor, tile: tensor) -> tensor:
    return pinned(gl.sum(x * widened(tile.load(product(gl.num_warps(), TILE))), 1))


@gluon.jit
def finish_keys(
    span: Span,
    STEP: constexpr,
    pairs: tl.tuple,
    parts: tl.tuple,
    outputs: tl.tuple,
    SPEC: constexpr,
) -> tuple[tensor, tensor, tensor]:
    """Add the paths between tokens to the `parts` of dq, dk and dw that pass a state, and store
    them. Returns the sums of the paths that reach each token, leave it, and leave it for dM."""
    KEY: constexpr = plan(SPEC, STEP)[1]
    OWN_WRITES: constexpr = span.sources[0][2] is not None
    tiles, place = arrived(span, STEP), unknown_zero(span, STEP)
    dscores, doverlap = pairs[0].index(place), pairs[1].index(place)
    q, k, w = tiles[0], tiles[1], tiles[2 if OWN_WRITES else 1]
    # Each product runs while the last one's result is used. All at once would spill the registers.
    dq = start(widened(parts[0]), (dscores,), (w,), False)
    copy_step(span, STEP + SPEC.stages - 1, SPEC)
    sent = row_sums(parts[2], w)
    dq = wait((dq,), (w,))[0]
    if SPEC.erase:
        dw = start(parts[2], (turned(dscores), turned(doverlap)), (q, k), False)
    else:
        dw = start(parts[2], (turned(dscores),), (q,), False)
    # Before the low part: both ends of a path must see the same pair, or they would not cancel.
    reaching = row_sums(dq, q)
    dw = wait((dw,), (q, k))[0]
    if SPEC.erase:
        dq = start(dq, (pairs[2],), (w,), False)
    leaving = row_sums(dw, w)
    if SPEC.erase:
        dq, dw = packed(wait((dq,), (pairs[2], w))[0]), packed(dw)
        dk = start(widened(parts[1]), (doverlap,), (w,), False)
    store_tile(outputs[0], span, KEY, dq, SPEC)
    if OWN_WRITES or not SPEC.erase:
        store_tile(outputs[2], span, KEY, dw, SPEC)
    if SPEC.erase:
        dk = wait((dk,), (w,))[0]
        reaching += row_sums(dk, k)
        store_tile(outputs[1], span, KEY, dk if OWN_WRITES else dk + widened(dw), SPEC)
    return reaching, leaving, sent


@gluon.jit(do_not_specialize=SIZES)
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
    EDGES: constexpr,
) -> None:
    """EDGES has a bit for each of `states`; see `find_record`."""
    SPAN: constexpr = SPEC.span
    NARROW: constexpr = product(SPEC.warps, TILE)
    WIDE: constexpr = product(SPEC.warps, SPEC.key_tile)
    SQUARE: constexpr = product(SPEC.warps, SPAN)
    BY_ROW: constexpr = gl.SliceLayout(1, NARROW)
    IN_ONE_WARP: constexpr = gl.BlockedLayout([SPAN // 32], [32], [SPEC.warps], [0])
    PER_TILE: constexpr = 2 * SPEC.value_tiles + SPEC.key_tile // TILE
    tiles = ()
    for _ in gl.static_range(3):
        tiles = tiles + (
            gl.allocate_shared_memory(gl.bfloat16, [SPEC.stages, SPAN, TILE], OPERAND),
        )
    dscores = gl.allocate_shared_memory(gl.bfloat16, [1, SPAN, SPAN], OPERAND)
    doverlap = gl.allocate_shared_memory(gl.bfloat16, [1, SPAN, SPAN], OPERAND)
    runnings = gl.allocate_shared_memory(gl.float32, [SPAN], VECTOR)
    weights = gl.allocate_shared_memory(gl.float32, [SPAN], VECTOR)
    piece = find_piece(gl.program_id(0), SPAN, cu_seqlens, sequences, length, SPEC)
    if piece.left <= 0:
        return
    before = find_record(piece, 0, sequences, SPEC, False, EDGES & 1)
    last = (piece.left > CHUNK).to(gl.int32) * SPEC.paired
    after = find_record(piece, last, sequences, SPEC, True, EDGES >> 1)
    span = Span(
        chunk_of(piece, 0, SPEC), (before, after), (inputs, values, states), tiles, sequences
    )
    for step in gl.static_range(SPEC.stages - 1):
        copy_step(span, step, SPEC)
    running, total, weight = load_scales(table, inputs[3], span.chunk, SPEC)

    pairs = multiply_readers(span, 0, SPAN, SPEC)
    runnings.store(running)
    weights.store(gl.where(gl.abs(weight) < LEAST_WEIGHT, LEAST_WEIGHT, weight))
    t, s = distances(SPAN, SQUARE)
    scale = runnings.load(gl.SliceLayout(1, SQUARE))[:, None]
    scale = gl.exp2(scale - runnings.load(gl.SliceLayout(0, SQUARE))[None, :])
    scale *= weights.load(gl.SliceLayout(0, SQUARE))[None, :]
    low = dscores
    if SPEC.erase:
        dstretch = gl.convert_layout(pinned(diagonal_of(pairs[1])), BY_ROW, True)
        if outputs[6] is not None:
            at, mask = numbers_at(outputs[6], span.chunk, SPEC, SPAN, BY_ROW)
            gl.store(at, dstretch, mask)
        doverlap.index(0).store(gl.where(s < t, -scale * pairs[1], 0.0).to(gl.bfloat16))
        # When a key repeats, its writes cancel in dq but their rounding errors add up.
        high, low = two_parts(gl.where(s <= t, scale * pairs[0], 0.0))
        low = left(packed(low), NARROW)
        dscores.index(0).store(high)
    else:
        dscores.index(0).store(gl.where(s <= t, scale * pairs[0], 0.0).to(gl.bfloat16))
    publish()

    reaching = gl.zeros([SPAN], gl.float32, BY_ROW)
    leaving, sent, through = reaching, reaching, 0.0
    for tile in gl.static_range(SPEC.key_tiles):
        read = multiply_readers(span, SPEC.value_tiles + tile * PER_TILE, SPEC.key_tile, SPEC)
        since = gl.exp2(runnings.load(gl.SliceLayout(1, WIDE)))[:, None]
        dq = narrow_tiles(packed(read[0] * since))
        dk = narrow_tiles(packed(read[1] * -since)) if SPEC.erase else dq
        dw, both = multiply_writers(span, 2 * SPEC.value_tiles + tile * PER_TILE, SPEC)
        through += both
        until = gl.exp2(total - runnings.load(gl.SliceLayout(1, WIDE)))
        dw = narrow_tiles(dw * (until * weights.load(gl.SliceLayout(1, WIDE)))[:, None])
        for i in gl.static_range(len(dq)):
            sums = finish_keys(
                span,
                3 * SPEC.value_tiles + tile * PER_TILE + i,
                (dscores, doverlap, low),
                (dq[i], dk[i], dw[i]),
                outputs,
                SPEC,
            )
            reaching, leaving, sent = reaching + sums[0], leaving + sums[1], sent + sums[2]

    if outputs[3] is not None:
        at, mask = numbers_at(outputs[3], span.chunk, SPEC, SPAN, BY_ROW)
        strength, dlength = weights.load(BY_ROW), leaving
        if SPEC.erase:  # see `Gains.stretch`
            dlength = gl.where(gl.abs(strength) > CLEAR_WEIGHT, dstretch, leaving)
        gl.store(at, dlength / strength, mask)
    if outputs[4] is not None:  # see `decay.decay_gradient`
        to_end = gl.sum(sent, 0) + gl.sum(through, 0) * gl.exp2(total)
        flow = gl.convert_layout(reaching - leaving, IN_ONE_WARP)
        at, mask = numbers_at(outputs[4], span.chunk, SPEC, SPAN, IN_ONE_WARP)
        gl.store(at, gl.associative_scan(flow, 0, add, reverse=True) + to_end, mask)
