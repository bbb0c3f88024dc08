"""A trace as one HTML page that loads nothing. The template escapes whatever it is given."""

import math
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from tokenizers.decoders import DecodeStream
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from memlayers.inspection.summary import summarise
from memlayers.inspection.trace import Trace

_SIGNATURE = b'<meta name="generator" content="memlayers inspect">'
# Control characters, which a browser would drop or rewrite, become their Unicode pictures.
_PICTURES = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n"}


def check_page_path(path: Path) -> None:
    """Refuses to replace anything but an earlier page."""
    if path.exists():
        with path.open("rb") as file:
            if _SIGNATURE not in file.read(200):
                raise FileExistsError(f"{path}: exists, and is not a page of ours; choose another")


def render_page(
    trace: Trace, tokenizer: PreTrainedTokenizerFast, title: str, shown: int = 2048
) -> str:
    """The tables cover the whole trace, and the coloured text its first `shown` tokens."""
    # A character that spans several tokens comes with the last of them.
    stream, decoder = DecodeStream(), tokenizer.backend_tokenizer
    texts = [stream.step(decoder, token) or "" for token in trace.ids[:shown].tolist()]
    layers = []
    for layer in trace.layers:
        series = {name: _rounded(values[:shown]) for name, values in layer.diagnostics.items()}
        if layer.memories is not None:
            series["memories"] = layer.memories[:shown].tolist()
        layers.append(series | {"loss": _rounded(trace.loss[:shown])})
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["visible"] = lambda text: text.translate(_PICTURES)
    return environment.get_template("page.html").render(
        summarise(trace, tokenizer), title=title, texts=texts, resets=set(trace.resets), data=layers
    )


def _rounded(values: Tensor) -> list[Any]:
    return [float(f"{value:.3g}") if math.isfinite(value) else None for value in values.tolist()]
