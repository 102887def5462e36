"""A loaded draft model, as every runtime's `load` function returns it."""

from collections.abc import Callable
from dataclasses import dataclass

from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.interfaces import Drafter
from edgespec.core.messages import Open


@dataclass(frozen=True)
class Backend:
    drafter: Drafter
    vocabulary: Vocabulary
    # The runtime and the hardware, for people to read, such as "ONNX Runtime, CPU".
    runs_on: str
    close: Callable[[], None]
    # False if a pass can score only one path, so that it should draft chains.
    trees: bool = True
    # Tokenizes a request's prompt on the device, for replies with no server. None if the runtime has no tokenizer.
    encode: Callable[[Open], Open] | None = None
