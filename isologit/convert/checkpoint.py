"""A checkpoint is a config and a mapping from native names to lazy tensors."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from isologit.convert.architecture import Architecture
from isologit.convert.table import Row, native_rows, to_native
from isologit.errors import InputError
from isologit.formats.dtypes import DType
from isologit.formats.hub import Location
from isologit.formats.lazy import Tensors, equal, filled
from isologit.formats.manifest import Manifest
from isologit.models.config import Config
from isologit.terminal import notice


@dataclass(frozen=True)
class Checkpoint:
    architecture: Architecture[Any]
    config: Config
    tensors: Tensors  # in the table's order; a tied head is absent
    location: Location
    format: str
    tokens: dict[str, Any] = field(default_factory=dict)  # bos_token_id and the like
    side_files: dict[str, Path] = field(default_factory=dict)
    manifest: Manifest | None = None  # of the folder that it was read from
    adapter: Location | None = None

    @property
    def dtype(self) -> DType:
        """The type that most of the weights have."""
        sizes: Counter[DType] = Counter()
        for tensor in self.tensors.values():
            sizes[tensor.dtype] += tensor.size
        return sizes.most_common(1)[0][0]

    @property
    def head(self) -> str:
        """The name of the tensor that the head multiplies by."""
        return self.architecture.embedding if self.config.tie_embeddings else self.architecture.head

    def with_head(self) -> Tensors:
        """The tensors, with a tied matrix under both of its names."""
        return self.tensors | {self.architecture.head: self.tensors[self.head]}

    def cast(self, dtype: DType | None) -> "Checkpoint":
        if dtype is None:
            return self
        return replace(self, tensors={name: tensor.cast(dtype, name) for name, tensor in self.tensors.items()})

    def widened(self, config: Config) -> "Checkpoint":
        """The same model under a config that has more biases, or a separate head."""
        known = self.with_head()
        rows, dtype = native_rows(self.architecture.rows(config)), self.dtype
        tensors = {row.source: known.get(row.source) or filled(row.shape, dtype) for row in rows}
        return replace(self, config=config, tensors=tensors)

    def new_manifest(self, kind: str, **options: Any) -> Manifest:
        return Manifest(kind, self.architecture.name, asdict(self.config), dict(self.tokens), options=options)


def map_tensors(
    architecture: Architecture[Any], config: Config, rows: Callable[[Any], list[Row]], tensors: Tensors, where: object
) -> tuple[Config, Tensors]:
    """Settle the tie between embedding and head from what is stored, then apply the table."""
    sources = {row.natives[0]: row.source for row in rows(replace(config, tie_embeddings=False))}
    embedding, head, tensors = sources[architecture.embedding], sources[architecture.head], dict(tensors)
    if config.tie_embeddings and head in tensors:
        if embedding not in tensors:
            tensors[embedding] = tensors.pop(head)
        elif not tensors[head].shape or equal(tensors[embedding], tensors[head]):
            del tensors[head]
        else:
            notice(
                f"The config ties {head} to the embedding, but the stored matrices differ. The head is kept, untied."
            )
            config = replace(config, tie_embeddings=False)
    elif not config.tie_embeddings and tensors.keys() == set(sources.values()) - {head}:
        raise InputError(
            f"{where} has no {head}, and its config does not tie the head to the embedding. Save the whole "
            "language model or, if it was trained tied, set tie_word_embeddings to true."
        )
    return config, to_native(rows(config), tensors, where)
