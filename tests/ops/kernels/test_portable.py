"""On Hopper, Gluon takes the common calls. Other GPUs and Triton releases run these kernels."""

import pytest
import torch

from support.cases import Case, assert_matches_reference, make_inputs

tiling = pytest.importorskip("memlayers.ops.kernels.tiling")

SHAPE = {"backend": "triton", "dtype": torch.bfloat16, "key_heads": 1, "heads": 1, "length": 200}


@pytest.mark.gpu
@pytest.mark.parametrize("shared_memory", [227 * 1024, 99 * 1024])
@pytest.mark.parametrize(
    "case",
    [
        Case("additive", dim=128, width=128, **SHAPE),
        Case("delta", dim=256, width=192, **SHAPE),
        Case("delta", "diagonal", dim=128, width=128, **SHAPE),
        Case("bayesian", dim=128, width=128, **SHAPE),
    ],
    ids=str,
)
def test_each_tiling_matches_the_token_loop(case, shared_memory, monkeypatch):
    monkeypatch.setattr(tiling, "gpu_of", lambda _: tiling.Gpu(132, shared_memory, hopper=False))
    assert_matches_reference(case, make_inputs(case))
