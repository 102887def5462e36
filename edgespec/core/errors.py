"""The errors that users see. Each message is one line that names the cause and the next step."""

import difflib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from numbers import Integral, Real


class EdgespecError(Exception):
    """A failure outside the program, such as a dead link or a full disk. The command line exits with status 1."""


class UsageError(EdgespecError):
    """A mistake that the caller can correct. The command line exits with status 2."""


class BusyError(EdgespecError):
    """No server has room for the reply just now."""

    def __init__(self, message: str, retry_after_s: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


def check_range(name: str, value: float, lowest: float, highest: float, *, whole: bool = False) -> None:
    # The plain types come first, since they are many times quicker to test for.
    if not (isinstance(value, (int, Integral) if whole else (float, int, Real)) and lowest <= value <= highest):
        raise UsageError(f"{name} is {value!r}; give a {'whole ' * whole}number from {lowest} to {highest}")


def check_format(source: object, found: object, known: int) -> None:
    if str(found) != str(known):
        raise UsageError(f"{source} has format {found!r:.20}, and this edgespec reads {known}; upgrade it")


def suggest(word: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(word[:100], choices, n=1, cutoff=0.5)
    return (f"did you mean {close[0]}? Use" if close else "use") + f" one of {', '.join(choices)}"


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps the imports of an optional part, so that its absence names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(
            f"the package {error.name} is missing; install edgespec with its '{extra}' extra "
            f"(in a checkout: pip install '.[{extra}]')"
        ) from None
