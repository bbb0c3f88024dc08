"""Decoding a token at a time: states change in place, and a GPU replays the step as one graph."""

import functools
import threading
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memlayers.layers import Attention, AttentionState, MemoryLayer, MemoryState
from memlayers.layers.linear import is_intercepted, uses_kernels
from memlayers.layers.state import State
from memlayers.model.cache import MemoryCache
from memlayers.ops.types import state_dtype

ROOM = 1024  # tokens that attention's buffers hold beyond those seen; then they are made anew
_CAPTURING = threading.Lock()  # threads share the stream that graphs are captured on
# The forms of step that each model has taken. Only the first of each has to run outside a graph,
# to compile its kernels.
_TAKEN: WeakKeyDictionary[nn.Module, set[tuple[Any, ...]]] = WeakKeyDictionary()


class Stepper:
    """Advances `cache` by one token a call. Use it in one thread, and do not move the model.

    It steps in buffers of its own, which the cache then shows. So tensors that the cache held
    before are never changed, and the cache may be reordered or continued between calls.
    """

    _tokens: Tensor  # the graph's input
    _column: Tensor  # [1], where attention writes next

    def __init__(self, model: Any, cache: MemoryCache) -> None:
        self.model, self.cache = model, cache
        self._shown: list[State] | None = None
        self._buffers: list[State] = []
        self._graph: torch.cuda.CUDAGraph | None = None
        self._warm, self._capacity = False, 0

    @staticmethod
    def suits(model: nn.Module) -> bool:
        """Steps read the weights directly, so they would pass over adapters and hooks."""
        modules, weights = list(model.modules())[1:], list(model.parameters())
        ours = all(
            type(module) in (nn.Embedding, nn.ModuleList)
            or type(module).__module__.startswith("memlayers.")
            for module in modules
        )
        wrapped = "forward" in vars(model) or model._compiled_call_impl is not None
        hooked = any(map(is_intercepted, modules))
        plain = all(type(weight) is nn.Parameter and weight.is_contiguous() for weight in weights)
        together = len({(weight.device, weight.dtype) for weight in weights}) == 1
        return ours and plain and together and not (wrapped or hooked)

    @torch.no_grad()
    def __call__(self, tokens: Tensor) -> Tensor:
        """The logits, [B, vocabulary], after one more token for each sequence, [B]."""
        cache = self.cache
        if not cache.states or tokens.shape != (cache.batch_size,):
            raise ValueError(
                f"A step needs a cache that has read a prompt, and a token for each of its "
                f"{cache.batch_size} sequences; got shape {list(tokens.shape)}."
            )
        if cache.states is not self._shown or cache.seen_tokens >= self._capacity:
            self._take_states()
        self._tokens.copy_(tokens)
        if self._graph is None and self._warm:
            self._capture()
        if self._graph is None:
            logits = self._step()
            if self._tokens.is_cuda and self._fused:
                self._warm = True
                _TAKEN.setdefault(self.model, set()).add(self._form)
        else:
            self._graph.replay()
            logits = self._logits.clone()
        cache.seen_tokens += 1
        cache.states = self._shown = [_first(x, cache.seen_tokens) for x in self._buffers]
        return logits

    def _take_states(self) -> None:
        """Copy the cache into the buffers, and make new ones if it does not fit."""
        cache, model, weight = self.cache, self.model, self.model.lm_head.weight
        states, seen = model.model.states_of(cache), cache.seen_tokens
        for block, state in zip(model.model.layers, states, strict=True):
            block.mixer.check_state(state, cache.batch_size)
        if seen < self._capacity and len(self._tokens) == cache.batch_size:
            for buffer, state in zip(self._buffers, states, strict=True):
                if isinstance(buffer, AttentionState):
                    buffer.real[:, seen:] = False
                for part, new in zip(_first(buffer, seen), state, strict=True):
                    if part is not None:
                        part.copy_(new)
            self._column.fill_(seen)
            return
        mixers = [block.mixer for block in model.model.layers]
        grows = any(isinstance(mixer, Attention) for mixer in mixers)
        key_dim = model.config.head_dim * any(isinstance(mixer, MemoryLayer) for mixer in mixers)
        self._fused = uses_kernels(model.config.backend, weight, key_dim)
        self._tokens = weight.new_zeros(cache.batch_size, dtype=torch.long)
        self._column = weight.new_full((1,), seen, dtype=torch.long)
        self._graph, self._shown, self._capacity = None, None, 0
        cache.states, self._buffers = states, []
        for index, state in enumerate(states):  # one at a time, so that each frees its original
            self._buffers.append(_buffer_for(state, weight.dtype))
            states[index] = _first(self._buffers[-1], seen)
        self._capacity = seen + ROOM if grows else 2**62
        self._form = weight.device, weight.dtype, self._fused, cache.batch_size
        self._warm = not grows and self._form in _TAKEN.get(model, ())

    def _step(self) -> Tensor:
        decoder, fused = self.model.model, self._fused
        with torch.autocast(self._tokens.device.type, enabled=False):
            x = decoder.embed_tokens(self._tokens)
            for block, state in zip(decoder.layers, self._buffers, strict=True):
                x = block.step(x, state, self._column, self.model.config.backend, fused)
            self._column += 1
            return self.model.lm_head.step(decoder.norm(x, fused), fused)

    def _capture(self) -> None:
        # Not `torch.cuda.graph`, which would empty the allocator's cache for every `generate`.
        graph = torch.cuda.CUDAGraph()
        with _CAPTURING, torch.cuda.stream(_capture_stream(self._tokens.device)):
            torch.cuda.current_blas_handle()  # a thread's first cannot be made during a capture
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._logits = self._step()
            finally:
                graph.capture_end()
        self._graph = graph


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, because cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def _buffer_for(state: State, dtype: torch.dtype) -> State:
    if isinstance(state, AttentionState):
        keys, values = (F.pad(part.to(dtype), (0, 0, 0, ROOM)).contiguous() for part in state[:2])
        return AttentionState(keys, values, F.pad(state.real, (0, ROOM)).contiguous())
    wide = state_dtype(dtype)
    parts: list[Any] = [
        part if part is None else part.to(kind, copy=True, memory_format=torch.contiguous_format)
        for part, kind in zip(state, (wide, wide, dtype), strict=True)
    ]
    return MemoryState(*parts)


def _first(buffer: State, tokens: int) -> State:
    """A buffer as the state after so many tokens."""
    if isinstance(buffer, MemoryState):
        return buffer
    keys, values, real = buffer
    return AttentionState(keys[:, :, :tokens], values[:, :, :tokens], real[:, :tokens])
