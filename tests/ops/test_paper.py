"""What the Bayesian Layer's paper derives, and the definition checked by other means."""

import math
from dataclasses import replace

import pytest
import torch

from memlayers import ops
from support.cases import DYNAMICS, Case, call, make_inputs, on_backends
from support.tolerances import assert_close

EXACT = ("reference", "chunked")


@pytest.mark.parametrize("backend", EXACT)
@pytest.mark.parametrize(("process_var", "obs_var"), [(0.05, 0.05), (0.05, 2.0), (1.0, 0.1)])
def test_the_gain_settles_on_its_floor(backend, process_var, obs_var):
    overlap, length = 0.92, 200
    k = torch.tensor([1, 0], dtype=torch.float64).expand(1, length, 1, 2)
    q = torch.tensor([overlap, math.sqrt(1 - overlap**2)], dtype=torch.float64).expand_as(k)
    *_, report = ops.bayesian(q, k, k, process_var, obs_var, 3, diagnostics=True, backend=backend)
    prior = (process_var + math.sqrt(process_var**2 + 4 * obs_var * process_var)) / 2
    assert report.gain[0, -1].item() == pytest.approx(prior / (obs_var + prior))
    if process_var == obs_var:
        assert report.gain[0, -1].item() == pytest.approx(0.618, abs=5e-4)
    growth = report.variance[0, -1] - report.variance[0, -2]
    assert growth.item() == pytest.approx((1 - overlap**2) * process_var)


@on_backends(
    [Case("bayesian", dynamics, batch=1) for dynamics in DYNAMICS[:3]],
    chunked=[Case("bayesian", d, "reference", torch.float64, dim=8) for d in DYNAMICS[:3]],
)
def test_resetting_the_covariance_gives_deltanet_gated_deltanet_and_kda(case):
    inputs = make_inputs(case)
    reset = call(case, inputs | {"log_carry": -math.inf})
    process_var, obs_var = inputs.pop("process_var"), inputs.pop("obs_var").squeeze(3)
    norm = inputs["k"].to(obs_var.dtype).square().sum(3).repeat_interleave(2, 2)
    inputs["rate"] = process_var / (obs_var + process_var * norm)
    del inputs["cov"], reset["cov"]
    case.assert_close(reset, call(replace(case, rule="delta"), inputs))


@pytest.mark.parametrize("backend", EXACT)
def test_without_process_noise_the_filter_is_ridge_regression(backend):
    inputs = make_inputs(Case("bayesian", dtype=torch.float64, key_heads=4, dim=8))
    q, k, v = (inputs[name] for name in "qkv")
    _, state, report = ops.bayesian(q, k, v, 0.0, 0.5, 3.0, diagnostics=True, backend=backend)
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    cov = torch.linalg.inv(k.mT @ k / 0.5 + torch.eye(8).to(k) / 3)
    marginal = 3 * k @ k.mT + 0.5 * torch.eye(k.shape[2]).to(k)
    values = torch.distributions.MultivariateNormal(0 * v[..., :1].mT, marginal.unsqueeze(2))
    got = {"mean": state.mean, "cov": state.cov[:, :, 0], "surprise": report.surprise.sum((1, 3))}
    want = {"mean": cov @ k.mT @ v / 0.5, "cov": cov, "surprise": -values.log_prob(v.mT).sum(2)}
    assert_close(got, want, torch.float64)


@pytest.mark.parametrize("backend", EXACT)
def test_the_additive_rule_is_causal_linear_attention(backend):
    inputs = make_inputs(Case("additive", dtype=torch.float64))
    q, k = (inputs[name][:, :, [0, 0, 1, 1]] for name in "qk")
    scores = torch.einsum("bthd,bshd->bhts", q, k).tril()
    y, _ = ops.additive(inputs["q"], inputs["k"], inputs["v"], backend=backend)
    want = torch.einsum("bhts,bshm->bthm", scores, inputs["v"])
    assert_close({"y": y}, {"y": want}, torch.float64)


@pytest.mark.parametrize("backend", EXACT)
def test_a_quarter_turn_takes_the_first_channel_to_the_second(backend):
    zero, state = torch.zeros(1, 1, 1, 2), ops.State(torch.tensor([[[[1.0], [0.0]]]]))
    angle = torch.full((1, 1, 1, 1), math.pi / 2)
    _, state = ops.additive(zero, zero, zero[..., :1], angle=angle, state=state, backend=backend)
    torch.testing.assert_close(state.mean.flatten(), torch.tensor([0.0, 1.0]))


@pytest.mark.parametrize("backend", EXACT)
def test_each_noise_group_filters_its_own_channels(backend):
    case = Case("bayesian", backend=backend, dtype=torch.float64, dim=8, state=False, groups=3)
    inputs = make_inputs(case)
    parts = [
        call(case, inputs | {"v": v, "obs_var": obs_var})
        for v, obs_var in zip(inputs["v"].chunk(3, 3), inputs["obs_var"].unbind(3), strict=True)
    ]
    axes = {"y": 3, "mean": 3, "cov": 2}
    want = {name: torch.cat([part[name] for part in parts], axis) for name, axis in axes.items()}
    case.assert_close(call(case, inputs), want)
