"""transformers' tokenizer for a folder, with no code from that folder."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from isologit.errors import InputError, first_line
from isologit.formats.side_files import TOKENIZERS, copy_side_files


def load_tokenizer(files: dict[str, Path], model_type: str | None) -> Any:
    """None if the files hold no tokenizer."""
    if not any(name in files for name in TOKENIZERS):
        return None
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    config = CONFIG_MAPPING[model_type]() if model_type and model_type in CONFIG_MAPPING else PreTrainedConfig()
    with tempfile.TemporaryDirectory() as clean:  # transformers then sees no file that we have not checked
        copy_side_files(files, Path(clean))
        try:
            return AutoTokenizer.from_pretrained(clean, config=config, trust_remote_code=False)
        except Exception as error:  # tokenizers raises bare Exception
            folder = next(iter(files.values())).parent
            raise InputError(f"The tokenizer in {folder} does not load: {first_line(error)}. Replace it.") from None


def encode(tokenizer: Any, text: str, vocabulary: int, special_tokens: bool = True) -> list[int]:
    if any("\ud800" <= character <= "\udfff" for character in set(text)):
        raise InputError("The text is not valid Unicode. Give it as UTF-8.")
    ids: list[int] = tokenizer(text, add_special_tokens=special_tokens, verbose=False).input_ids
    if max(ids, default=0) >= vocabulary:
        raise InputError(
            f"The tokenizer gives id {max(ids)}, and the model has {vocabulary} rows. Use its own tokenizer."
        )
    return ids


def stream_text(tokenizer: Any, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """Decode as tokens arrive. A token's text depends on its neighbours, and may be part of a character."""
    window, shown = prompt[-4:], len(prompt[-4:])

    def pending() -> str:
        before, after = (
            tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for ids in (window[:shown], window)
        )
        return str(after[len(before) :])

    for token in tokens:
        window.append(token)
        if (text := pending()) and not text.endswith("\ufffd"):
            yield text
            window = window[shown:]
            shown = len(window)
    if text := pending():
        yield text
