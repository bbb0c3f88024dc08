"""How text becomes tokens, alike in training and in every score."""

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast


def plain_encoder(tokenizer: PreTrainedTokenizerFast) -> Tokenizer:
    """A copy that neither cuts nor pads, and for which text that spells a special token is text."""
    encoder = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    encoder.no_truncation()
    encoder.no_padding()
    encoder.encode_special_tokens = True
    return encoder


def opening_ids(tokenizer: PreTrainedTokenizerFast) -> list[int]:
    """Documents open as prompts will: with the start token, if this tokenizer adds one."""
    return [token for token in tokenizer("")["input_ids"] if token != tokenizer.eos_token_id]


def token_texts(tokenizer: PreTrainedTokenizerFast, ids: list[int]) -> list[str]:
    """Each token as it reads within a text. Alone, some decoders would drop its leading space."""
    letter = tokenizer.encode("a", add_special_tokens=False)
    texts = tokenizer.backend_tokenizer.decode_batch([[*letter, token] for token in ids], False)
    return [text.partition("a")[2] for text in texts]
