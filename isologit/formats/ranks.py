"""The processes that write one output together under torchrun."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1

    @staticmethod
    def join() -> "Ranks":
        import torch.distributed as dist

        if not dist.is_initialized():
            dist.init_process_group("gloo", timeout=timedelta(days=1))  # the others wait while rank 0 verifies
        return Ranks(dist.get_rank(), dist.get_world_size())

    def each(self, action: Callable[[], T]) -> T:
        """Run on every rank and return rank 0's result. If one rank fails, all raise its error."""
        if self.count == 1:
            return action()
        import torch.distributed as dist

        outcomes: list[Any] = [None] * self.count
        try:
            outcome: tuple[T | None, Exception | None] = (action(), None)
        except Exception as error:
            outcome = (None, error)
        dist.all_gather_object(outcomes, outcome)
        for _, failure in outcomes:
            if failure:
                raise failure
        result: T = outcomes[0][0]
        return result

    def first(self, action: Callable[[], T]) -> T:
        """Run on rank 0 alone, and give every rank the result."""
        result: Any = self.each(lambda: action() if self.index == 0 else None)
        return result  # type: ignore[no-any-return]


ALONE = Ranks()
