"""A first call compiles ahead, and later ones skip Triton's own checks. Neither may show."""

import pytest
import torch

from support.cases import Case, assert_matches_reference, evaluate, make_inputs

pytestmark = pytest.mark.gpu
CASE = Case("bayesian", backend="triton", dtype=torch.bfloat16, length=40, borders=(0, 9, 9, 33))


@pytest.fixture(autouse=True)
def first_call(monkeypatch):
    monkeypatch.setattr("memlayers.ops.kernels.rehearsal._rehearsed", set())


def test_anomaly_detection_finds_no_unfilled_buffer():
    inputs = make_inputs(CASE)
    torch.full((1 << 17,), torch.nan, device="cuda")  # freed at once, for the buffers to reuse
    with torch.autograd.set_detect_anomaly(True):
        assert_matches_reference(CASE, inputs)


def test_the_callers_hooks_see_the_same_on_a_first_call_as_on_the_next():
    inputs, counts = make_inputs(CASE), []

    def count(tensor):
        counts[-1] += 1
        return tensor.detach()

    for _ in range(2):
        counts.append(0)
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            evaluate(CASE, inputs)
    assert counts[0] == counts[1] > 0


def test_tensors_that_start_between_blocks_of_16_bytes():
    inputs = make_inputs(CASE)
    assert_matches_reference(CASE, inputs)
    for name in ("q", "k", "v"):
        flat = inputs[name].flatten()
        inputs[name] = torch.cat([flat[:1], flat])[1:].view_as(inputs[name])
    assert_matches_reference(CASE, inputs)
