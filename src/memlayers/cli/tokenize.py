"""`memlayers tokenize`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from memlayers.cli.output import JsonOption, print_figures
from memlayers.resources import quick_imports
from memlayers.training.documents import find_sources
from memlayers.training.settings import DataSettings

TEXT_HELP = "Text, JSON Lines or Parquet files, folders of them, or hub:OWNER/NAME."
TokenizerOption = Annotated[
    str | None, Option(help="A tokenizer's folder or Hub name.", show_default="learn a BPE")
]


def tokenize(
    text: Annotated[list[str], Argument(help=TEXT_HELP)],
    out: Annotated[Path, Option(help="The token folder to write.")],
    tokenizer: TokenizerOption = None,
    vocab_size: Annotated[int, Option(help="Of a learned BPE.")] = DataSettings.vocab_size,
    text_field: Annotated[str, Option(help="Where records hold text.")] = DataSettings.text_field,
    max_tokens: Annotated[int | None, Option(help="Stop after this many tokens.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Tokenise text once, into a folder that any number of runs can train on."""
    find_sources(text)
    with quick_imports():
        from memlayers.training.tokens import prepare_corpus

    settings = DataSettings(
        tokenizer=tokenizer, vocab_size=vocab_size, text_field=text_field, max_tokens=max_tokens
    )
    corpus = prepare_corpus(text, out, settings)
    figures = {
        "documents": corpus.documents,
        "tokens": len(corpus.ids),
        "vocab_size": len(corpus.tokenizer),
        "sha256": corpus.sha256,
    }
    print_figures(figures, as_json)
