"""Static shapes, no graph break and no wait on the host."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from layers.builders import assert_close
from memlayers.layers import PRESETS
from model.tiny import build_hybrid, build_model, tokens


def pack(length, device, first=3):
    ids = tokens(2, length, device, seed=first)
    borders = [0, first, length, 2 * length, 2 * length]
    cu_seqlens = torch.tensor(borders, device=device, dtype=torch.int32)
    return {"input_ids": ids, "labels": ids, "cu_seqlens": cu_seqlens}


def loss_and_gradients(model, batch):
    loss = model(**batch).loss
    return loss, *torch.autograd.grad(loss, list(model.parameters()))


def test_one_graph_serves_every_routing_packing_and_length(device):
    torch.compiler.reset()
    model, counter = build_hybrid(device).train(), CompileCounter()
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for batch in (pack(9, device), pack(9, device, first=6), pack(70, device)):
        results = [loss_and_gradients(each, batch) for each in (compiled, model)]
        for got, expected in zip(*results, strict=True):
            assert_close(got, expected, torch.float32, bayesian=True)
    assert counter.frame_count == 1


def test_every_preset_traces_to_one_graph_with_padding_and_positions(device):
    torch.compiler.reset()
    mixers = [*PRESETS, "attention"]
    model = build_model("mom", device, mixers=mixers, num_hidden_layers=len(mixers)).train()
    ids = tokens(1, 6, device)
    positions = torch.tensor([[0, 0, 1, 2, 0, 1]], device=device)
    mask = torch.tensor([[0, 1, 1, 1, 1, 1]], device=device)
    batch = {"input_ids": ids, "labels": ids, "position_ids": positions, "attention_mask": mask}
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    results = [loss_and_gradients(each, batch) for each in (compiled, model)]
    for got, expected in zip(*results, strict=True):
        assert_close(got, expected, torch.float32, bayesian=True)


@pytest.mark.gpu
def test_a_training_step_never_waits_and_replays_from_a_cuda_graph():
    model, batch = build_hybrid("cuda").train(), pack(40, "cuda")

    def step():
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = model(**batch).loss
        return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]

    step()  # compiles the kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for name, tensor in pack(40, "cuda", first=17).items():
        batch[name].copy_(tensor)
    graph.replay()
    for got, expected in zip(replayed, step(), strict=True):
        assert_close(got, expected, torch.bfloat16)


def test_the_fused_kernels_trace_to_one_graph_with_their_backward(device):
    pytest.importorskip("triton")
    torch.compiler.reset()
    options = {"num_hidden_layers": 1, "num_heads": 1, "num_memories": 2, "top_k": 1}
    model, batch = build_model("mom", device, backend="triton", **options).train(), pack(5, device)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    got = loss_and_gradients(compiled, batch)
    model.config.backend = "chunked"
    for part, expected in zip(got, loss_and_gradients(model, batch), strict=True):
        assert_close(part, expected, torch.float32)
