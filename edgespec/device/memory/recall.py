"""Connects a client to its memory file. If the file fails, the user is warned once, and replies go on without it.

No reply waits for another program's lock on the file. It drafts from what was last read, and its text is saved later.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from edgespec.core.errors import EdgespecError
from edgespec.core.messages import ModelInfo
from edgespec.core.ngram import Corpus
from edgespec.device.connection import Connection
from edgespec.device.memory.text_store import MemoryLocked, TextStore
from edgespec.device.supervisor import DrafterSupervisor

log = logging.getLogger("edgespec")

_MAX_UNSAVED_REPLIES = 256
# A client that closes has no later chance to save, so it waits about as long as another client's save takes.
_LAST_LOCK_WAIT_S = 0.25


class Recall:
    def __init__(self, path: Path) -> None:
        self._store = TextStore(path, lock_wait_s=0)
        # Replies that overlap take turns at the file, so that one does not find it locked by another.
        self._turn = asyncio.Lock()
        self._unsaved: deque[str] = deque(maxlen=_MAX_UNSAVED_REPLIES)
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
            async with self._turn:
                return await asyncio.to_thread(self._store.corpus, self._pieces[fingerprint])
        except EdgespecError as error:
            self._warn_once(error)
            return None

    async def save_reply(self, text: str) -> None:
        if text.strip():
            self._unsaved.append(text.replace("\0", ""))
        await self._save_waiting_replies()

    async def close(self) -> None:
        self._store.lock_wait_s = _LAST_LOCK_WAIT_S
        await self._save_waiting_replies()
        if self._unsaved:
            log.warning("another program has locked %s; replies not saved: %d", self._store.path, len(self._unsaved))

    async def _save_waiting_replies(self) -> None:
        async with self._turn:
            while self._unsaved:
                try:
                    await asyncio.to_thread(self._store.add_reply, self._unsaved[0])
                except MemoryLocked:
                    return
                except EdgespecError as error:
                    self._warn_once(error)
                self._unsaved.popleft()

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
    return await connection.download_vocabulary()
