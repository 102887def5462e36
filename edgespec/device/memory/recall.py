"""Connects a client to its memory file. If the file fails, the user is warned once, and replies go on without it."""

import asyncio
import logging
from collections.abc import Sequence

from edgespec.core.errors import EdgespecError
from edgespec.core.messages import ModelInfo
from edgespec.core.ngram import Corpus
from edgespec.device.connection import Connection
from edgespec.device.memory.text_store import TextStore
from edgespec.device.supervisor import DrafterSupervisor

log = logging.getLogger("edgespec")


class Recall:
    def __init__(self, store: TextStore) -> None:
        self._store = store
        # The pieces of each target's vocabulary, by the vocabulary's fingerprint.
        self._pieces: dict[bytes, Sequence[bytes]] = {}
        self._has_warned = False

    async def load_corpus(
        self, target: ModelInfo, supervisor: DrafterSupervisor | None, connection: Connection
    ) -> Corpus | None:
        """Returns the stored texts in the target model's tokens, for prompt lookup, or None after a failure."""
        fingerprint = target.vocabulary_fingerprint
        try:
            if fingerprint not in self._pieces:
                self._pieces[fingerprint] = await _find_pieces(fingerprint, supervisor, connection)
            return await asyncio.to_thread(self._store.corpus, self._pieces[fingerprint])
        except EdgespecError as error:
            self._warn_once(error)
            return None

    async def save_reply(self, text: str) -> None:
        if not text.strip():
            return
        try:
            await asyncio.to_thread(self._store.add_reply, text.replace("\0", ""))
        except EdgespecError as error:
            self._warn_once(error)

    def _warn_once(self, error: EdgespecError) -> None:
        if not self._has_warned:
            log.warning("replies go on without the memory: %s", error)
        self._has_warned = True


async def _find_pieces(
    fingerprint: bytes, supervisor: DrafterSupervisor | None, connection: Connection
) -> Sequence[bytes]:
    """Returns the target's vocabulary. It is downloaded from the server unless the draft model has the same one."""
    if supervisor and supervisor.model_info and supervisor.model_info.vocabulary.fingerprint == fingerprint:
        return supervisor.model_info.vocabulary.ordinary
    description = await connection.describe(with_tokens=True)
    return list(description.tokens)
