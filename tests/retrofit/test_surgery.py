import json

import pytest
import torch

from memlayers import MemoryConfig, MemoryForCausalLM
from memlayers.retrofit import load_teacher, start_student
from memlayers.retrofit.surgery import Swap
from model.tiny import tokens
from retrofit.teachers import llama_teacher, memory_teacher


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def assert_same_logits(student, teacher):
    ids = tokens(2, 150)
    torch.testing.assert_close(student(ids).logits, teacher(ids).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("old", "old_options", "new", "options"),
    [
        ("gated_deltanet", {}, None, {}),
        ("gated_deltanet", {"expand_v": 2.0, "num_key_heads": 1, "conv_size": 0}, None, {}),
        ("gated_deltanet", {}, "bayesian", {"learned_carry": False, "noise_groups": 2}),
        ("gated_deltanet", {}, "mom", {}),
        ("gated_deltanet", {}, "mom_bayesian", {"num_memories": 3}),
        ("deltanet", {}, None, {}),
        ("kda", {"dynamics_rank": 4}, None, {}),
        ("mom", {"num_memories": 3, "shared_memory": False}, None, {}),
        ("gla", {}, "mom_gla", {}),
        ("bayesian", {"carry": 0.5}, "mom_bayesian", {}),
    ],
)
def test_the_exact_start_gives_the_teachers_logits(tmp_path, old, old_options, new, options):
    teacher = memory_teacher(old, **old_options)
    student = start_student(teacher, [0, 2], new, "exact", **options)
    changed = new or ("mom_bayesian" if old == "mom" else "bayesian")
    assert student.config.mixers == [changed, old, changed]
    assert student.lm_head.weight.data_ptr() == teacher.lm_head.weight.data_ptr()
    assert_same_logits(student, teacher)
    student.save_pretrained(tmp_path)
    assert_same_logits(MemoryForCausalLM.from_pretrained(tmp_path), teacher)


@pytest.mark.parametrize(
    ("old", "new", "start", "options", "learned"),
    [
        ("gated_deltanet", "bayesian", "auto", {}, True),
        ("mom", "mom_bayesian", "exact", {}, True),
        ("gated_deltanet", "bayesian", "auto", {"learned_carry": False}, False),
        ("gated_deltanet", "bayesian", "paper", {}, False),
        ("gated_deltanet", "mom", "exact", {}, False),
        ("bayesian", "mom_bayesian", "exact", {}, False),
        ("transformer", "bayesian", "auto", {}, False),
    ],
)
def test_a_carry_that_rises_is_learned_by_default(old, new, start, options, learned):
    swap = Swap.plan(MemoryConfig.from_preset(old, "tiny"), [1], new, start, options)
    assert swap.config.layer_config(new).learned_carry == learned


@pytest.mark.parametrize("learned", [False, True])
def test_a_student_can_be_the_next_teacher(learned):
    teacher = start_student(memory_teacher(), [1], start="paper", learned_carry=learned)
    assert_same_logits(start_student(teacher, [2], start="exact"), teacher)
    with pytest.raises(ValueError, match="another rule"):
        start_student(teacher, [1, 2], start="exact")


def test_the_papers_start_is_the_papers_layer_with_the_teachers_projections():
    teacher = memory_teacher()
    old, new = (
        m.model.layers[1].mixer for m in (teacher, start_student(teacher, [1], None, "paper"))
    )
    assert new.config.carry == 1
    assert new.rule.write_bias.tolist() == pytest.approx([-3.8, -3.8])
    for name, weight in old.projections().items():
        assert torch.equal(new.projections()[name], weight)


@pytest.mark.parametrize(("depth", "layers"), [(24, [5, 11, 17, 23]), (13, [5, 11]), (4, [3])])
def test_every_sixth_layer_is_the_default(depth, layers):
    config = MemoryConfig.from_preset("gated_deltanet", "tiny", num_hidden_layers=depth)
    assert Swap.plan(config, [], None, "auto", {}).layers == layers


@pytest.mark.parametrize(
    ("old", "arguments", "options", "message"),
    [
        ("gated_deltanet", ([3],), {}, "layer 3 is out of range: the teacher has 0 to 2"),
        ("gated_deltanet", ([-1],), {}, "layer -1 is out of range"),
        ("gated_deltanet", ([1], "baysian"), {}, "'bayesian'"),
        ("gated_deltanet", ([1], "kda", "exact"), {}, "another dynamics"),
        ("gla", ([1], "bayesian", "exact"), {}, "another rule"),
        ("transformer", ([1], "bayesian", "exact"), {}, "have attention"),
        ("gated_deltanet", ([1], "mom"), {"num_memorys": 2}, "'num_memories'"),
        ("gated_deltanet", ([1], "mom"), {"learned_carry": True}, "no carry to learn"),
        ("gated_deltanet", ([1],), {"learned_carry": "no"}, "true or false"),
        ("mom", ([1], "mom"), {"top_k": 1}, "one set for each preset"),
    ],
)
def test_an_impossible_swap_is_refused(old, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        start_student(memory_teacher(old), *arguments, **options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"tie_word_embeddings": True, "rope_theta": 100.0}),
        ("mistral", {"sliding_window": None, "num_key_value_heads": 1}),
    ],
)
def test_a_llama_style_teacher_keeps_its_logits(tmp_path, kind, options):
    original = llama_teacher(kind, **options)
    original.save_pretrained(tmp_path)
    assert_same_logits(load_teacher(tmp_path), original)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2', but must be one of memlayers, "),
        ({"attention_bias": True}, "attention_bias"),
        ({"head_dim": 16}, "head_dim"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "rope_type"),
        ({"model_type": "mistral"}, "sliding_window"),
    ],
)
def test_a_teacher_that_would_be_misread_is_refused(tmp_path, change, message):
    stored = llama_teacher().config.to_dict() | change
    (tmp_path / "config.json").write_text(json.dumps(stored))
    with pytest.raises(ValueError, match=message):
        load_teacher(tmp_path)
