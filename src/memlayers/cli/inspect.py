"""`memlayers inspect`."""

import os
import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from memlayers.cli.output import JsonOption, checked_words, print_figures, print_table, stderr
from memlayers.files import check_model_folder, writing_file
from memlayers.resources import quick_imports
from memlayers.training.documents import Piece, find_sources

_FILE_NAME = re.compile(r".*\.(txt|md|jsonl?|ndjson|parquet|gz|bz2|xz|zst)", re.IGNORECASE)


def inspect(
    folder: Annotated[str, Argument(help="A trained or converted model's folder.")],
    text: Annotated[str, Argument(help="A text file or folder, or some words in quotes.")],
    out: Annotated[Path, Option(help="The page to write.")] = Path("inspect.html"),
    context: Annotated[int, Option(min=1, help="Tokens until the memory is emptied.")] = 2048,
    max_tokens: Annotated[int, Option(min=1, help="Tokens to read, for the tables.")] = 16384,
    show: Annotated[int, Option(min=1, help="Tokens to show one by one.")] = 2048,
    text_field: Annotated[str, Option(help="Where records hold text.")] = "text",
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "float32",
    as_json: JsonOption = False,
) -> None:
    """Write a page that shows what a model's memories do with a text."""
    check_model_folder(folder)
    is_name = _FILE_NAME.fullmatch(text) or os.path.exists(os.path.expanduser(text))
    if is_words := len(text.split()) > 1 and not is_name:
        stderr.print("No file has that name, so the words themselves are the text.")
    else:
        find_sources([text])

    with quick_imports():
        from memlayers.evaluation.loading import load_model
        from memlayers.evaluation.perplexity import split_documents
        from memlayers.inspection.page import check_page_path, render_page
        from memlayers.inspection.summary import summarise
        from memlayers.inspection.trace import trace_model
        from memlayers.training.tokens import encode, read_ids

    check_page_path(out)
    model, tokenizer = load_model(folder, dtype)
    wanted = max_tokens + 1  # the last is only predicted
    if is_words:
        (ids,) = encode([Piece(checked_words(text), True)], tokenizer, wanted)
    else:
        ids = read_ids([text], tokenizer, text_field, wanted)
    trace = trace_model(model, split_documents(ids, tokenizer.eos_token_id), context)

    out.parent.mkdir(parents=True, exist_ok=True)
    with writing_file(out) as staged:
        staged.write_text(render_page(trace, tokenizer, folder, show), encoding="utf-8")
    figures = summarise(trace, tokenizer)
    if as_json:
        print_figures(figures, as_json)
    else:
        layers = figures["layers"]
        for layer in layers:
            layer.pop("favourites", None)
            if "shares" in layer:
                layer["shares"] = " ".join(f"{share:.0%}" for share in layer["shares"])
        header = list(dict.fromkeys(name for layer in layers for name in layer))
        print_table(header, ([layer.get(name, "") for name in header] for layer in layers))
    stderr.print(f"Wrote {out}", soft_wrap=True)
