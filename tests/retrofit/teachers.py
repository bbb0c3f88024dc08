"""Small teachers with a tokenizer, and a retrofit of a moment."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from layers.builders import randomise
from memlayers import MemoryConfig, MemoryForCausalLM
from memlayers.retrofit import retrofit
from memlayers.training.documents import Piece
from memlayers.training.tokenizer import learn_tokenizer
from training.samples import documents, write_text

VOCABULARY = 300
TINY = {"context": 16, "batch_size": 4, "steps": 6, "report": False, "controls": "none"}


def memory_teacher(preset="gated_deltanet", **overrides):
    shape = {"hidden_size": 32, "head_dim": 16, "intermediate_size": 48, "num_hidden_layers": 3}
    shape |= {"vocab_size": VOCABULARY, "norm_eps": 1e-3}
    config = MemoryConfig.from_preset(preset, "tiny", **shape | overrides)
    return randomise(MemoryForCausalLM(config)).eval()


def llama_teacher(kind="llama", **overrides):
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **shape | overrides, initializer_range=0.2)
    return AutoModelForCausalLM.from_config(config).eval()


def save_tokenizer(folder):
    learn_tokenizer([Piece(text, True) for text in documents()], VOCABULARY).save_pretrained(folder)


def set_up(folder, model):
    """The teacher's folder and a text, side by side."""
    model.save_pretrained(folder / "teacher")
    save_tokenizer(folder / "teacher")
    write_text(folder / "a.txt", documents(200))


def run(folder, out="out", settings=None, **options):
    settings = {"train.log_every": 1, "train.precision": "float32"} | (settings or {})
    paths = folder / "teacher", folder / "a.txt", folder / out
    return retrofit(*paths, settings=settings, **TINY | options)
