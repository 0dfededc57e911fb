"""A torch model that is run from lazy weights, and can be watched and steered module by module."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from isologit.export.rope_tables import Rotation
from isologit.formats.lazy import Tensors
from isologit.runtime.streaming import EXACT, Arithmetic, streamed

Trace = dict[str, Tensor]
"""The output of each site: the embeddings, each norm, attention and feed-forward, and the head."""


class TorchModel(ABC):
    module: nn.Module
    weights: Tensors  # under the module's own parameter names
    sites: dict[str, nn.Module]  # under native paths, in the order in which they run
    rope: Rotation | None = None
    device = torch.device("cpu")

    @abstractmethod
    def call(self, tokens: Tensor, positions: Tensor) -> Tensor: ...

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """What a short probe cannot be relied on to show."""

    @contextmanager
    def running(self, arithmetic: Arithmetic = EXACT) -> Iterator[None]:
        with streamed(self.module, self.weights, arithmetic, self.device), torch.no_grad():
            yield

    def logits(
        self, rows: Sequence[tuple[Sequence[int], Sequence[int] | None]], arithmetic: Arithmetic = EXACT
    ) -> list[Tensor]:
        """One pass over rows of (tokens, positions). Short rows repeat their last token, which nothing earlier sees."""
        width = max(len(tokens) for tokens, _ in rows)

        def batch(lists: Sequence[Sequence[int]]) -> Tensor:
            return torch.tensor([[*items, *[items[-1]] * (width - len(items))] for items in lists], device=self.device)

        positions = batch([positions or list(range(len(tokens))) for tokens, positions in rows])
        with self.running(arithmetic):
            out = self.call(batch([tokens for tokens, _ in rows]), positions)
        return [row[: len(tokens)].float().cpu() for row, (tokens, _) in zip(out, rows, strict=True)]

    def trace(
        self,
        tokens: Sequence[int],
        positions: Sequence[int] | None,
        forced: Mapping[str, Tensor] | None = None,
        arithmetic: Arithmetic = EXACT,
        inputs: Trace | None = None,
    ) -> Trace:
        """With `forced`, each site's output is noted and then replaced, so that errors do not pile up."""
        outputs: Trace = {}

        def note(site: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
            value, *rest = result if isinstance(result, tuple) else (result,)
            outputs[site] = value.cpu()
            if inputs is not None:
                inputs[site] = args[0] if args else kwargs["hidden_states"]
            if forced and site in forced and forced[site].shape == value.shape:
                value = forced[site].to(value)
            return (value, *rest) if isinstance(result, tuple) else value

        with _hooked(self.sites, note):
            self.logits([(tokens, positions)], arithmetic)
        return outputs

    @contextmanager
    def watching_peaks(self) -> Iterator[dict[str, float]]:
        """Yield the largest magnitude that enters or leaves each site or part of one, filled in as the model runs."""
        peaks: dict[str, float] = {}

        def note(key: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
            site = key.partition("/")[0]
            for value in (*args[:1], result):
                if isinstance(value, Tensor) and value.is_floating_point():
                    peaks[site] = max(peaks.get(site, 0.0), float(value.max()), -float(value.min()))

        watched = {
            f"{site}/{name}": part for site, module in self.sites.items() for name, part in module.named_modules()
        }
        with _hooked(watched, note):
            yield peaks


@contextmanager
def _hooked(modules: Mapping[str, nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(hook, name), with_kwargs=True))
        yield
