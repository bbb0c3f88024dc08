"""The layer against the published models' equations, one token at a time, in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from layers.builders import WIDTH, assert_close, build_layer, noise
from memlayers import ops

HEADS = 2


def published_layer(weights, x, dim, top_k=None):
    """Gated DeltaNet, or with `top_k` MoM. k, v, a and b are stacked by memory, shared last."""
    total = len(weights["k"])
    memories = torch.zeros(total, HEADS, dim, len(weights["o_norm"]), dtype=x.dtype)
    inputs = [{name: [] for name in "qkv"} for _ in range(total)]

    def convolved(name, memory, projected):
        inputs[memory][name].append(projected)
        recent = torch.stack(inputs[memory][name][-4:], 1)
        taps = weights[f"{name}_conv"][:, -recent.shape[1] :]
        return F.silu((recent * taps).sum(1)).view(HEADS, -1)

    def unit(vectors):
        return vectors / (vectors.square().sum(-1, keepdim=True) + 1e-6).sqrt()

    outputs = []
    for token in x:
        visits = {total - 1: 1.0}
        if top_k:
            scores, chosen = (weights["router"] @ token).softmax(0).topk(top_k)
            visits |= dict(zip(chosen.tolist(), scores / scores.sum(), strict=True))
        read = 0
        for memory, share in visits.items():
            q = unit(convolved("q", memory, weights["q"] @ token)) / math.sqrt(dim)
            k = unit(convolved("k", memory, weights["k"][memory] @ token))
            v = convolved("v", memory, weights["v"][memory] @ token)
            step = F.softplus(weights["a"][memory] @ token + weights["dt_bias"])
            rate = (weights["b"][memory] @ token).sigmoid()
            decayed = memories[memory] * (-weights["A_log"].exp() * step).exp()[:, None, None]
            error = v - torch.einsum("hdm,hd->hm", decayed, k)
            memories[memory] = decayed + torch.einsum("h,hd,hm->hdm", rate, k, error)
            read = read + share * torch.einsum("hdm,hd->hm", memories[memory], q)
        read = read / (read.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weights["o_norm"]
        outputs.append(weights["o"] @ (read.flatten() * F.silu(weights["g"] @ token)))
    return torch.stack(outputs)


@pytest.mark.parametrize("expand_v", [1, 2])
@pytest.mark.parametrize("preset", ["gated_deltanet", "mom"])
@torch.no_grad()
def test_the_published_layers_map_weight_for_weight(preset, expand_v):
    layer = build_layer(preset, head_dim=8, expand_v=expand_v, norm_eps=1e-6).double()
    routed, views = preset == "mom", layer.projections()
    own = {"k": views["k"], "v": views["v"], "a": views["decay"], "b": views["write"]}
    convolutions = layer.conv.weight.split([16, 16, 16 * expand_v])
    weights = {
        **{name: matrix if routed else matrix[None] for name, matrix in own.items()},
        **{f"{name}_conv": taps for name, taps in zip("qkv", convolutions, strict=True)},
        "q": views["q"],
        "g": views["gate"],
        "o": layer.out_proj.weight,
        "o_norm": layer.out_norm.weight,
        "A_log": layer.dynamics.A_log,
        "dt_bias": layer.dynamics.dt_bias,
        "router": layer.router.weight if routed else None,
    }
    x = noise(1, 20, WIDTH, dtype=torch.float64)
    expected = published_layer(weights, x[0], 8, top_k=2 if routed else None)
    assert_close(layer(x).hidden[0], expected, torch.float64)


@pytest.mark.parametrize(
    ("preset", "fused", "order"),
    [
        ("bayesian", "in_proj", ["q", "k", "v", "gate", "decay", "write", "noise"]),
        ("mom_bayesian", "in_proj", ["q", "gate"]),
        ("mom_bayesian", "memory_proj", ["k", "v", "decay", "write", "noise"]),
    ],
)
def test_the_stored_order_of_fused_weights(preset, fused, order):
    layer = build_layer(preset)
    stacked = torch.cat([layer.projections()[name] for name in order], -2)
    weight = getattr(layer, fused).weight
    assert torch.equal(weight[..., : stacked.shape[-2], :], stacked)
    assert weight.shape[-2] == 16 * math.ceil(stacked.shape[-2] / 16)


@torch.no_grad()
def test_a_bayesian_layer_without_carry_is_the_gated_deltanet_with_its_weights():
    teacher, student = build_layer("gated_deltanet"), build_layer("bayesian", carry=0.0)
    shared = {name: part for name, part in teacher.state_dict().items() if name != "in_proj.weight"}
    student.load_state_dict(shared, strict=False)
    for name, weight in teacher.projections().items():
        student.projections()[name].copy_(weight)
    student.rule.write_bias.zero_()
    x = noise(2, 30, WIDTH)
    assert_close(student(x).hidden, teacher(x).hidden, torch.float32)


def op_arguments(monkeypatch, layer, x):
    calls, op = [], getattr(ops, layer.config.rule)

    def record(*args, **kwargs):
        calls.append((args, kwargs))
        return op(*args, **kwargs)

    monkeypatch.setattr(ops, layer.config.rule, record)
    layer(x)
    (call,) = calls  # all memories, the shared one too, in one call
    return call


def test_the_filter_starts_with_cautious_writes(monkeypatch):
    layer = build_layer("mom_bayesian")
    layer.rule.reset_parameters()
    (q, _, _), options = op_arguments(monkeypatch, layer, torch.zeros(2, 5, WIDTH))
    process_var, obs_var = options["process_var"], options["obs_var"]
    assert q.shape[1] == 2 * 5 * 3  # only the routed rows
    assert process_var.mean().item() == pytest.approx(0.05, abs=0.002)
    assert obs_var.mean().item() == pytest.approx(19.64, abs=0.05)


def test_retnet_decays_at_fixed_rates(monkeypatch):
    _, options = op_arguments(monkeypatch, build_layer("retnet"), noise(1, 3, WIDTH))
    assert options["log_decay"][0, 2].exp().tolist() == pytest.approx([31 / 32, 63 / 64])


def test_mamba2_shares_keys_and_weights_writes_by_the_step(monkeypatch):
    layer = build_layer("mamba2")
    (_, k, _), options = op_arguments(monkeypatch, layer, noise(1, 3, WIDTH))
    assert k.shape[2] == 1
    weight = options["weight"]
    assert_close(options["log_decay"], -layer.dynamics.A_log.exp() * weight, torch.float32)


def test_a_diagonal_decay_has_a_rate_for_each_head_and_a_step_for_each_channel(monkeypatch):
    layer, x = build_layer("kda"), noise(1, 3, WIDTH)
    _, options = op_arguments(monkeypatch, layer, x)
    dynamics = layer.dynamics
    logits = x @ layer.projections()["decay"].T @ dynamics.decay_proj.weight.T + dynamics.dt_bias
    expected = -dynamics.A_log.exp()[:, None] * F.softplus(logits).view(1, 3, HEADS, -1)
    assert_close(options["log_decay"], expected, torch.float32)


def test_the_filter_gets_the_documented_angles_noises_prior_and_carry(monkeypatch):
    settings = {"noise_groups": 2, "prior_var": 3.0, "carry": 0.5, "learned_carry": True}
    layer, x = build_layer("bayesian", dynamics="rotation", **settings), noise(1, 3, WIDTH)
    _, options = op_arguments(monkeypatch, layer, x)
    parts = {name: x @ weight.T for name, weight in layer.projections().items()}
    dynamics, rule = layer.dynamics, layer.rule
    angle = parts["angle"] @ dynamics.angle_proj.weight.T + dynamics.angle_bias
    process_var = 1e-4 + F.softplus(parts["noise"] + rule.noise_bias)
    odds = (-parts["write"] - rule.write_bias).exp().view(1, 3, HEADS, 2)
    expected = {
        "angle": angle.view(1, 3, HEADS, -1),
        "log_decay": -dynamics.A_log.exp() * F.softplus(parts["decay"] + dynamics.dt_bias),
        "process_var": process_var,
        "obs_var": process_var[..., None] * odds,
        "log_carry": math.log(0.5) + F.logsigmoid(16 * rule.carry_logit),
        "prior_var": 3.0,
    }
    torch.testing.assert_close({name: options[name] for name in expected}, expected)


def test_diagnostics_come_back_in_token_order():
    layer, x = build_layer("mom_bayesian"), noise(2, 9, WIDTH)
    both, second = layer(x, diagnostics=True), layer(x[1:, :4], diagnostics=True)
    assert both.diagnostics.gain.shape == (2, 9, 3, HEADS, 1)
    for got, expected in zip(both.diagnostics, second.diagnostics, strict=True):
        assert_close(got[1:, :4], expected, torch.float32, bayesian=True)
    assert build_layer("bayesian")(x, diagnostics=True).diagnostics.gain.shape == (2, 9, HEADS, 1)


@pytest.mark.parametrize("preset", ["kda", "mom_bayesian"])
def test_saturated_decays_and_noises_stay_finite(preset):
    layer = build_layer(preset)
    for name in {"decay", "write", "noise"} & set(layer.projections()):
        layer.projections()[name].mul_(1e3)
    hidden = layer(noise(2, 20, WIDTH)).hidden
    gradients = torch.autograd.grad(hidden.sum(), list(layer.parameters()))
    assert all(part.isfinite().all() for part in (hidden, *gradients))
