"""A memory layer inside your own model, which learns to repeat the token from two steps back."""

import torch
import torch.nn.functional as F
from torch import nn

from memlayers import MemoryLayer

SYMBOLS, WIDTH, DELAY = 16, 32, 2


class Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(SYMBOLS, WIDTH)
        self.memory = MemoryLayer.from_preset("mom", hidden_size=WIDTH, num_heads=2, head_dim=16)
        self.head = nn.Linear(WIDTH, SYMBOLS)

    def forward(self, ids, state=None):
        x = self.embed(ids)
        out = self.memory(x, state)
        return self.head(x + out.hidden), out.state, out.balance_loss


torch.manual_seed(0)
model = Echo()
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-2)
for _ in range(100):
    ids = torch.randint(SYMBOLS, (16, 16))
    logits, _, balance_loss = model(ids)
    loss = F.cross_entropy(logits[:, DELAY:].mT, ids[:, :-DELAY])
    optimiser.zero_grad()
    (loss + 1e-3 * balance_loss).backward()
    optimiser.step()

# The state has a fixed size, so a stream can be fed in pieces of any length.
ids, state, guesses = torch.randint(SYMBOLS, (64, 16)), None, []
with torch.no_grad():
    for piece in ids.split(5, dim=1):
        logits, state, _ = model(piece, state)
        guesses.append(logits.argmax(-1))
accuracy = (torch.cat(guesses, 1)[:, DELAY:] == ids[:, :-DELAY]).float().mean()
print(f"accuracy on a fresh stream: {accuracy:.0%}")
