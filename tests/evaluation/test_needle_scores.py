import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from layers.builders import randomise
from memlayers import MemoryConfig, MemoryForCausalLM
from memlayers.evaluation import needles as scoring
from memlayers.evaluation.needle_plot import plot_needles
from memlayers.evaluation.needles import Outcome, score_needles, summarise
from memlayers.tasks.needles import Needles
from memlayers.training.documents import Piece
from memlayers.training.tokenizer import learn_tokenizer
from training.samples import documents


@pytest.fixture(scope="module")
def needles():
    tokenizer = learn_tokenizer((Piece(text, True) for text in documents()), 300)
    return Needles(tokenizer, np.array(tokenizer.encode(" ".join(documents(9)))))


def build(kind, vocab_size):
    torch.manual_seed(0)
    if kind == "llama":
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        config = LlamaConfig(
            vocab_size=vocab_size, num_hidden_layers=1, initializer_range=0.5, **sizes
        )
        return LlamaForCausalLM(config)
    config = MemoryConfig.from_preset(kind, "tiny", vocab_size=vocab_size, num_hidden_layers=1)
    return randomise(MemoryForCausalLM(config))


@pytest.mark.parametrize("kind", ["bayesian", "llama"])
def test_replies_are_greedy_whatever_the_models_own_settings(needles, kind, device):
    tokenizer = needles.tokenizer
    model = build(kind, len(tokenizer)).to(device)
    model.generation_config.update(do_sample=True, repetition_penalty=9.0)
    outcomes = score_needles(model, needles, [260], 3, ["single_2"], batch_size=2)
    ids = torch.tensor(needles.samples("single_2", 260, 3)[1].prompt, device=device).long()
    start = len(ids)
    with torch.no_grad():
        while len(ids) < 260 and ids[-1] != tokenizer.eos_token_id:
            ids = torch.cat([ids, model(ids[None]).logits[0, -1:].argmax(-1)])
    assert outcomes[1].reply == tokenizer.decode(ids[start:], skip_special_tokens=True) != ""
    assert [outcome.found for outcome in outcomes] == [[False]] * 3


def test_a_reader_of_the_last_half_finds_the_deep_needles(needles, monkeypatch):
    def last_half(model, tokenizer, prompts, tokens):
        return [text.upper() for text in tokenizer.batch_decode(prompts[:, 2000:].tolist())]

    monkeypatch.setattr(scoring, "_replies", last_half)
    records = summarise(score_needles(build("llama", 300), needles, [4000], 10))
    assert [record["samples"] for record in records] == [10] * 6 + [60]
    assert [sum(record["needles_by_depth"]) for record in records] == [10] * 4 + [40, 40, 120]
    for record in records:
        assert record["by_depth"][:4] == [0] * 4 and record["by_depth"][6:] == [100] * 4


def outcomes_of(single, multi):
    return [Outcome("single_1", 9, ["1"], [0.05], [found], "") for found in single] + [
        Outcome("multi_value", 9, ["1", "2"], [0.0, 0.95], found, "") for found in multi
    ]


def test_gains_are_paired_and_tasks_weigh_the_same():
    old = outcomes_of([False, False, True, True], [[False, False], [True, False]])
    new = outcomes_of([True, False, True, True], [[True, False], [True, True]])
    single, multi, mean = records = summarise(new, baseline=old)
    assert [record["score"] for record in records] == [25, 50, 37.5]
    margins = [single["margin"], multi["margin"], mean["margin"]]
    assert margins == pytest.approx([1.96 * 25, 0, 1.96 * 25 / 2], rel=1e-4)
    assert mean["by_depth"] == [37.5] + [None] * 9 and multi["by_depth"][9] == 50
    assert mean["needles_by_depth"] == [6] + [0] * 8 + [2]
    with pytest.raises(ValueError, match="other samples"):
        summarise(new, baseline=old[::-1])

    figure = plot_needles(records, title=r"runs/$\x$", gains=True)
    figure.draw_without_rendering()
    assert [text.get_text() for text in figure.axes[0].texts[:4]] == ["+25.0", "n=4", "–", "n=0"]
