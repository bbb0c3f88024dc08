"""How much of a piece its summary needs, with scalar decay and w along the keys.

What came before a piece's *tail* leaves less than 2⁻⁴⁰ of itself in the piece's last state. A token
shrinks the state by its decay, and its erasing stretches it by at most |1 − w · k|.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.chunks import CHUNK, Piece, chunk_of, find_cut
from memlayers.ops.kernels.decay import LOG2_E, floored
from memlayers.ops.kernels.tiles import kernel, load_keys, load_numbers

NEGLIGIBLE = constexpr(-40.0)


@triton.jit
def far_border(piece: Piece, piece_size: tensor, SPEC: constexpr, BACKWARD: constexpr) -> tensor:
    """The entry of the border where the scan of a piece ends."""
    return (piece.token // piece_size + (not BACKWARD)) * SPEC.heads + piece.head


@kernel
def find_tails(
    k: tensor,
    strength: tensor,
    log_decay: tensor,
    skipped_out: tensor,
    piece_size: tensor,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
    BACKWARD: constexpr,
) -> None:
    """Store how many chunks come before each tail, in the order of the scan."""
    piece = find_cut(tl.program_id(0), piece_size, cu_seqlens, sequences, length, SPEC, BACKWARD)
    if piece.left < 0:
        return
    chunks = tl.cdiv(tl.minimum(piece.left, piece_size), CHUNK)
    skipped, surviving = chunks, 0.0
    while (skipped > 0) & ~(surviving < NEGLIGIBLE):
        skipped -= 1
        chunk = chunk_of(piece, chunks - 1 - skipped if BACKWARD else skipped, SPEC)
        steps = floored(load_numbers(log_decay, chunk, SPEC) * LOG2_E)
        if SPEC.erase:
            keys = load_keys(k, chunk, 0, SPEC, SPEC.group).to(tl.float32)
            kept = 1 - load_numbers(strength, chunk, SPEC, 1.0) * tl.sum(keys * keys, 1)
            steps += tl.log2(tl.maximum(tl.abs(kept), 1.0))
        surviving += tl.sum(steps)
    tl.store(skipped_out + far_border(piece, piece_size, SPEC, BACKWARD), skipped)
