"""What is known of a training checkpoint's config, and the shapes that it is read from."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from isologit.convert.architecture import Architecture
from isologit.convert.table import Row
from isologit.errors import InputError
from isologit.formats.lazy import Tensors


@dataclass
class Inference:
    format: str
    architecture: Architecture[Any]
    values: dict[str, Any]
    rows: Callable[[Any], list[Row]]
    needed: dict[str, str] = field(default_factory=dict)  # setting to the form of its value
    assumed: list[str] = field(default_factory=list)  # choices to tell the user of

    @property
    def options_needed(self) -> str:
        return " ".join(f"--set {key}={form}" for key, form in self.needed.items())


@dataclass
class Shapes:
    tensors: Tensors
    where: object

    def of(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors or len(self.tensors[name].shape) != 2 or not self.tensors[name].size:
            raise InputError(f"{self.where} lacks the matrix {name}. Save the whole model's state dict.")
        return self.tensors[name].shape

    def layers(self, blocks: str) -> int:
        matches = (re.match(rf"{blocks}\.([0-9]{{1,6}})\.", name) for name in self.tensors)
        return 1 + max((int(match[1]) for match in matches if match), default=0)
