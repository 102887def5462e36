"""A client's use of its memory. A fault in that is named once, and never costs the user a reply."""

import asyncio
from collections.abc import Sequence

from edgespec.core.errors import EdgespecError
from edgespec.core.messages import ModelInfo
from edgespec.core.ngram import Corpus
from edgespec.device.connection import Connection
from edgespec.device.memory.text_store import TextStore
from edgespec.device.supervisor import DrafterSupervisor, log


class Recall:
    def __init__(self, memory: TextStore) -> None:
        self._memory = memory
        self._pieces: dict[bytes, Sequence[bytes]] = {}  # by the vocabulary's fingerprint
        self._named = False

    async def corpus(
        self, target: ModelInfo | None, worker: DrafterSupervisor | None, connection: Connection
    ) -> Corpus | None:
        """The vocabulary is the drafter's if that is the same, and is otherwise fetched once."""
        if not target:
            return None
        try:
            if (key := target.vocabulary_fingerprint) not in self._pieces:
                if worker and worker.traits and worker.traits.vocabulary.fingerprint == key:
                    self._pieces[key] = worker.traits.vocabulary.ordinary
                else:
                    self._pieces[key] = list((await connection.describe(with_tokens=True)).tokens)
            return await asyncio.to_thread(self._memory.corpus, self._pieces[key])
        except EdgespecError as error:
            self._name(error)
            return None

    async def keep(self, text: str) -> None:
        try:
            if text.strip():
                await asyncio.to_thread(self._memory.add_reply, text.replace("\0", ""))
        except EdgespecError as error:
            self._name(error)

    def _name(self, error: EdgespecError) -> None:
        if not self._named:
            log.warning("replies go on without the memory: %s", error)
        self._named = True
