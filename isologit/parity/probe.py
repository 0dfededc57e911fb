"""The tokens that a check runs, and the ways in which it feeds them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import numpy as np

from isologit.errors import InputError
from isologit.formats.dtypes import Array
from isologit.parity.report import Check
from isologit.runtime.tokenizer import encode

MAX_TEXT_TOKENS = 65536
_WINDOW, _FARTHEST = 256, 32768


@dataclass(frozen=True)
class Row:
    tokens: tuple[int, ...]
    positions: tuple[int, ...] | None = None  # None counts from zero


@dataclass
class Scenario:
    """Calls that share one cache. Each call is a batch of (row, start, stop, pad on the left?)."""

    name: str
    calls: list[list[tuple[Row, int, int, bool]]] = field(default_factory=list)

    @property
    def rows(self) -> list[Row]:
        return [piece[0] for piece in self.calls[0]]

    def batches(self) -> list[tuple[Array, Array]]:
        """The tokens and mask of each call."""
        batches = []
        for call in self.calls:
            tokens, mask = np.zeros((2, len(call), max(stop - start for _, start, stop, _ in call)), np.int64)
            for index, (row, start, stop, left) in enumerate(call):
                columns = slice(start - stop, None) if left else slice(stop - start)
                tokens[index, columns], mask[index, columns] = row.tokens[start:stop], 1
            batches.append((tokens, mask))
        return batches


@dataclass(frozen=True)
class Probe:
    main: Row
    second: Row
    far: Row | None  # RoPE is relative, so only tokens that are far apart show its slow channels
    held_out: list[Row]

    @property
    def rows(self) -> list[Row]:
        return [row for row in (self.main, self.second, self.far) if row]

    def scenarios(self, cache: bool, left_padding: bool, positions: bool) -> list[Scenario]:
        main, second = self.main, self.second
        length = len(main.tokens)
        found = [whole("full pass", main)]
        if positions and self.far:
            found.append(whole("far positions", self.far))
        if cache and length >= 6:
            short = min(length // 2, len(second.tokens)) - 1
            found.append(_in_steps("cached decoding", main, [short, short + 1, short + 2]))
            found.append(_in_steps("chunked prefill", main, [length // 3, length - 1, length]))
            prompts = [(main, 0, short, False), (second, 0, short // 2, False)]
            prompts += [(main, 0, short // 3 + 1, True)] if left_padding else []
            found.append(Scenario("padded batch", [prompts, [(row, n, n + 1, False) for row, _, n, _ in prompts]]))
        return found


def whole(name: str, row: Row) -> Scenario:
    return _in_steps(name, row, [len(row.tokens)])


def every_token(name: str, row: Row, all_logits: bool) -> Scenario:
    """One token at a time, if a call gives logits only for its last."""
    return whole(name, row) if all_logits else _in_steps(name, row, list(range(1, len(row.tokens) + 1)))


def _in_steps(name: str, row: Row, stops: list[int]) -> Scenario:
    return Scenario(name, [[(row, start, stop, False)] for start, stop in zip([0, *stops], stops, strict=False)])


def make_probe(tokenizer: Any, vocabulary: int, context: int, rotary: bool) -> Probe:
    """Real text where there is a tokenizer, and seeded ids where there is none."""
    random = np.random.default_rng(0)
    ids: list[int] = random.integers(vocabulary, size=1024).tolist()
    if tokenizer is not None:
        ids = (encode(tokenizer, _held_out_text(), vocabulary) + ids)[:1024]
    main, second = Row(tuple(ids[: min(64, context)])), Row(tuple(ids[170 : 170 + min(32, context)]))
    far = None
    if rotary and context > len(main.tokens):
        spots = np.sort(random.choice(min(context, _FARTHEST), len(second.tokens), replace=False))
        far = Row(main.tokens[: len(spots)], tuple(spots.tolist()))
    return Probe(main, second, far, windows(ids, context))


def _held_out_text() -> str:
    return resources.files(__package__).joinpath("held_out.txt").read_text(encoding="utf-8")


def check_tokenizer(ours: Any, theirs: Any) -> Check:
    """Equal logits are no use if the same text becomes other tokens."""
    same = ours(_held_out_text(), verbose=False).input_ids == theirs(_held_out_text(), verbose=False).input_ids
    return Check("tokenizer", same, "" if same else "it turns the same text into other ids than the source's")


def windows(ids: Sequence[int], context: int) -> list[Row]:
    size = min(_WINDOW, context)
    return [Row(tuple(ids[start : start + size])) for start in range(0, len(ids), size)]


def text_rows(text: str, tokenizer: Any, vocabulary: int, context: int) -> list[Row]:
    if tokenizer is None:
        raise InputError("--text needs a tokenizer, and neither the artifact nor its source has one. Leave it out.")
    ids = encode(tokenizer, text[: 32 * MAX_TEXT_TOKENS], vocabulary)
    if not text.strip() or len(ids) > MAX_TEXT_TOKENS or len(text) > 32 * MAX_TEXT_TOKENS:
        raise InputError(
            f"--text is {'too long' if text.strip() else 'empty'}. Give from 1 to {MAX_TEXT_TOKENS:,} tokens."
        )
    return windows(ids, context)
