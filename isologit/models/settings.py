"""Typed, range-checked settings, as people write them in JSON or on the command line."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from isologit.errors import InputError

T = TypeVar("T")

# The limits of what isologit opens. Llama 3.1 405B has 126 layers, width 16,384 and context 131,072.
Layers = Annotated[int, 1, 1024]
Heads = Annotated[int, 1, 4096]
Width = Annotated[int, 1, 1 << 20]
Vocabulary = Annotated[int, 1, 1 << 22]
Positions = Annotated[int, 1, 1 << 22]
Positive = Annotated[float, 1e-30, 1e15]
NonNegative = Annotated[float, 0.0, 1e15]
Fraction = Annotated[float, 0.0, 1.0]


def build(cls: type[T], values: Mapping[str, Any], spelling: Mapping[str, str] | None = None) -> T:
    """Make a config dataclass. Null means the default, and errors use the file's own `spelling` of each key."""
    assert is_dataclass(cls)
    hints = get_type_hints(cls, include_extras=True)
    if unknown := [key for key in values if key not in hints]:
        raise InputError(f"{unknown[0]!r:.100} is not a setting that isologit implements. It has {', '.join(hints)}.")
    given = {}
    for field in fields(cls):
        key = (spelling or {}).get(field.name, field.name)
        if values.get(field.name) is not None:
            given[field.name] = coerce(values[field.name], hints[field.name], key)
        elif field.default is MISSING:
            raise InputError(f"The config has no {key!r}. Add it.")
    return cls(**given)


def coerce(value: Any, hint: Any, key: str) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return coerce(value, next(option for option in arguments if option is not NoneType), key)
    if origin is Annotated:
        kind, low, high = arguments
        is_number = type(value) is int or (type(value) is float and math.isfinite(value))
        if is_number and low <= value <= high and (kind is float or value == int(value)):
            return kind(value)
        wanted = f"a whole number from {low:,} to {high:,}" if kind is int else f"a number from {low:g} to {high:g}"
    elif origin is Literal:
        if value in arguments:
            return value
        wanted = f"one of {', '.join(arguments)}"
    elif origin is tuple:
        if isinstance(value, list | tuple):
            return tuple(coerce(item, arguments[0], key) for item in value)
        wanted = "a list"
    elif isinstance(value, hint):
        return value
    elif is_dataclass(hint) and isinstance(hint, type) and isinstance(value, dict):
        return build(hint, value)
    else:
        wanted = "true or false" if hint is bool else "an object"
    raise InputError(f"The config's {key!r} is {value!r:.100}, and isologit takes {wanted}. Correct it if it is wrong.")
