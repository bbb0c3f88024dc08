"""What a run's settings come to: the model, its sizes, and the length of training."""

import math
from typing import Any

import torch

from memlayers import MemoryConfig, MemoryForCausalLM, MemoryLayer
from memlayers.training.settings import DataSettings, RunSettings
from memlayers.training.tokens import Corpus, token_folder

# With no validation text, the end of the training text is held out.
HELD_OUT_SHARE, HELD_OUT_LIMIT = 0.02, 1 << 20


def model_config(settings: RunSettings, vocab_size: int, **token_ids: Any) -> MemoryConfig:
    if "vocab_size" in settings.model:
        raise ValueError("the tokenizer fixes model.vocab_size; did you mean data.vocab_size?")
    try:
        return MemoryConfig.from_preset(**settings.model | token_ids, vocab_size=vocab_size)
    except TypeError as error:
        raise ValueError(f"a value in the model's settings has the wrong type: {error}") from error


def training_tokens(data: DataSettings, corpus_tokens: int) -> int:
    held_out = max(3, min(HELD_OUT_LIMIT, int(HELD_OUT_SHARE * corpus_tokens)))
    return corpus_tokens if data.valid else max(0, corpus_tokens - held_out)


def planned_steps(settings: RunSettings, tokens: int) -> int:
    rows, train = tokens // settings.data.context, settings.train
    return train.steps or math.ceil(train.epochs * rows / train.batch_size)


def describe_run(settings: RunSettings) -> dict[str, Any]:
    """The sizes of a run, found without allocating a weight or reading any text."""
    data, steps, vocab_size = settings.data, settings.train.steps, settings.data.vocab_size
    if folder := token_folder(data.train):
        corpus = Corpus.open(folder)
        vocab_size = len(corpus.tokenizer)
        steps = planned_steps(settings, training_tokens(data, len(corpus.ids)))
    with torch.device("meta"):
        model = MemoryForCausalLM(model_config(settings, vocab_size))
    tokens_per_step = settings.train.batch_size * data.context
    return {
        "preset": settings.model["preset"],
        "size": settings.model["size"],
        "vocab_size": vocab_size,
        **model_sizes(model),
        "steps": steps,
        "tokens_per_step": tokens_per_step,
        "tokens": steps and steps * tokens_per_step,
    }


def model_sizes(model: MemoryForCausalLM) -> dict[str, int]:
    """Counts of numbers. "Active" is what one token uses; a state is one sequence's M and P."""
    idle_parameters = state = active_state = 0
    memories = [module for module in model.modules() if isinstance(module, MemoryLayer)]
    for layer in memories:
        config = layer.config
        covariances = config.noise_groups if config.rule == "bayesian" else 0
        one = (
            config.num_heads * config.head_dim * (config.value_dim + covariances * config.head_dim)
        )
        idle = config.num_memories - config.top_k
        state += one * config.total_memories
        active_state += one * (config.total_memories - idle)
        if config.routed:
            idle_parameters += idle * layer.memory_proj.weight[0].numel()
    attention_layers = model.config.num_hidden_layers - len(memories)
    return {
        "parameters": model.num_parameters(),
        "active_parameters": model.num_parameters() - idle_parameters,
        "state_size": state,
        "active_state_size": active_state,
        "attention_cache_per_token": attention_layers * 2 * model.config.hidden_size,
    }
