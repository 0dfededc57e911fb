"""The one interface that generation, benchmarks and parity checks drive."""

from typing import Protocol

from isologit.errors import InputError
from isologit.formats.dtypes import Array

DEVICES = ("cpu", "cuda")


class Runner(Protocol):
    provider: str  # what really runs the model, for reports
    all_logits: bool  # False if only each row's last real token gets logits

    def reset(self, batch: int, capacity: int) -> None:
        """Empty the cache, and make room for `capacity` tokens in each row."""

    def feed(self, tokens: Array, mask: Array | None = None, last_only: bool = False) -> Array:
        """Append (batch, length) tokens, of which `mask` marks the real ones, and return their logits.

        With `last_only`, only the last column need be returned. The result is valid until the next call.
        """

    def rewind(self, count: int) -> None:
        """Take back the last tokens of every row."""


def check_device(device: str) -> None:
    if device not in DEVICES:
        raise InputError(f"{device!r} is not a device. Use cpu or cuda.")
