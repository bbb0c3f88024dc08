from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from memlayers import ops
from memlayers.dropin import patch_qwen
from support.tolerances import assert_close

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "initializer_range": 0.2,
}
DENSE = {"intermediate_size": 48}
EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
MODELS = {"qwen3_next": DENSE | EXPERTS, "qwen3_5_text": DENSE, "qwen3_5_moe_text": EXPERTS}


@pytest.mark.parametrize("kind", MODELS)
def test_the_same_logits_gradients_and_text(kind, device):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES, **MODELS[kind])
    model = AutoModelForCausalLM.from_config(config).to(device).eval()
    model.model.layers[0].linear_attn.A_log.data.fill_(-3)  # so that the state matters
    ids = torch.randint(50, (2, 70), device=device)

    def run():
        logits = model(ids).logits
        names, weights = zip(*model.named_parameters(), strict=True)
        gradients = torch.autograd.grad(logits.square().mean(), weights)
        steps = model.generate(
            ids, max_new_tokens=3, output_logits=True, return_dict_in_generate=True
        )
        results = {"logits": logits, "decoded": torch.stack(steps.logits)}
        return results | {f"d_{name}": x for name, x in zip(names, gradients, strict=True)}

    with mock.patch.object(ops, "delta", wraps=ops.delta) as delta:
        with patch_qwen():
            got = run()
        assert delta.call_count == 4  # the pass, the prompt and two steps
        want = run()
        assert delta.call_count == 4
    assert_close(got, want, torch.float32)
