"""Distillation as a loss for the one training loop, and its schedule."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memlayers.layers import MemoryLayer, Sequences
from memlayers.layers.linear import uses_kernels, widen
from memlayers.model import MemoryForCausalLM
from memlayers.model.decoder import MemoryPreTrainedModel, mix
from memlayers.tasks import IGNORED
from memlayers.training.losses import Batch, Loss

VARIANCE_FLOOR = 1e-6
LOGITS_AT_ONCE = 1 << 25
LONGEST_HORIZON = 1000.0  # 1 / (1 − κ) grows geometrically to this, and then κ becomes 1


class Weights(NamedTuple):
    """Of the loss's terms."""

    kl: float = 0.0
    next_token: float = 0.0
    nmse: float = 0.0
    cosine: float = 0.0

    def total(self, terms: dict[str, Tensor]) -> Any:
        return sum(getattr(self, name) * term for name, term in terms.items())


PHASE_A = Weights(nmse=1.0, cosine=0.05)
PHASE_B = (Weights(kl=0.8, nmse=0.2), Weights(kl=0.9, nmse=0.1))
NEXT_TOKEN = Weights(next_token=1.0)


@dataclass(frozen=True)
class Schedule:
    """Each is a share: of the loss, and of the steps."""

    next_token: float
    phase_a: float = 0.0
    ramp: float = 0.0

    def weights(self, step: int, steps: int) -> Weights:
        first = round(self.phase_a * steps)
        if step < first:
            return PHASE_A
        kl, _, nmse, _ = PHASE_B[step >= (first + steps) / 2]
        imitation = 1 - self.next_token
        return Weights(kl * imitation, self.next_token, nmse * imitation)

    def carry(self, step: int, steps: int) -> float:
        progress = step / max(1, int(self.ramp * steps))
        return 1 - LONGEST_HORIZON**-progress if progress < 1 else 1.0


class Distiller(MemoryPreTrainedModel):
    """A frozen teacher and the new mixers. The student is the teacher's own blocks around those."""

    def __init__(self, teacher: MemoryForCausalLM, layers: nn.ModuleDict) -> None:
        super().__init__(teacher.config)
        self.teacher, self.layers = teacher.requires_grad_(False), layers

    def forward(self, batch: Batch, weights: Weights) -> Loss:
        decoder: Any = self.teacher.model
        backend, indices = self.config.backend, [int(index) for index in self.layers]
        # In phase A each new layer reads the teacher's input, and nothing reads its output.
        joint = bool(weights.kl or weights.next_token)
        student = teacher = decoder.embed_tokens(batch["input_ids"]).detach()
        sequences = Sequences.of(teacher, cu_seqlens=batch["cu_seqlens"])
        arguments = None, sequences, False, backend
        pairs, balances = [], []
        for index, block in enumerate(decoder.layers[: None if joint else max(indices) + 1]):
            layer = self.layers[str(index)] if index in indices else None
            if weights.kl or weights.nmse or index < min(indices):
                with torch.no_grad():
                    teacher, _, _, normed, wanted = block(teacher, *arguments)
            if index < min(indices):  # so far, the two are one model
                student = teacher
            elif joint:
                student, balance, _, _, output = block(student, *arguments, stand_in=layer)
            elif layer is not None:
                output, _, balance, *_ = mix(layer, normed, *arguments)
            if layer is not None and weights.nmse:
                pairs.append((widen(output), widen(wanted)))
            if isinstance(layer, MemoryLayer) and layer.config.routed:
                balances.append(balance)

        terms = {}
        targets = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED).flatten()
        count = (targets != IGNORED).sum()
        if weights.nmse:
            terms["nmse"] = torch.stack([normalised_error(*pair) for pair in pairs]).mean()
        if weights.cosine:
            cosines = [F.cosine_similarity(*pair, dim=-1).mean() for pair in pairs]
            terms["cosine"] = 1 - torch.stack(cosines).mean()
        objective = weights.total(terms)
        if joint:
            fused = uses_kernels(backend, student)
            student = decoder.norm(student, fused).flatten(0, 1)
            teacher = decoder.norm(teacher, fused).flatten(0, 1) if weights.kl else None
            head = self.teacher.lm_head.weight
            total, sums = output_losses(student, teacher, head, targets, weights)
            # By positions, as in `next_token_loss`, so that a batch may be split in any way.
            objective = objective + total / len(targets)
            terms |= {name: value / count.clamp(min=1) for name, value in sums.items()}
        terms["loss"] = weights.total(terms)
        if balances:
            terms["balance_loss"] = torch.stack(balances).mean()
            objective = objective + self.config.balance_weight * terms["balance_loss"]
        return Loss(objective, terms, count)


def normalised_error(output: Tensor, wanted: Tensor) -> Tensor:
    """The paper's nMSE of [B, T, C]. Each row has its own variance, so rows stay independent."""
    errors = F.mse_loss(output, wanted, reduction="none").mean((1, 2))
    return (errors / (wanted.var((1, 2), correction=0) + VARIANCE_FLOOR)).mean()


def output_losses(
    student: Tensor, teacher: Tensor | None, head: Tensor, targets: Tensor, weights: Weights
) -> tuple[Tensor, dict[str, Tensor]]:
    """The weighted sum of KL(teacher ‖ student) and cross-entropy over tokens, and each sum.

    The logits are made from the last hidden states, [tokens, C], a few at a time. The head is
    frozen, so each piece's gradient is found at once, and no logits wait for the backward pass.
    """
    device, size = student.device.type, max(1, LOGITS_AT_ONCE // len(head))
    if torch.is_autocast_enabled(device):
        head = head.to(torch.get_autocast_dtype(device))
    trains, wide = student.requires_grad, widen(student[:0]).dtype
    cross_entropies, divergences, gradients = [], [], []
    with torch.no_grad():
        counted, chosen = (targets != IGNORED)[:, None], targets.clamp(min=0)[:, None]
        for rows in (slice(start, start + size) for start in range(0, len(student), size)):
            log_p = F.linear(student[rows], head).log_softmax(1, wide)
            cross_entropies.append(-log_p.gather(1, chosen[rows]))
            if teacher is not None:
                log_q = F.linear(teacher[rows], head).log_softmax(1, wide)
                q = log_q.exp()
                divergences.append(log_q.sub_(log_p).mul_(q).sum(1, keepdim=True))
            if trains:
                error = log_p.exp_().mul_(weights.kl + weights.next_token)
                if teacher is not None:
                    error.sub_(q.mul_(weights.kl))
                error.scatter_(1, chosen[rows], error.gather(1, chosen[rows]) - weights.next_token)
                gradients.append(error.to(head.dtype) @ head)
        parts = {"next_token": cross_entropies, "kl": divergences}
        sums = {name: (torch.cat(x) * counted).sum() for name, x in parts.items() if x}
    total = weights.total(sums)
    if trains:  # a term that is zero, and has the wanted gradient
        total = total + ((student - student.detach()) * (torch.cat(gradients) * counted)).sum()
    return total, sums
