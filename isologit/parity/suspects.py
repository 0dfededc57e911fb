"""The usual mistakes, each as a change to a correct checkpoint that can be tried."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

import numpy as np

from isologit.convert.table import PairRows
from isologit.errors import InputError
from isologit.export.names import is_within
from isologit.formats.dtypes import BF16, FP16
from isologit.formats.lazy import LazyTensor, Tensors, from_array
from isologit.models.config import Config, ModelArgs, RopeScaling

_USUAL_VALUES: dict[str, tuple[Any, ...]] = {
    "norm_eps": (1e-5, 1e-6, 1e-12, 0.0),
    "activation": ("gelu", "gelu_tanh", "silu", "relu"),
    "scale_attention": (True, False),
    "scale_by_inverse_layer": (True, False),
    "rope_theta": (1e4, 1e5, 5e5, 1e6),
    "rope_scaling": (None,),
    "sliding_window": (None,),
}
_LABELS = {
    "norm_eps": "the norm's epsilon",
    "rope_theta": "RoPE's theta",
    "activation": "the activation",
    "rope_scaling": "the RoPE scaling",
    "windows": "the sliding window",
}
_SPELLINGS = {None: "none", "gelu": "exact GELU", "gelu_tanh": "tanh GELU"}
_REORDERED = ("wq", "wk", "q_norm", "k_norm")


def label(name: str, module: str) -> str:
    """`wk` for a tensor of this module, and the full name for any other."""
    name = name.removesuffix(".weight")
    return name.removeprefix(f"{module}.") if name != module else "its weight"


def tensor_faults(name: str, module: str, tensors: Tensors, config: Config) -> Iterator[tuple[str, LazyTensor]]:
    """What this one tensor would be after each mistake."""
    tensor, short = tensors[name], label(name, module)
    if len(tensor.shape) == 2 and tensor.shape[0] == tensor.shape[1]:
        yield f"{short} is transposed", tensor.transposed()
    elif len(tensor.shape) == 2 and tensor.size <= 1 << 26:
        yield f"{short} is transposed, and reshaped to fit", from_array(tensor.whole().T.reshape(tensor.shape))
    if isinstance(config, ModelArgs) and ".attention." in name and tensor.shape[0] % config.head_size == 0:
        pairs = PairRows(config.head_size)
        if short.partition(".")[0] in _REORDERED:
            yield f"{short} has Hugging Face's row order", pairs.inverse(tensor)
            yield f"{short} has its rows reordered twice", pairs.forward(tensor)
            if tensor.shape[0] % (2 * config.n_heads) == 0 and short.startswith("wk"):
                wrong = PairRows(tensor.shape[0] // config.n_heads)
                yield f"{short} is reordered by the number of query heads", wrong.forward(pairs.inverse(tensor))
        else:
            yield f"{short} has its rows reordered, as only wq and wk should", pairs.forward(tensor)
    yield f"{short} is all zeros", tensor.map(np.zeros_like)
    yield f"{short} is all ones", tensor.map(np.ones_like)
    yield f"{short} was rounded to fp16", tensor.map(lambda x: x.astype(FP16).astype(x.dtype))
    yield f"{short} was rounded to bf16", tensor.map(lambda x: x.astype(BF16).astype(x.dtype))


def module_faults(module: str, tensors: Tensors, config: Config) -> Iterator[tuple[str, Tensors]]:
    """Mistakes in one module's weights, for when only its behaviour can be seen."""
    own = [name for name in tensors if is_within(name, module)]
    if turned := [name for name in own if label(name, module).partition(".")[0] in _REORDERED]:
        pairs = PairRows(config.head_size)
        for turn in (pairs.forward, pairs.inverse):
            yield (
                "RoPE pairs the wrong channels (halves, not neighbours)",
                {name: turn(tensors[name]) for name in turned},
            )
    for index, name in enumerate(own):
        for description, tensor in tensor_faults(name, module, tensors, config):
            yield description, {name: tensor}
        for other in own[index + 1 :]:
            if tensors[other].shape == tensors[name].shape:
                yield (
                    f"{label(name, module)} and {label(other, module)} are swapped",
                    {name: tensors[other], other: tensors[name]},
                )


def config_faults(config: Config, claims: Mapping[str, Any]) -> Iterator[tuple[str, Config]]:
    """First what the artifact itself claims, and then the values that are often left in by mistake."""
    known = [field.name for field in fields(config)]
    trials = [(key, value) for key, value in claims.items() if key in known]
    trials += [(key, value) for key, values in _USUAL_VALUES.items() if key in known for value in values]
    if isinstance(config, ModelArgs) and config.rope_scaling:
        trials += [("rope_scaling", replace(config.rope_scaling, factor=factor)) for factor in (8.0, 32.0)]
    for key, value in trials:
        if value != getattr(config, key):
            with suppress(InputError):
                yield describe_setting(key, value, getattr(config, key)), replace(config, **{key: value})


def describe_setting(key: str, found: Any, right: Any) -> str:
    if isinstance(found, RopeScaling) and isinstance(right, RopeScaling):
        part = next(name for name, value in vars(found).items() if value != vars(right)[name])
        return describe_setting(f"the RoPE scaling's {part}", vars(found)[part], vars(right)[part])

    def spelled(value: Any) -> str:
        if isinstance(value, RopeScaling):
            return f"{value.rope_type} with factor {value.factor:g}"
        if isinstance(value, list):
            return " and ".join(dict.fromkeys(map(spelled, value)))
        return f"{value:g}" if isinstance(value, float) else _SPELLINGS.get(value, str(value))

    return f"{_LABELS.get(key, key)} is {spelled(found)}, and should be {spelled(right)}"
