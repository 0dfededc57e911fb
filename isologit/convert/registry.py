"""The architectures that isologit knows, by Hugging Face's `model_type`."""

from typing import Any

from isologit.convert.architecture import Architecture
from isologit.convert.gpt2 import GPT2
from isologit.convert.llama import Llama
from isologit.convert.relatives import Mistral, Qwen2, Qwen3
from isologit.errors import InputError

_ALL: list[Architecture[Any]] = [GPT2(), Llama(), Mistral(), Qwen2(), Qwen3()]
ARCHITECTURES = {architecture.name: architecture for architecture in _ALL}


def architecture_named(name: object) -> Architecture[Any]:
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise InputError(f"The model_type is {name!r:.100}. Use a model of one of these: {', '.join(ARCHITECTURES)}.")
    return ARCHITECTURES[name]
