"""The losses against their plain formulas, on two separate models."""

import pytest
import torch
import torch.nn.functional as F

from memlayers.retrofit import distillation
from memlayers.retrofit.distillation import NEXT_TOKEN, PHASE_A, Distiller, Schedule, Weights
from memlayers.retrofit.surgery import Swap
from memlayers.training.batches import PackedRows
from model.tiny import tokens
from retrofit.teachers import VOCABULARY, memory_teacher


def plain_loss(teacher, student, batch, weights):
    seen = {}

    def keep(mixer, inputs, output):
        seen[mixer] = inputs[0], output.hidden

    pairs = [[model.model.layers[i].mixer for model in (teacher, student)] for i in (1, 2)]
    for pair in pairs:
        for mixer in pair:
            mixer.register_forward_hook(keep)
    log_q, log_p = (model(**batch).logits[:, :-1].log_softmax(2) for model in (teacher, student))
    targets, positions = batch["labels"][:, 1:], batch["labels"].numel()
    kl = (log_q.exp() * (log_q - log_p)).sum(2)[targets >= 0].sum() / positions
    next_token = F.nll_loss(log_p.mT, targets, reduction="sum") / positions
    loss = weights.kl * kl + weights.next_token * next_token
    for old, new in pairs:
        x, wanted = seen[old]
        got = new(x, cu_seqlens=batch["cu_seqlens"]).hidden if weights == PHASE_A else seen[new][1]
        variance = wanted.var((1, 2), correction=0, keepdim=True)
        loss = loss + weights.nmse * ((got - wanted) ** 2 / (variance + 1e-6)).mean() / 2
        loss = loss + weights.cosine * (1 - F.cosine_similarity(got, wanted, dim=2).mean()) / 2
    return loss


@pytest.mark.parametrize(
    "weights", [PHASE_A, Weights(0.8, 0, 0.2), Weights(0.4, 0.5, 0.1), NEXT_TOKEN]
)
def test_the_loss_and_its_gradients_are_the_formulas(weights, monkeypatch):
    monkeypatch.setattr(distillation, "LOGITS_AT_ONCE", 7 * VOCABULARY)
    teacher = memory_teacher(num_hidden_layers=4).double()
    swap = Swap.plan(teacher.config, [1, 2], None, "paper", {})
    layers = swap.new_layers(teacher).double()
    student = swap.at_start(teacher, layers)
    batch = PackedRows(tokens(1, 60)[0].numpy() % 12, end_id=3, context=30)(range(2))

    got = Distiller(teacher, layers)(batch, weights).objective
    got.backward()
    wanted = plain_loss(teacher, student, batch, weights)
    wanted.backward()
    torch.testing.assert_close(got, wanted, rtol=1e-9, atol=0)
    for index, layer in layers.items():
        for name, weight in student.model.layers[int(index)].mixer.named_parameters():
            assert weight.grad.any()
            torch.testing.assert_close(layer.get_parameter(name).grad, weight.grad)


def test_no_logits_are_kept_for_the_backward_pass():
    teacher = memory_teacher()
    layers = Swap.plan(teacher.config, [1], None, "exact", {}).new_layers(teacher)
    batch, shapes = PackedRows(tokens(1, 60)[0].numpy(), 3, 30)(range(2)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape), lambda x: x):
        Distiller(teacher, layers)(batch, Weights(0.4, 0.5, 0.1))
    assert shapes
    assert not [shape for shape in shapes if VOCABULARY in shape]


def test_the_papers_phases_and_the_rising_carry():
    paper = [Schedule(0.0, phase_a=0.25).weights(step, 8) for step in range(8)]
    assert paper == [PHASE_A] * 2 + [(0.8, 0, 0.2, 0)] * 3 + [(0.9, 0, 0.1, 0)] * 3
    carries = [Schedule(0.5, ramp=0.3).carry(step, 10) for step in range(5)]
    assert carries == pytest.approx([0, 0.9, 0.99, 1, 1])
