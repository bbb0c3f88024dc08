import pytest
import torch
import torch.nn.functional as F

from layers.builders import assert_close
from memlayers.model import PRESETS
from model.tiny import build_hybrid, build_model, tokens


def same(got, expected):
    assert_close(got, expected, torch.float32, bayesian=True)


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_trains_all_its_weights_on_a_pack_under_autocast(preset, device):
    model, ids = build_model(preset, device).train(), tokens(2, 12, device)
    cu_seqlens = torch.tensor([0, 5, 12, 24, 24], device=device, dtype=torch.int32)
    with torch.autocast(ids.device.type, torch.bfloat16):
        out = model(ids, labels=ids, cu_seqlens=cu_seqlens)
    out.loss.backward()
    assert out.past_key_values is None and out.loss.dtype == torch.float32
    assert (out.balance_loss > 0) == preset.startswith("mom")
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())


@torch.no_grad()
def test_the_loss_is_cross_entropy_plus_the_mean_balance_of_routed_layers(device):
    model, ids, balances = build_hybrid(device, balance_weight=0.5), tokens(2, 9, device), []
    router_layer = model.model.layers[0].mixer
    router_layer.register_forward_hook(lambda _, __, out: balances.append(out.balance_loss))
    out = model(ids, labels=ids)
    same(out.lm_loss, F.cross_entropy(out.logits[:, :-1].mT, ids[:, 1:]))
    same(out.balance_loss, balances[0])
    same(out.loss, out.lm_loss + 0.5 * out.balance_loss)


@torch.no_grad()
def test_packing_and_padding_give_the_same_logits_and_losses(device):
    model, ids, lengths = build_hybrid(device), tokens(2, 10, device), [3, 7, 1, 9]
    documents = ids.flatten().split(lengths)
    positions = torch.cat([torch.arange(n, device=device) for n in lengths]).view(2, 10)
    packed = model(ids, labels=ids, position_ids=positions)
    cu_seqlens = torch.tensor([0, 3, 10, 11, 20, 20], device=device)
    same(model(ids, labels=ids, cu_seqlens=cu_seqlens).loss, packed.loss)
    for side in ("left", "right"):
        rows = torch.nn.utils.rnn.pad_sequence(documents, batch_first=True, padding_side=side)
        padded = model(rows, attention_mask=rows != 0, labels=rows)
        same(padded.logits[rows != 0], packed.logits.flatten(0, 1))
        same(padded.lm_loss, packed.lm_loss)
        same(padded.balance_loss, packed.balance_loss)


def test_a_batch_of_only_padding_has_zero_loss_and_gradients(device):
    model, ids = build_hybrid(device).train(), tokens(2, 4, device)
    loss = model(ids, attention_mask=torch.zeros_like(ids), labels=ids).loss
    loss.backward()
    assert loss == 0 and not any(weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize("way", ["accumulation", "checkpointing", "reentrant checkpointing"])
def test_saving_memory_changes_neither_losses_nor_gradients(way, device):
    whole, saving = (build_hybrid(device, balance_weight=1.0).train() for _ in range(2))
    ids = tokens(4, 8, device)
    expected = whole(ids, labels=ids)
    expected.loss.backward()
    if way == "accumulation":
        outs = [saving(part, labels=part, num_items_in_batch=4 * 7) for part in ids.split([1, 3])]
    else:
        saving.gradient_checkpointing_enable({"use_reentrant": way.startswith("reentrant")})
        outs = [saving(ids, labels=ids)]
    sum(out.loss for out in outs).backward()
    same(sum(out.balance_loss for out in outs), expected.balance_loss)
    same(sum(out.loss for out in outs), expected.loss)
    for got, reference in zip(saving.parameters(), whole.parameters(), strict=True):
        same(got.grad, reference.grad)


def test_bad_inputs_are_named():
    model, ids = build_model("mom"), tokens(2, 4)
    with pytest.raises(ValueError, match=r"input_ids must be \[batch, time\], got \[4\]"):
        model(ids[0])
    with pytest.raises(ValueError, match="exactly one of input_ids and inputs_embeds"):
        model()
    with pytest.raises(ValueError, match=r"labels must have shape \[2, 4\], got \[2, 3\]"):
        model(ids, labels=ids[:, 1:])
