"""Inputs at the edge of what the 16-bit kernels can do. docs/ops.md lists those that are past it.

Run with `--runxfail` to see their errors.
"""

import pytest
import torch

from memlayers import ops
from support.cases import Case, assert_matches_reference, make_inputs

pytestmark = pytest.mark.gpu
misses = pytest.mark.xfail(raises=AssertionError, strict=True)


def in_bfloat16(rule, dynamics, length):
    case = Case(rule, dynamics, "triton", torch.bfloat16, length=length)
    return case, make_inputs(case)


@pytest.mark.parametrize(
    ("rule", "dynamics"),
    [
        ("delta", "identity"),
        ("delta", "diagonal"),
        ("bayesian", "identity"),
        ("bayesian", "diagonal"),
    ],
)
def test_one_key_written_200_times_with_almost_no_decay(rule, dynamics):
    case, inputs = in_bfloat16(rule, dynamics, 201)
    inputs["k"][:, :200] = inputs["q"][:, 200:]
    inputs["mean"].zero_()
    if dynamics == "diagonal":
        inputs["log_decay"] *= 0.02
    assert_matches_reference(case, inputs)


@misses
def test_noise_far_below_the_prior():
    case, inputs = in_bfloat16("bayesian", "identity", 200)
    inputs["process_var"].fill_(1e-4)
    inputs["obs_var"].fill_(1e-3)
    inputs["cov"][:] = torch.eye(case.dim)
    assert_matches_reference(case, inputs)


def test_such_noise_given_as_numbers_is_computed_in_float32():
    case, inputs = in_bfloat16("bayesian", "identity", 200)

    def run(dtype, device, backend):
        qkv = [inputs[name].to(device, dtype).requires_grad_() for name in "qkv"]
        y = ops.bayesian(*qkv, 1e-4, 1e-3, return_state=False, backend=backend)[0]
        assert y.dtype == dtype
        gradients = torch.autograd.grad(y, qkv, qkv[2].detach().flip(1))
        return dict(zip(["y", "d_q", "d_k", "d_v"], [y, *gradients], strict=True))

    case.assert_close(run(case.dtype, "cuda", "triton"), run(torch.float64, "cpu", "reference"))


@pytest.mark.parametrize("log_decay", [-3, -30])
@pytest.mark.parametrize("dynamics", ["scalar_rotation", "rotation"])
@pytest.mark.parametrize("rule", ["delta", "bayesian"])
def test_the_gradient_of_the_angle_under_strong_decay(rule, dynamics, log_decay):
    case, inputs = in_bfloat16(rule, dynamics, 256)
    inputs["log_decay"].fill_(log_decay)
    assert_matches_reference(case, inputs)


@pytest.mark.parametrize("rate", [0.0, 1e-4, -0.5])
def test_the_gradient_of_a_rate_that_is_not_clearly_positive(rate):
    case, inputs = in_bfloat16("delta", "scalar", 200)
    inputs["rate"][:, ::3] = rate
    assert_matches_reference(case, inputs)
