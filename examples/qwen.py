"""Times a small Qwen3-Next with and without our gated delta rule: python qwen.py [TOKENS]"""

import sys

import torch
from torch.utils.benchmark import Timer
from transformers import Qwen3NextConfig, Qwen3NextForCausalLM

from memlayers.dropin import patch_qwen

GPU = torch.cuda.is_available()
device, dtype = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float32)
batch, width = (4, 1024) if GPU else (1, 256)
config = Qwen3NextConfig(
    vocab_size=1024,
    hidden_size=width,
    intermediate_size=2 * width,
    num_hidden_layers=4,  # three of the gated delta rule, and one of attention
    mlp_only_layers=[0, 1, 2, 3],
    num_attention_heads=4,
    head_dim=64,
    linear_num_key_heads=width // 128,
    linear_num_value_heads=width // 64,
)
torch.manual_seed(0)
model = Qwen3NextForCausalLM(config).to(device, dtype)
ids = torch.randint(1024, (batch, int(sys.argv[1]) if sys.argv[1:] else 2048), device=device)


def step():
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    return loss.item()


def report(name):
    timer = Timer("step()", globals={"step": step}, num_threads=torch.get_num_threads())
    seconds, loss = timer.timeit(5).mean, step()
    print(f"{name}: loss {loss:.5f}, {1e3 * seconds:,.0f} ms forward and backward")
    return loss


theirs = report("transformers")
with patch_qwen():
    ours = report("memlayers")
