"""The gain pass: the filter's covariance recursion, as one Cholesky factorisation a chunk.

Without the chunk's own observations, the covariance at token s would be Πₛ = Φₛ₀ P₀ Φₛ₀ + Nₛ,
where the diagonal Nₛ is the process noise gathered so far. Then

    zₛ = Πₛ kₛ          G[t, s] = kₜᵀ Φₜₛ zₛ + r² δₜₛ          G = L diag(d) Lᵀ, with X = L⁻¹
    uₜ = Σₛ X[t, s] Φₜₛ zₛ          wₜ = uₜ / dₜ          P₁ = Π_C − Σₜ Φ_Ct uₜ wₜᵀ Φ_Ct

and dₜ is 1 / βₜ.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from memlayers.ops.chunked.algebra import diagonal, dot, invert_unit_lower
from memlayers.ops.chunked.decay import decay_of
from memlayers.ops.chunked.layout import Scan

# Padding has neither key nor noise. This keeps its pivot, and no real one, away from zero.
LEAST_OBS_VAR = 1e-20
# Rounding can leave G indefinite when r² and ℓ² are below a millionth of P. That chunk's r² then
# rises by this share of G's largest entry. If even that fails, the result is NaN.
RESCUE_NOISE = 1e-3


def forward(scan: Scan, tokens: Sequence, _: Tensor | None) -> tuple[tuple, tuple]:
    """The write vectors and kᵀP̄k, and what the backward needs, X first. The scan carries P."""
    k, log_decay, process_var, obs_var = tokens
    obs_var = obs_var.clamp_min(LEAST_OBS_VAR)
    decay = decay_of(log_decay, k)
    start, end, whole = decay.start, decay.end, decay.whole
    fade = torch.ones_like(process_var) if log_decay is None else (2 * log_decay).exp()
    noise = _accumulate(fade, process_var)
    k_start, z, last_noise = start * k, noise * k, noise[:, -1:].mT
    w, pivots, spread = torch.empty_like(k), torch.empty_like(obs_var), torch.empty_like(obs_var)
    solve = k.new_empty((len(k), k.shape[1], k.shape[1]))

    def step(rows: slice, cov: Tensor) -> None:
        keys = k[rows]
        zs = z[rows].addcmul_(start[rows], torch.bmm(k_start[rows], cov))
        solve[rows], pivots[rows], spread[rows] = x, d, _ = _factor(
            decay.pairs(keys, zs, rows), dot(keys, zs), obs_var[rows]
        )
        u = decay.mix(x, zs, rows).add_(zs)
        torch.div(u, d, out=w[rows])
        learned = u.mul_(end[rows] * d.rsqrt())
        across = whole[rows]
        cov.mul_(across * across.mT).baddbmm_(learned.mT, learned, alpha=-1)
        diagonal(cov).add_(last_noise[rows])

    covs = scan(step)
    return (w, spread), (solve, z, w, pivots, fade, noise, covs)


def backward(scan: Scan, tokens: Sequence, saved: Sequence, d_outputs: Sequence) -> tuple:
    """The gradients of the tokens. The scan carries that of P, which must be symmetric."""
    k, log_decay = tokens[:2]
    solve, z, w, pivots, fade, noise, covs = saved
    dw, d_spread = d_outputs
    decay = decay_of(log_decay, k)
    start, end, whole = decay.start, decay.end, decay.whole
    k_start, w_end = start * k, end * w
    du = dw / pivots
    d_pivots = d_spread - dot(du, w)
    pull, dz_later, dy = torch.empty_like(k), torch.empty_like(k), torch.empty_like(k)
    d_gram = torch.empty_like(solve)

    def step(rows: slice, d_cov: Tensor) -> None:
        x, keys, ended = solve[rows], k[rows], w_end[rows]
        pulled = torch.bmm(ended, d_cov, out=pull[rows])
        dus = du[rows].addcmul_(end[rows], pulled, value=-2)
        # G's gradient is Xᵀ N X, with N = diag(∂d) − strictly_lower(∂uₜᵀ Φₜₛ wₛ).
        inner = decay.pairs(dus, w[rows], rows).neg_()
        diagonal(inner).copy_(dot(pulled, ended).add_(d_pivots[rows]))
        half = torch.bmm(x.mT, torch.bmm(inner, x))
        dg = torch.add(half, half.mT, out=d_gram[rows])
        later = decay.mix_back(x, dus, rows)
        dz = torch.add(later, decay.mix_back(dg, keys, rows), out=dz_later[rows])
        dys = torch.mul(start[rows], (dz + dus).addcmul_(diagonal(half), keys), out=dy[rows])
        news, across = torch.bmm(k_start[rows].mT, dys), whole[rows]
        d_cov.mul_(across * across.mT).add_(news + news.mT, alpha=0.5)

    d_covs = scan(step)

    d_own = diagonal(d_gram) / 2
    dz = (dz_later + du).addcmul_(d_own, k)
    dk = decay.mix(d_gram, z).addcmul_(start, torch.bmm(dy, covs))
    d_noise = k * dz
    d_noise[:, -1] += d_covs.diagonal(dim1=1, dim2=2)
    d_noise = d_noise.sum_to_size(noise.shape)
    d_noise = _accumulate(fade.roll(-1, 1).flip(1), d_noise.flip(1)).flip(1)

    d_log_decay = None
    if log_decay is not None:
        u = w * pivots
        d_start = (k * dk).addcmul_(z, dz_later, value=-1).addcmul_(du, decay.mix(solve, z))
        d_start.addcmul_(dy, torch.bmm(k_start, covs))
        d_whole = 2 * (whole * dot(d_covs * covs, whole.mT)).mT
        d_log_decay = decay.gradient(d_start, u.mul_(-2 * end).mul_(pull), d_whole)
        d_log_decay.addcmul_(d_noise * fade, pad(noise[:, :-1], (0, 0, 1, 0)), value=2)

    dk.addcmul_(noise, dz).addcmul_(d_own, z)
    return dk, d_log_decay, d_noise.sum(2, keepdim=True), d_own - d_spread


def _factor(overlap: Tensor, own: Tensor, obs_var: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """X, d and d − r², for the G with `overlap` below its diagonal and `own` + r² on it."""
    gram = overlap + overlap.mT
    torch.add(own, obs_var, out=diagonal(gram))
    upper, failed = torch.linalg.cholesky_ex(gram, upper=True)
    if gram.device.type != "cpu" or failed.any():  # asking a device would wait for it
        scale = gram.abs().amax((1, 2), keepdim=True)
        diagonal(gram).addcmul_(scale, failed.bool()[:, None, None], value=RESCUE_NOISE)
        upper, failed = torch.linalg.cholesky_ex(gram, upper=True)
    root = upper.mT
    pivots = diagonal(root).square().masked_fill_(failed.bool()[:, None, None], torch.nan)
    below = root.tril(-1)
    # Not d − r², which would lose the spread under a large r².
    spread = (own - dot(below, below)).clamp_min_(0)
    return invert_unit_lower(below.div_(diagonal(root).mT)), pivots, spread


def _accumulate(fade: Tensor, x: Tensor) -> Tensor:
    """nₜ = fadeₜ nₜ₋₁ + xₜ within each chunk, by doubling."""
    fade, total = fade.clone(), x.expand_as(fade).clone()
    for level in range((x.shape[1] - 1).bit_length()):
        shift = 2**level
        total[:, shift:] += fade[:, shift:] * total[:, :-shift]
        fade[:, shift:] = fade[:, shift:] * fade[:, :-shift]
    return total
