"""What a Bayesian memory knows about itself: how sure a read is, and how surprising a write."""

import torch

from memlayers import ops

a, b, unseen = torch.eye(3)
story = [
    ("write A, read A", a, 1.0, a),
    ("write A again", a, 1.0, a),
    ("write A again", a, 1.0, a),
    ("write B, read a key never written", b, -1.0, unseen),
    ("write A with another value", a, -1.0, a),
]
names, keys, values, queries = zip(*story, strict=True)
q, k = (torch.stack(x).view(1, -1, 1, 3) for x in (queries, keys))  # [batch, time, heads, channels]
v = torch.tensor(values).view(1, -1, 1, 1)

y, state, report = ops.bayesian(q, k, v, process_var=1e-3, obs_var=0.1, diagnostics=True)
read, variance, gain, surprise = (
    x.flatten() for x in (y, report.variance, report.gain, report.surprise)
)

print(f"{'':36}{'read':>8}{'variance':>10}{'gain':>8}{'surprise':>10}")
for t, name in enumerate(names):
    print(f"{name:36}{read[t]:8.2f}{variance[t]:10.3f}{gain[t]:8.2f}{surprise[t]:10.2f}")
# A layer gives the same figures: layer(x, diagnostics=True).diagnostics
