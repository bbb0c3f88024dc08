"""The mean pass, M = A M + w eᵀ, a chunk at a time.

With Q̃ and K̃ decayed from the chunk's start, and W̃ decayed to its end:

    X = (I + strictly_lower(kₜᵀ Φₜₛ wₛ))⁻¹         e = X (V − K̃ M₀), or V if nothing is erased
    y = Q̃ M₀ + lower(qₜᵀ Φₜₛ wₛ) e                M₁ = Φ M₀ + W̃ᵀ e
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from memlayers.ops.chunked.algebra import diagonal, dot, invert_unit_lower
from memlayers.ops.chunked.decay import decay_of
from memlayers.ops.chunked.layout import Scan


def forward(scan: Scan, tokens: Sequence, solve: Tensor | None, erase: bool) -> tuple[tuple, tuple]:
    """The reads and the errors, and what the backward needs. The scan carries M."""
    q, k, errors, log_decay, strength, writes = tokens
    w = _write_vectors(k, strength, writes)
    decay = decay_of(log_decay, k)
    whole, w_end = decay.whole, (decay.end * w).mT
    if erase:
        k_start = decay.start * k
        solve = invert_unit_lower(decay.pairs(k, w)) if solve is None else solve

    def step(rows: slice, mean: Tensor) -> None:
        e = errors[rows]
        if solve is not None:
            torch.bmm(solve[rows], torch.baddbmm(e, k_start[rows], mean, alpha=-1), out=e)
        mean.mul_(whole[rows]).baddbmm_(w_end[rows], e)

    means = scan(step)
    scores = decay.pairs(q, w)
    diagonal(scores).copy_(dot(q, w))
    y = torch.bmm(decay.start * q, means).baddbmm_(scores, errors)
    return (y, errors), (solve, errors, scores, means)


def backward(scan: Scan, tokens: Sequence, saved: Sequence, d_outputs: Sequence) -> tuple:
    """The gradients of the tokens. The scan carries that of M."""
    q, k, _, log_decay, strength, writes = tokens
    solve, errors, scores, means = saved
    dy, *d_errors = d_outputs
    w = _write_vectors(k, strength, writes)
    decay = decay_of(log_decay, k)
    whole, w_end, q_start = decay.whole, decay.end * w, (decay.start * q).mT
    k_start = (decay.start * k).mT
    dv = torch.bmm(scores.mT, dy)
    if d_errors:
        dv += d_errors[0]

    def step(rows: slice, d_mean: Tensor) -> None:
        de = dv[rows].baddbmm_(w_end[rows], d_mean)
        d_mean.mul_(whole[rows]).baddbmm_(q_start[rows], dy[rows])
        if solve is not None:
            de.copy_(torch.bmm(solve[rows].mT, de))
            d_mean.baddbmm_(k_start[rows], de, alpha=-1)

    d_means = scan(step)

    d_scores = torch.bmm(dy, errors.mT)
    d_diagonal = diagonal(d_scores).clone()
    dq, dw = decay.pairs_backward(d_scores, q, w)
    dq.addcmul_(decay.start, torch.bmm(dy, means.mT))
    if solve is None:
        dk = torch.zeros_like(k)
    else:
        d_overlap = torch.baddbmm(d_scores, dv, errors.mT, beta=0, alpha=-1, out=d_scores)
        dk, dw_overlap = decay.pairs_backward(d_overlap, k, w)
        dk.addcmul_(decay.start, torch.bmm(dv, means.mT), value=-1)
        dw += dw_overlap
    dw_end = torch.bmm(errors, d_means.mT)

    d_log_decay = None
    if log_decay is not None:
        d_start = (q * dq).addcmul_(k, dk).addcmul_(w, dw, value=-1)
        d_whole = (whole * dot(d_means, means)).mT
        d_log_decay = decay.gradient(d_start, w_end.mul_(dw_end), d_whole)

    dq.addcmul_(d_diagonal, w)
    dw.addcmul_(d_diagonal, q).addcmul_(decay.end, dw_end)
    if writes is not None:
        return dq, dk, dv, d_log_decay, None, dw
    d_strength = None
    if strength is not None:
        d_strength = dot(dw, k)
        dw *= strength
    return dq, dk.add_(dw), dv, d_log_decay, d_strength, None


def _write_vectors(k: Tensor, strength: Tensor | None, writes: Tensor | None) -> Tensor:
    if writes is not None:
        return writes
    return k if strength is None else strength * k
