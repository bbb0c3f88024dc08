from unittest.mock import Mock

import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRotaryEmbedding

from layers.builders import WIDTH, assert_close, build_layer, noise
from memlayers.layers import attention
from memlayers.layers.sequences import Sequences


@torch.no_grad()
def test_it_is_llamas_attention():
    layer, x = build_layer("attention"), noise(2, 11, WIDTH)
    config = LlamaConfig(hidden_size=WIDTH, num_attention_heads=2, attn_implementation="sdpa")
    llama = LlamaAttention(config, 0)
    weights = [*layer.in_proj.weight.chunk(3), layer.out_proj.weight]
    llama.load_state_dict({f"{n}_proj.weight": w for n, w in zip("qkvo", weights, strict=True)})
    rotation = LlamaRotaryEmbedding(config)(x, torch.arange(11)[None])
    expected = llama(x, position_embeddings=rotation, attention_mask=None)[0]
    assert_close(layer(x).hidden, expected, torch.float32)


def run_pack(layer, length, device):
    """The output, the input's gradient, and the bytes saved for the backward."""
    x, saved = noise(1, length, WIDTH, device=device).requires_grad_(), {}
    cu_seqlens = torch.tensor([0, 5, 40, length], device=device)

    def save(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        hidden = layer(x, None, x[..., 0] > -2, cu_seqlens, return_state=False).hidden
    return hidden, torch.autograd.grad(hidden.square().sum(), x)[0], sum(saved.values())


def test_a_long_padded_pack_goes_block_by_block_in_linear_memory(monkeypatch, device):
    layer = build_layer("attention").to(device)
    *whole, _ = run_pack(layer, 200, device)
    monkeypatch.setattr(attention, "QUERY_BLOCK", 64)
    *blocked, saved = run_pack(layer, 200, device)
    for got, expected in zip(blocked, whole, strict=True):
        assert_close(got, expected, torch.float32)
    assert run_pack(layer, 800, device)[2] <= 4 * saved


def test_a_pack_goes_by_sequence_and_keeps_a_nan_to_its_own(monkeypatch, device):
    layer, x = build_layer("attention").to(device), noise(4, 70, WIDTH, device=device)
    cu_seqlens = torch.tensor([0, 0, 1, 40, 70, 70, 130], device=device)  # a tail of over two rows

    def run(x, autocast, mask=None):
        x = x.clone().requires_grad_()
        with torch.autocast(device.type, torch.bfloat16, autocast):
            hidden = layer(x, None, mask, cu_seqlens, return_state=False).hidden.float()
        return hidden, torch.autograd.grad(hidden, x, noise(*x.shape, device=device, seed=3))[0]

    expected = run(x, False, mask=torch.ones(4, 70, device=device))
    monkeypatch.delattr(attention, "_attend_in_blocks")
    x[0, 0] = torch.nan
    for got, want, gradient in zip(run(x, True), expected, (False, True), strict=True):
        got, want = got.flatten(0, 1)[1:], want.flatten(0, 1)[1:]
        assert_close(got, want, torch.bfloat16, gradient=gradient)


def test_a_masked_pack_neither_spreads_a_nan_nor_hides_one(device):
    layer, x = build_layer("attention").to(device), noise(1, 8, WIDTH, device=device)
    cu_seqlens, real = torch.tensor([0, 4, 8], device=device), torch.arange(8, device=device) > 0

    def run():
        return layer(x.requires_grad_(), None, real[None], cu_seqlens, return_state=False).hidden

    dy = torch.ones_like(x)
    (clean,) = torch.autograd.grad(run(), x, dy)
    dy[0, 6] = torch.nan
    (dx,) = torch.autograd.grad(run(), x, dy)
    assert_close(dx[:, :4], clean[:, :4], torch.float32)
    assert dx[0, 6].isnan().all()

    layer.in_proj.weight.data[0, 0] = torch.nan
    assert run()[0, real].isnan().all()


@pytest.mark.parametrize(("total", "suits"), [(16, True), (1024, True), (8 * 2048, False)])
def test_flash_attention_is_not_given_a_sequence_for_each_token(monkeypatch, total, suits):
    """A compiled call with `position_ids` has that many, and each would cost 128 tokens' memory."""
    monkeypatch.setattr(attention, "generation_of", lambda gpu: 9)
    q = Mock(is_cuda=True, shape=(8, 16, 2048, 64), element_size=lambda: 2)
    sequences = Sequences(total, None, (8, 2048), q.device, packed=True, masked=False)
    assert attention._suits_flash(q, sequences) == suits


def test_packs_that_it_cannot_serve_are_refused():
    layer, x = build_layer("attention"), noise(2, 4, WIDTH)
    with pytest.raises(ValueError, match="no state for packed sequences"):
        layer(x, cu_seqlens=torch.tensor([0, 2, 4, 8]))
    with pytest.raises(ValueError, match="border at the start of every row"):
        layer(x, cu_seqlens=torch.tensor([0, 2, 8]), return_state=False)
