"""The exceptions that callers are meant to catch."""

from isologit.terminal import printable


class IsologitError(Exception):
    """Base class of every deliberate failure."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class InputError(IsologitError):
    """Bad input or usage. The message names the cause and the next step."""


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit inside one of our sentences."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(".")
