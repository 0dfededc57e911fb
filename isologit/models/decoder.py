"""What every reference module shares: the forward call's contract, and the tie between embedding and head."""

from collections.abc import Callable
from typing import ClassVar, Self

from torch import Tensor, nn

from isologit.errors import InputError
from isologit.models.attention import KVCache, Step
from isologit.models.config import Config


class Decoder(nn.Module):
    # Attribute names, which differ between the architectures.
    EMBEDDING: ClassVar[str]
    BLOCKS: ClassVar[str]
    HEAD: ClassVar[str]

    config: Config
    new_step: Callable[..., Step] = Step  # an exporter puts its own kind of attention here

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(_supply_tied_head)
        self.register_load_state_dict_post_hook(_tie_again)

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        cache: KVCache | None = None,
        positions: Tensor | None = None,
        last_only: bool = False,
    ) -> Tensor:
        """Logits in fp32, (batch, length, vocabulary), for tokens of shape (batch, length).

        `mask` is (batch, cached + length), with 0 for padding. `positions` default to counting real tokens.
        `last_only` gives logits for the last column alone.
        """
        total = tokens.shape[-1] + (cache.length if cache else 0)
        if tokens.ndim != 2 or (mask is not None and mask.shape != (len(tokens), total)):
            raise InputError("Give tokens as (batch, length), and the mask as (batch, cached tokens + length).")
        limit = self.config.context_length
        if positions is None and total > limit and (mask is None or int(mask.sum(1).max()) > limit):
            raise InputError(f"{total} tokens are more than the model's {limit} positions. Use fewer.")
        hidden = self.hidden(tokens, self.new_step(tokens, mask, cache, positions))
        if cache:
            cache.length = total
        return self.logits(hidden[:, -1:] if last_only else hidden)

    def hidden(self, tokens: Tensor, step: Step) -> Tensor:
        """The residual stream after the last block."""
        x = self.embed(tokens, step)
        for layer, block in enumerate(self.blocks):
            x = block(x, step, layer)
        return x

    def embed(self, tokens: Tensor, step: Step) -> Tensor:
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    @property
    def blocks(self) -> nn.ModuleList:
        blocks: nn.ModuleList = getattr(self, self.BLOCKS)
        return blocks

    def tie(self) -> None:
        if self.config.tie_embeddings:
            getattr(self, self.HEAD).weight = getattr(self, self.EMBEDDING).weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.tie()  # `to_empty` and moves from the meta device give each module a parameter of its own
        return self


def _supply_tied_head(model: Decoder, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Files store a tied matrix once."""
    if model.config.tie_embeddings and (embedding := f"{prefix}{model.EMBEDDING}.weight") in state:
        state.setdefault(f"{prefix}{model.HEAD}.weight", state[embedding])


def _tie_again(model: Decoder, _: object) -> None:
    model.tie()
