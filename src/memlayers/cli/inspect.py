"""`memlayers inspect`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from memlayers.cli.output import JsonOption, print_figures, print_table, stderr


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
    from memlayers.evaluation.loading import load_model
    from memlayers.evaluation.perplexity import split_documents, tokenize_documents
    from memlayers.inspection.page import check_page_path, render_page
    from memlayers.inspection.summary import summarise
    from memlayers.inspection.trace import trace_model
    from memlayers.training.documents import Piece
    from memlayers.training.storage import publish, staging_path
    from memlayers.training.tokens import read_ids

    check_page_path(out)
    model, tokenizer = load_model(folder, dtype)
    wanted = max_tokens + 1  # the last is only predicted
    if len(text.split()) > 1 and not os.path.exists(os.path.expanduser(text)):
        stderr.print("No file has that name, so the words themselves are the text.")
        words = os.fsencode(text).decode()  # refuses bytes that are not UTF-8
        documents = tokenize_documents([Piece(words, True)], tokenizer, wanted)
    else:
        ids = read_ids([text], tokenizer, text_field, wanted)
        documents = split_documents(ids, tokenizer.eos_token_id)
    trace = trace_model(model, documents, context)

    out.parent.mkdir(parents=True, exist_ok=True)
    staging_path(out).write_text(render_page(trace, tokenizer, folder, show), encoding="utf-8")
    publish(out)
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
