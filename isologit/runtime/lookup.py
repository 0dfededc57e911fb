"""Prompt-lookup speculation: guess that the text goes on as it did when its last tokens appeared before."""

from collections.abc import Iterable

_KEY_LENGTHS = (4, 3, 2)
_LONGEST_DRAFT = 15
_TOKEN_COST = 0.25  # of checking one more drafted token, in decode steps, with a margin
_MEMORY, _SHARED_MISS = 0.95, 0.05


class Drafter:
    """Drafts are as long as the evidence warrants, so text that does not repeat costs next to nothing.

    For each length of match it learns how often the next token then followed, also from guesses that it did not
    submit. A token is drafted only while its chance of being accepted exceeds the cost of checking it.
    """

    def __init__(self, prompt: Iterable[int]) -> None:
        self.tokens: list[int] = []
        self.followers: dict[tuple[int, ...], int] = {}
        self.source, self.matched = 0, 0  # the last `matched` tokens also end just before tokens[source]
        self.hits = [0.0, 0.0, 0.5, 0.8, 1.1, 1.4, 1.6, 1.7, 1.9]  # by match length; a prior worth two tries
        self.tries = [2.0] * len(self.hits)
        for token in prompt:
            self._index(token)
        self._search()

    def append(self, token: int) -> None:
        hit = bool(self.matched) and self.tokens[self.source] == token
        if self.matched:
            bucket = min(self.matched, len(self.hits) - 1)
            self.hits[bucket] = _MEMORY * self.hits[bucket] + hit
            self.tries[bucket] = _MEMORY * self.tries[bucket] + 1
            for longer in range(bucket + 1, len(self.tries)) if not hit else ():
                self.tries[longer] += _SHARED_MISS  # long matches are rare, and would keep their hopeful prior
        self._index(token)
        if hit:
            self.source, self.matched = self.source + 1, self.matched + 1
        else:
            self._search()

    def draft(self, room: int) -> list[int]:
        drafted: list[int] = []
        chance, period = 1.0, len(self.tokens) - self.source
        while self.matched and len(drafted) < min(room, _LONGEST_DRAFT):
            bucket = min(self.matched + len(drafted), len(self.hits) - 1)
            chance *= self.hits[bucket] / self.tries[bucket]
            if chance < (_TOKEN_COST if drafted else 2 * _TOKEN_COST):  # leaving the one-token kernels costs extra
                break
            drafted.append(self.tokens[self.source + len(drafted) % period])
        return drafted

    def _index(self, token: int) -> None:
        for length in _KEY_LENGTHS:
            if len(self.tokens) >= length:
                self.followers[tuple(self.tokens[-length:])] = len(self.tokens)
        self.tokens.append(token)

    def _search(self) -> None:
        found = (self.followers.get(tuple(self.tokens[-length:])) for length in _KEY_LENGTHS)
        self.source, self.matched = next((source for source in found if source), 0), 0
        while (
            self.matched < self.source and self.tokens[self.source - self.matched - 1] == self.tokens[-self.matched - 1]
        ):
            self.matched += 1
            if self.matched == len(self.hits):
                break
