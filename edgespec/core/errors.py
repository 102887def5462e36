"""The errors that users see. Each message is one line that names the cause and the next step.

A message is for people. Code that must tell errors apart reads the class or the `code`, and never the words.
"""

import difflib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Literal

# The codes are those of OpenAI's API, so that the HTTP layer can pass them on.
CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
# The daemon does not accept the device's token.
TOKEN_REFUSED = "invalid_api_key"
# The daemon failed on this request, and would fail on it again.
SERVER_FAULT = "server_error"
# This one is edgespec's own. The request names an image by its digest, and must be sent again with the image's data.
IMAGE_NOT_FOUND = "image_not_found"

# The gRPC status codes with which a server may end a call.
StatusCode = Literal[
    "INVALID_ARGUMENT",
    "UNIMPLEMENTED",
    "FAILED_PRECONDITION",
    "RESOURCE_EXHAUSTED",
    "DEADLINE_EXCEEDED",
    "UNAVAILABLE",
    "UNAUTHENTICATED",
    "ABORTED",
    "INTERNAL",
]


class EdgespecError(Exception):
    """A failure outside the program, such as a dead link or a full disk. The command line exits with status 1.

    `code` names the cause for programs. It is None where the class says all that a caller can act on.
    `prompt_tokens` is the length of a prompt that was tokenized and found too long for the context. Otherwise it is 0.
    """

    def __init__(self, *args: object, code: str | None = None, prompt_tokens: int = 0) -> None:
        super().__init__(*args)
        self.code = code
        self.prompt_tokens = prompt_tokens


class UsageError(EdgespecError):
    """A mistake that the caller can correct. The command line exits with status 2."""


class BusyError(EdgespecError):
    """No server has room for the reply just now."""

    def __init__(self, message: str, retry_after_s: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class Refusal(UsageError):
    """The reason why the server ends a reply early. It crosses the wire as the call's status and trailers."""

    def __init__(
        self,
        reason: str,
        status: StatusCode = "INVALID_ARGUMENT",
        retry_after_s: int = 0,
        *,
        code: str | None = None,
        prompt_tokens: int = 0,
    ) -> None:
        super().__init__(reason, code=code, prompt_tokens=prompt_tokens)
        self.status = status
        self.retry_after_s = retry_after_s


def error_for_status(reason: str, status: str | None, code: str | None, prompt_tokens: int = 0) -> EdgespecError:
    """Returns the error that a user sees when a call has ended for good with this gRPC status."""
    if status == "UNAUTHENTICATED":
        return UsageError(reason, code=TOKEN_REFUSED)
    if status in ("INVALID_ARGUMENT", "UNIMPLEMENTED"):
        return UsageError(reason, code=code, prompt_tokens=prompt_tokens)
    if status == "INTERNAL":
        return EdgespecError(reason, code=SERVER_FAULT)
    return EdgespecError(reason, code=code)


def check_range(name: str, value: float, lowest: float, highest: float, *, whole: bool = False) -> None:
    """Raises a UsageError unless `value` is a number from `lowest` to `highest`."""
    # The built-in types come first, because they are many times quicker to test for than the abstract ones.
    number_types = (int, Integral) if whole else (float, int, Real)
    if not (isinstance(value, number_types) and lowest <= value <= highest):
        wanted = "a whole number" if whole else "a number"
        raise UsageError(f"{name} is {value!r}; give {wanted} from {lowest} to {highest}")


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{name} is {repr(value)[:40]}; use one of {', '.join(choices)}")


def check_format(source: object, found: object, known: int) -> None:
    """Raises a UsageError unless the stored file `source` has the format version that this release reads."""
    if str(found) != str(known):
        raise UsageError(f"{source} has format {found!r:.20}, and this edgespec reads {known}; upgrade it")


def suggest(word: str, choices: Collection[str]) -> str:
    """Returns the next step for a message about a misspelt `word`: the closest choice, if any, and then all of them."""
    listed = ", ".join(choices)
    if close := difflib.get_close_matches(word[:100], choices, n=1, cutoff=0.5):
        return f"did you mean {close[0]}? Use one of {listed}"
    return f"use one of {listed}"


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps the imports of an optional part, so that a missing package becomes an error that names its extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(
            f"the package {error.name} is missing; install edgespec with its '{extra}' extra "
            f"(in a checkout: pip install '.[{extra}]')"
        ) from None
