"""A drafter's model once it is loaded, whatever runs it."""

from collections.abc import Callable
from dataclasses import dataclass

from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.interfaces import Drafter
from edgespec.core.messages import Open


@dataclass(frozen=True)
class Backend:
    drafter: Drafter
    vocabulary: Vocabulary
    # What really does the arithmetic, for people to read.
    runs_on: str
    close: Callable[[], None]
    # False if a pass can score only one path.
    trees: bool = True
    # Gives a request its prompt's ids with no server's help, if the back end has a tokenizer.
    encode: Callable[[Open], Open] | None = None
