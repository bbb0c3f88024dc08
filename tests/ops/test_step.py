"""`ops.step`: the ops' own result, in the chosen slots alone."""

import pytest
import torch

from layers.builders import assert_close, noise
from memlayers import ops

HEADS, DIM, VALUE_DIM, ROWS = 2, 24, 40, 3
DYNAMICS = {
    "identity": {},
    "scalar": {"log_decay": ()},
    "diagonal": {"log_decay": (DIM,)},
    "rotation": {"log_decay": (DIM // 2,), "angle": (DIM // 2,)},
}
CONTROLS = {
    "additive": {"weight": ()},
    "delta": {"rate": ()},
    "bayesian": {"process_var": (), "obs_var": (2,), "log_carry": ()},
}


def arguments(rule, dynamics, device, dtype=torch.float32):
    qkv = [noise(ROWS, 1, 1, DIM, seed=seed) * DIM**-0.5 for seed in (1, 2)]
    qkv.append(noise(ROWS, 1, VALUE_DIM, HEADS, seed=3).mT)
    options = {}
    for seed, (name, shape) in enumerate((DYNAMICS[dynamics] | CONTROLS[rule]).items()):
        values = noise(ROWS, 1, HEADS, *shape, device=device, seed=seed + 4).sigmoid()
        options[name] = -values if name.startswith("log") else values
    root = noise(5, HEADS, 2, DIM, DIM, device=device)
    cov = (root @ root.mT + (root @ root.mT).mT) / DIM if rule == "bayesian" else None
    state = ops.State(noise(5, HEADS, DIM, VALUE_DIM, device=device), cov)
    return [x.to(device, dtype) for x in qkv], state, options


@pytest.mark.parametrize("backend", ["chunked", "triton"])
@pytest.mark.parametrize("dynamics", DYNAMICS)
@pytest.mark.parametrize("rule", CONTROLS)
def test_a_step_is_the_op_on_the_chosen_slots(rule, dynamics, backend, device):
    if backend == "triton":
        pytest.importorskip("triton")
    qkv, state, options = arguments(rule, dynamics, device)
    before = [part.clone() for part in state if part is not None]
    slots = torch.tensor([4, -1, 1], device=device)
    exact = [x.double() for x in qkv]
    chosen = ops.State(*(part[slots] for part in before))
    expected, after = getattr(ops, rule)(*exact, state=chosen, backend="reference", **options)

    y = ops.step(rule, *qkv, state, slots, backend=backend, **options)
    assert_close(y[::2], expected[::2], torch.float32)
    assert not y[1].any()
    for part, old, new in zip(state, before, after, strict=False):
        assert_close(part[[4, 1]], new[::2], torch.float32)
        assert torch.equal(part[[0, 2, 3]], old[[0, 2, 3]])
    assert state.cov is None or torch.equal(state.cov, state.cov.mT)


@pytest.mark.parametrize("backend", ["chunked", "triton"])
def test_autograd_notices_that_a_saved_state_was_stepped(backend, device):
    if backend == "triton":
        pytest.importorskip("triton")
    qkv, state, options = arguments("bayesian", "scalar", device)
    weight = torch.ones((), device=device, requires_grad=True)
    losses = [(weight * part).sum() for part in state]
    ops.step("bayesian", *qkv, state, torch.arange(ROWS, device=device), backend=backend, **options)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_the_kernel_reads_nan_from_a_slot_that_does_not_exist(device, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("memlayers.ops.slots._check_slots", lambda *_: None)  # as on a GPU
    qkv, state, options = arguments("delta", "scalar", device)
    kept, slots = state.mean.clone(), torch.tensor([5, -1, 6], device=device)
    y = ops.step("delta", *qkv, state, slots, backend="triton", **options)
    assert y[::2].isnan().all() and torch.equal(state.mean, kept)


@pytest.mark.gpu
def test_slots_past_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB")
    qkv, few, options = arguments("delta", "scalar", "cuda")
    total, slots = 2**31 // few.mean[0].numel() + 6, torch.tensor([4, 0, 1], device="cuda")
    many = ops.State(few.mean.new_zeros(total, *few.mean.shape[1:]))
    many.mean[-5:] = few.mean
    y = ops.step("delta", *qkv, many, slots + total - 5, **options)
    assert torch.equal(y, ops.step("delta", *qkv, few, slots, **options))
    assert torch.equal(many.mean[-5:], few.mean)
    del many
    torch.cuda.empty_cache()


def test_misuse_is_named_and_changes_nothing():
    qkv, state, options = arguments("delta", "scalar", "cpu")
    kept, slots = state.mean.clone(), torch.arange(ROWS)
    with pytest.raises(ValueError, match="rule is 'gla'"):
        ops.step("gla", *qkv, state, slots)
    with pytest.raises(TypeError, match=r"needs \['rate'\]"):
        ops.step("delta", *qkv, state, slots, weight=1.0)
    with pytest.raises(ValueError, match="T = 3"):
        ops.step("delta", *(x.transpose(0, 1) for x in qkv), state, slots, rate=0.5)
    for given, chosen, message in [
        (state, None, "slots is needed"),
        (state, torch.tensor([0, 1, 1]), "distinct"),
        (state, torch.tensor([0, 1, 5]), "below N = 5"),
        (state, slots[:2], r"must be \[B\] = \[3\]"),
        (ops.State(state.mean.double()), slots, "must be contiguous torch.float32"),
        (ops.State(state.mean[..., :8]), slots, "must be contiguous"),
        (ops.State(state.mean[:, :1].clone()), slots, r"\[N, H, D, m\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.step("delta", *qkv, given, chosen, **options)
    assert torch.equal(state.mean, kept)


@pytest.mark.gpu
def test_the_covariance_stays_positive_definite_over_a_million_steps():
    (q, k, v), state, _ = arguments("bayesian", "identity", "cuda", torch.bfloat16)
    keys, slots = noise(20, *k.shape, device="cuda", dtype=k.dtype), torch.arange(ROWS).cuda()
    noises = {"process_var": torch.full((ROWS, 1, HEADS), 1e-4).cuda()}
    noises["obs_var"] = torch.full((ROWS, 1, HEADS, 2), 1e-3).cuda()
    keys *= DIM**-0.5
    ops.step("bayesian", q, k, v, state, slots, **noises)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in range(200):
            ops.step("bayesian", q, keys[index % 20], v, state, slots, **noises)
    for _ in range(5000):
        graph.replay()
    assert state.mean.isfinite().all() and torch.linalg.eigvalsh(state.cov.cpu().double()).min() > 0
