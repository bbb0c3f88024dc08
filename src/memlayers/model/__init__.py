"""The language model. Importing this registers it with transformers' Auto classes."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from memlayers.model.cache import MemoryCache
from memlayers.model.causal_lm import CausalLMOutput, MemoryForCausalLM
from memlayers.model.config import PRESETS, SIZES, MemoryConfig
from memlayers.model.decoder import MemoryModel
from memlayers.model.stepper import Stepper

__all__ = [
    "PRESETS",
    "SIZES",
    "CausalLMOutput",
    "MemoryCache",
    "MemoryConfig",
    "MemoryForCausalLM",
    "MemoryModel",
    "Stepper",
]

AutoConfig.register(MemoryConfig.model_type, MemoryConfig)
AutoModel.register(MemoryConfig, MemoryModel)
AutoModelForCausalLM.register(MemoryConfig, MemoryForCausalLM)
