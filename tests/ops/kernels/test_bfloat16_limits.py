"""Inputs on which the 16-bit kernels miss the tolerances. docs/ops.md lists them with their errors.

Each is expected to fail. Run with `--runxfail` to see the errors.
"""

import pytest
import torch

from support.cases import Case, assert_matches_reference, make_inputs

pytestmark = [pytest.mark.gpu, pytest.mark.xfail(raises=AssertionError, strict=True)]


def in_bfloat16(rule, dynamics, length):
    case = Case(rule, dynamics, "triton", torch.bfloat16, length=length)
    return case, make_inputs(case)


@pytest.mark.parametrize(
    ("rule", "dynamics"),
    [("delta", "diagonal"), ("bayesian", "identity"), ("bayesian", "diagonal")],
)
def test_one_key_written_200_times_with_almost_no_decay(rule, dynamics):
    case, inputs = in_bfloat16(rule, dynamics, 201)
    inputs["k"][:, :200] = inputs["q"][:, 200:]
    inputs["mean"].zero_()
    if dynamics == "diagonal":
        inputs["log_decay"] *= 0.02
    assert_matches_reference(case, inputs)


def test_noise_far_below_the_prior():
    case, inputs = in_bfloat16("bayesian", "identity", 200)
    inputs["process_var"].fill_(1e-4)
    inputs["obs_var"].fill_(1e-3)
    inputs["cov"][:] = torch.eye(case.dim)
    assert_matches_reference(case, inputs)


def test_the_gradient_of_the_angle_under_strong_decay():
    case, inputs = in_bfloat16("delta", "scalar_rotation", 256)
    inputs["log_decay"].fill_(-3)
    assert_matches_reference(case, inputs)
