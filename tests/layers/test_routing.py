import pytest
import torch

from layers.builders import WIDTH, assert_close, build_layer, noise
from memlayers.layers import grouped


def steered(preset, logits, device, **options):
    """A layer and an input for which the router's logits are `logits`, [B, T, 4]."""
    layer = build_layer(preset, **options).to(device)
    scale = max(logits.abs().max().item(), 1.0)
    with torch.no_grad():
        layer.router.weight.copy_(scale * torch.eye(4, WIDTH))
    x = noise(*logits.shape[:2], WIDTH, device=device)
    x[..., :4] = logits / scale
    return layer, x


def test_the_top_scores_are_renormalised(device):
    layer, x = steered("mom", torch.tensor([[[0.15, 0.5, 0.05, 0.3]]]).log(), device)
    route = layer.router(x[0])
    assert route.memories.tolist() == [[1, 3, 4]]
    assert route.weights[0].tolist() == pytest.approx([0.625, 0.375, 1.0])


def test_the_balance_loss_is_the_formula_and_trains_the_router(device):
    scores = torch.tensor([[[0.5, 0.3, 0.15, 0.05], [0.1, 0.6, 0.25, 0.05], [0.1, 0.1, 0.1, 0.7]]])
    layer, x = steered("mom", scores.log(), device)
    out = layer(x, attention_mask=torch.tensor([[1, 1, 0]], device=device))
    assert out.memories.tolist() == [[[0, 1], [1, 2], [-1, -1]]]
    assert out.balance_loss.item() == pytest.approx(4 * (0.5 * 0.3 + 1.0 * 0.45 + 0.5 * 0.2))
    assert torch.autograd.grad(out.balance_loss, layer.router.weight)[0].any()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize("preset", ["mom", "mom_gla", "mom_bayesian"])
def test_unused_memories_stay_empty_and_get_zero_gradients(preset, top_k, autocast, device):
    logits = torch.tensor([-1e4, 1e4, 1e4 - 1, -1e4]).expand(2, 12, 4)
    layer, x = steered(preset, logits, device, top_k=top_k)
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        out = layer(x)
    (out.hidden.sum() + out.balance_loss).backward()
    used = [False, True, top_k == 2, False, True]
    assert out.hidden.isfinite().all()
    assert out.balance_loss.item() == pytest.approx(4 if top_k == 2 else 4 * 0.731, rel=1e-2)
    assert all(weight.grad.isfinite().all() for weight in layer.parameters())
    for per_memory in (layer.memory_proj.weight.grad, out.state.mean, out.state.conv):
        assert per_memory.flatten(1).any(1).tolist() == used


@torch.no_grad()
def test_a_memory_stands_still_for_tokens_that_go_elsewhere(device):
    logits = torch.tensor([[[2.0, 1, 0, 0]] * 5 + [[0, 0, 1, 2]] * 5])
    layer, x = steered("mom_bayesian", logits, device)
    for after, before in zip(layer(x).state, layer(x[:, :5]).state, strict=True):
        assert_close(after[:2], before[:2], torch.float32)


@pytest.mark.parametrize("sizes", [[9, 0, 30, 1], [0, 0, 83, 0], [0, 1, 0, 1], [17, 17, 17, 17]])
@pytest.mark.parametrize("way", ["slabs", "tiles", "kernel"])
def test_each_way_of_the_grouped_product(way, sizes, device):
    dtype = torch.bfloat16 if way == "kernel" else torch.float32
    x = noise(sum(sizes), 32, device=device, dtype=dtype).requires_grad_()
    weight = noise(4, 48, 32, device=device, dtype=dtype, seed=2).requires_grad_()
    sizes = torch.tensor([0, *sizes], device=device)
    borders, rows = sizes.cumsum(0).int(), torch.arange(len(x), device=device)
    if way != "kernel":
        got = getattr(grouped, f"_product_by_{way}")(x, weight, borders)
    elif grouped._has_grouped_kernel(x):
        got = grouped._ProductByKernel.apply(x, weight, borders[1:].clone(), rows, rows)
    else:
        pytest.skip("this device has no grouped kernel")
    expected = torch.einsum(
        "roi,ri->ro", weight.double().repeat_interleave(sizes[1:], 0), x.double()
    )
    assert_close(got, expected, dtype)
    cotangent = noise(*got.shape, device=device, dtype=dtype, seed=3)
    gradients = [torch.autograd.grad(y, [x, weight], cotangent.to(y)) for y in (got, expected)]
    for gradient, reference in zip(*gradients, strict=True):
        assert_close(gradient, reference, dtype, gradient=True)
