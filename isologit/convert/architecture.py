"""What the converters need to know about one architecture."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from isologit.convert.table import Row
from isologit.errors import InputError
from isologit.models.config import Config

if TYPE_CHECKING:
    from isologit.models.decoder import Decoder

C = TypeVar("C", bound=Config)
HF_HEAD = "lm_head.weight"
_HF_ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu": "gelu",
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
}
# Keys that change the maths in ways that we do not implement, each with the values that leave it alone.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "quantization_config": (),
    "auto_map": ({},),
    "per_layer_config": ({}, []),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "add_cross_attention": (False,),
    "pruned_heads": ({},),
    "transformers_weights": (),
    "attention_chunk_size": (),
}


class Architecture(ABC, Generic[C]):
    name: str  # Hugging Face's model_type
    hf_class: str
    config_class: type[C]
    hf_prefix: str  # optional in stored files
    stale: str  # a pattern for the buffers that old files store and that we compute
    embedding: str
    head: str
    hf_keys: Mapping[str, str]  # native setting to Hugging Face key, for those that need only renaming
    hf_tokens: Mapping[str, int] = {}  # the special token ids that transformers assumes

    @abstractmethod
    def rows(self, config: C) -> list[Row]:
        """The table from Hugging Face's names. Matrices that an export packs together are neighbours."""

    @abstractmethod
    def read_config(self, hf: Mapping[str, Any]) -> C: ...

    @abstractmethod
    def write_config(self, config: C) -> dict[str, Any]:
        """A config that transformers 4 and 5 read alike."""

    @abstractmethod
    def module(self, config: C) -> "Decoder": ...

    def for_transformers(self, config: C) -> C:
        """The nearest config that transformers has. Any tensors that it adds are zero."""
        return config

    def renamed(self, hf: Mapping[str, Any]) -> dict[str, Any]:
        """The settings in `hf_keys`, under their native names."""
        refuse_unsupported(hf)
        values = {native: hf[key] for native, key in self.hf_keys.items() if hf.get(key) is not None}
        if "activation" in values:
            if not isinstance(name := values["activation"], str) or name not in _HF_ACTIVATIONS:
                raise unsupported(self.hf_keys["activation"], name, f"It has {', '.join(_HF_ACTIVATIONS)}")
            values["activation"] = _HF_ACTIVATIONS[name]
        return values

    def renamed_back(self, config: C, **resolved: Any) -> dict[str, Any]:
        resolved["activation"] = next(hf for hf, ours in _HF_ACTIVATIONS.items() if ours == config.activation)
        values = {key: resolved.get(native, getattr(config, native)) for native, key in self.hf_keys.items()}
        return {"model_type": self.name, "architectures": [self.hf_class], **values}


def refuse_unsupported(settings: Mapping[str, Any]) -> None:
    for key, harmless in _UNSUPPORTED.items():
        if settings.get(key) is not None and settings[key] not in harmless:
            step = {
                "quantization_config": "Use the unquantised model",
                "auto_map": "It never runs a checkpoint's code; remove the key if the model is a standard one",
            }
            raise unsupported(key, settings[key], step.get(key, "Use a model without it"))


def unsupported(key: str, value: Any, step: str) -> InputError:
    return InputError(f"The config sets {key} to {value!r:.100}, which isologit does not implement. {step}.")


def agreed(what: str, values: Mapping[str, Any]) -> Any:
    """The one value that several spellings of a setting give, or None if none is there."""
    given = {key: value for key, value in values.items() if value is not None}
    first = next(iter(given.values()), None)
    if any(value != first for value in given.values()):
        spellings = " and ".join(f"{key} = {value!r:.100}" for key, value in given.items())
        raise InputError(f"The config gives {what} twice: {spellings}. Remove the one that is wrong.")
    return first
