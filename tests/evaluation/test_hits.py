import math
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import GPT2Config, GPT2LMHeadModel

from memlayers.evaluation import hits
from memlayers.evaluation.perplexity import cut_windows, split_documents


def by_definition(windows, training, max_count):
    counts, distances = Counter(pairwise(training.tolist())), []
    for window in windows:
        latest = {}
        for place, pair in enumerate(pairwise(window.tolist())):
            back = place - latest.get(pair, place)
            distances.append(back if back <= 1024 and counts[pair] <= max_count else 0)
            latest[pair] = place
    return distances


@pytest.mark.parametrize(("symbols", "context", "max_count"), [(3, 7, 430), (50, 3000, 1)])
def test_hits_match_their_definition(symbols, context, max_count, monkeypatch):
    monkeypatch.setattr(hits, "COUNTING_TOKENS", 37)
    rng = np.random.default_rng(0)
    training = (65535 - rng.integers(symbols, size=4000)).astype("<u2")
    texts = [torch.tensor(65535 - rng.integers(symbols, size=size)) for size in (3500, 1, 2, 90)]
    windows = cut_windows(texts, context)
    expected = by_definition(windows, training, max_count)
    assert 0 < np.count_nonzero(expected) < np.count_nonzero(by_definition(windows, training, 1e9))
    assert hits.hit_distances(windows, training, max_count).tolist() == expected


def test_the_threshold_scales_with_the_corpus():
    assert [hits.rare_count(size) for size in (1000, 23_000_000, 130_000_000)] == [1, 3, 16]


def test_any_causal_model_is_scored_by_group(device):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=99, n_positions=80, n_embd=16, n_layer=1, n_head=2)
    model = GPT2LMHeadModel(config).to(device)
    # The hits are 2, at a distance of 70, and 91, at 2. Training has (2, 3) too often.
    stream = np.array([*range(1, 71), 1, 2, 3, 0, 90, 91, 90, 91, 0], "<u2")
    texts, training = split_documents(stream, end_id=0), np.array([2, 3, 2, 3, 1, 2])
    figures = hits.hit_perplexity(model, texts, training, context=80)
    assert model.training
    with torch.no_grad():
        long, short = (
            F.cross_entropy(model.eval()(ids[None, :-1]).logits[0], ids[1:], reduction="none")
            for ids in (text.long().to(device) for text in texts)
        )
    assert list(figures["tokens"].values()) == [77, 2, 75, 1, 1, 0]
    total, far, near = float(long.sum() + short.sum()), float(long[70]), float(short[2])
    means = [total / 77, (far + near) / 2, (total - far - near) / 75, near, far]
    *scored, empty = figures["perplexity"].values()
    assert scored == pytest.approx(list(map(math.exp, means)), rel=1e-4) and empty is None
    with pytest.raises(ValueError, match="at most 80 tokens"):
        hits.hit_perplexity(model, [torch.ones(200)], training, context=100)
