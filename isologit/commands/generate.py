"""`isologit generate`."""

from collections.abc import Iterator, Sequence
from typing import Any, overload

from isologit.convert.hf import as_list, token_ids
from isologit.errors import InputError, first_line
from isologit.formats.hub import Source, locate
from isologit.formats.side_files import generation_settings, side_files
from isologit.runtime.artifact import open_artifact, open_runner
from isologit.runtime.decoding import Decoding
from isologit.runtime.sampling import Sampling
from isologit.runtime.tokenizer import encode, load_tokenizer, stream_text

DEFAULT_NEW_TOKENS = 64


class Generator:
    """An artifact, loaded once for many prompts. It serves one call at a time.

    Each method takes `temperature`, `top_k`, `top_p` and `seed`, and is greedy without the first three.
    """

    def __init__(self, artifact: Source, device: str = "cpu", *, trust: bool = False) -> None:
        opened = open_artifact(locate(artifact))
        runner = open_runner(opened, device, trust)
        self.tokenizer = load_tokenizer(side_files(opened.folder), opened.model_type)
        if self.tokenizer is None:
            raise InputError(
                f"{opened.folder} has no tokenizer. Convert a source that has one, or import with --tokenizer."
            )
        self.tokens = opened.tokens | token_ids(generation_settings(opened.folder))
        self.rows = opened.vocabulary
        stops = as_list(self.tokens.get("eos_token_id", self.tokenizer.eos_token_id))
        self.decoding = Decoding(runner, opened.context_length, stops, len(self.tokenizer))

    def stream(
        self,
        prompt: str,
        max_new_tokens: int | None = None,
        *,
        chat: bool = False,
        speculate: bool = True,
        **sampling: Any,
    ) -> Iterator[str]:
        """The continuation, piece by piece."""
        ids = self.encode(prompt, chat)
        tokens = self.decoding.one(ids, self._count(max_new_tokens, [ids]), Sampling(**sampling), speculate)
        return stream_text(self.tokenizer, ids, tokens)

    def batch(
        self, prompts: Sequence[str], max_new_tokens: int | None = None, *, chat: bool = False, **sampling: Any
    ) -> list[str]:
        rows = [self.encode(prompt, chat) for prompt in prompts]
        results = self.decoding.many(rows, self._count(max_new_tokens, rows), Sampling(**sampling)) if rows else []
        return ["".join(stream_text(self.tokenizer, ids, tokens)) for ids, tokens in zip(rows, results, strict=True)]

    def encode(self, prompt: str, chat: bool = False) -> list[int]:
        if chat:
            if not self.tokenizer.chat_template:
                raise InputError(
                    "This model has no chat template. Leave out --chat, or use an instruction-tuned model."
                )
            try:  # transformers renders templates in Jinja's sandbox
                messages = [{"role": "user", "content": prompt}]
                prompt = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            except Exception as error:
                raise InputError(
                    f"The chat template fails: {first_line(error)}. Correct it, or leave out --chat."
                ) from None
        ids = encode(self.tokenizer, prompt, self.rows, special_tokens=not chat)
        return ids or [token for token in as_list(self.tokens.get("bos_token_id"))[:1] if token < self.rows]

    def _count(self, asked: int | None, rows: Sequence[Sequence[int]]) -> int:
        room = self.decoding.context_length - max(map(len, rows)) + 1
        return min(DEFAULT_NEW_TOKENS, room) if asked is None else asked


@overload
def generate(artifact: Source, prompt: str, max_new_tokens: int | None = None, **options: Any) -> str: ...
@overload
def generate(artifact: Source, prompt: list[str], max_new_tokens: int | None = None, **options: Any) -> list[str]: ...
def generate(
    artifact: Source,
    prompt: str | list[str],
    max_new_tokens: int | None = None,
    *,
    device: str = "cpu",
    trust: bool = False,
    speculate: bool = True,
    **options: Any,
) -> str | list[str]:
    """The continuation of a prompt, or of each in a list. The options are those of `Generator`'s methods."""
    generator = Generator(artifact, device, trust=trust)
    if isinstance(prompt, str):
        return "".join(generator.stream(prompt, max_new_tokens, speculate=speculate, **options))
    return generator.batch(prompt, max_new_tokens, **options)
