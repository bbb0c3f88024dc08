"""`memlayers generate`."""

import re
from typing import Annotated, Any

from typer import Argument, Option

from memlayers.cli.output import checked_words
from memlayers.files import check_model_folder
from memlayers.resources import quick_imports

# A model can spell any byte. These would be commands to the terminal, not text.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def generate(
    folder: Annotated[str, Argument(help="A trained model's folder, or hub:OWNER/NAME.")],
    prompt: Annotated[str, Argument(help="The text to continue.")],
    max_tokens: Annotated[int, Option(min=1, help="The most tokens to add.")] = 200,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token.")] = 0.8,
    top_p: Annotated[float, Option(min=0, max=1, help="The share of probability kept.")] = 0.95,
    seed: Annotated[
        int | None, Option(min=0, max=2**64 - 1, help="Makes the sample repeatable.")
    ] = None,
) -> None:
    """Continue a prompt with a trained model, and print the text as it comes."""
    check_model_folder(folder)
    prompt = checked_words(prompt)

    with quick_imports():
        import torch
        from transformers import TextStreamer

        from memlayers.evaluation.loading import load_model

    class Printer(TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            super().on_finalized_text(_CONTROL_CHARACTERS.sub("\ufffd", text), stream_end)

    model: Any  # the annotations of `generate` refuse its own keywords
    model, tokenizer = load_model(folder, "auto")
    inputs = tokenizer(prompt, return_tensors="pt", split_special_tokens=True).to(model.device)
    if not inputs["input_ids"].numel():
        raise ValueError("the prompt is empty; give some text to continue")
    if seed is None:
        torch.seed()
    else:
        torch.manual_seed(seed)
    sampling = {"temperature": temperature, "top_p": top_p, "top_k": 0} if temperature else {}
    model.generate(
        inputs["input_ids"],
        attention_mask=inputs["attention_mask"],
        max_new_tokens=max_tokens,
        use_cache=True,
        do_sample=bool(temperature),
        pad_token_id=tokenizer.eos_token_id,
        streamer=Printer(tokenizer, skip_special_tokens=True),
        **sampling,
    )
