"""Supervises the draft model's process: starts it, tells it the target's vocabulary, and restarts it after a failure.

A draft model only adds speed, so its failure never fails a reply that a server verifies. The user is warned once
for each outage.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress

from edgespec.chat.vocabulary import disagreement
from edgespec.core.errors import EdgespecError, UsageError
from edgespec.core.interfaces import Candidates, DraftBatch
from edgespec.core.messages import ModelInfo, Open
from edgespec.device.connection import Connection
from edgespec.device.drafter_process import DrafterProcess, DraftFor, DraftModelInfo, LoadRequest
from edgespec.draft_models.backend import Look

log = logging.getLogger("edgespec")

# The wait before a restart. It doubles with each failure, up to the maximum.
RESTART_S = 15.0
_MAX_RESTART_S = 3600
# A model that has run this many passes since it last failed has recovered, and its earlier failures are forgotten.
RECOVERED_PASSES = 1000


class DrafterSupervisor:
    """The client's draft model. It has one KV cache, so one reply uses it at a time, and holds `lock` meanwhile."""

    def __init__(self, load: LoadRequest) -> None:
        self.name = load.name
        self.lock = asyncio.Lock()
        # This is None while the model is not loaded.
        self.model_info: DraftModelInfo | None = None
        self._load = load
        self._process: DrafterProcess | None = None
        self._restart: asyncio.Task[None] | None = None
        self._failures = 0
        self._failed_at = 0.0
        self._passes_since_failure = 0
        # For each target vocabulary that has been checked, by its fingerprint: its pieces if the model's tokens must be
        # mapped to them, or else None.
        self._target_pieces: dict[bytes, Sequence[bytes] | None] = {}
        # The pieces that the process maps its tokens to now.
        self._mapped_to: Sequence[bytes] | None = None

    @property
    def is_mapped(self) -> bool:
        """Whether the model now drafts for a target with another vocabulary."""
        return self._mapped_to is not None

    @property
    def may_have_tokenizer(self) -> bool:
        """False only if the model is loaded, and is known to have no tokenizer."""
        return not self.model_info or self.model_info.encodes

    async def start(self, *, quietly: bool) -> None:
        """Starts the process and loads the model.

        A UsageError, such as a wrong model name, is raised unless `quietly`. Any other failure becomes a warning.
        """
        if self._process:
            await self._process.close()
        self._mapped_to = None
        failures_before = self._failures
        try:
            self._process = await DrafterProcess.spawn(self._record_failure)
            self.model_info = await self._process.ask(self._load)
        except (EdgespecError, OSError) as error:
            if isinstance(error, UsageError) and not quietly:
                raise
            # If the process crashed, it has recorded this failure already.
            if self._failures == failures_before:
                self._record_failure(str(error))

    async def revive(self) -> None:
        """Restarts a failed model, if its wait is over. Cancelling the caller does not stop the restart."""
        is_restarting = self._restart and not self._restart.done()
        if not self.model_info and not is_restarting and time.monotonic() >= self._restart_at():
            self._restart = asyncio.create_task(self.start(quietly=True))
        if self._restart:
            await asyncio.shield(self._restart)

    async def check(self, target: ModelInfo, connection: Connection) -> None:
        """Readies the model to draft for `target`. If the two give their tokens different ids, the model's are mapped.

        The fingerprints usually settle that. Only if they differ is the target's whole vocabulary downloaded, once.
        """
        fingerprint = target.vocabulary_fingerprint
        if not self.model_info:
            return
        vocabulary = self.model_info.vocabulary
        if vocabulary.fingerprint == fingerprint:
            self._target_pieces[fingerprint] = None
        elif fingerprint not in self._target_pieces:
            try:
                pieces = await connection.download_vocabulary()
            except EdgespecError as error:
                log.warning("%s, so %s is not used until a later reply can check it", error, self.name)
                return
            self._target_pieces[fingerprint] = pieces if disagreement(vocabulary.ordinary, pieces) else None
        await self.draft_for(self._target_pieces[fingerprint])

    async def draft_for(self, pieces: Sequence[bytes] | None) -> None:
        """Has later batches taken to be in a vocabulary with these pieces, or with None in the model's own."""
        if self._process and pieces is not self._mapped_to:
            self._mapped_to = pieces
            # If this fails, the process stops, and records why.
            with suppress(EdgespecError):
                await self._process.ask(DraftFor(pieces))

    def context_for(self, target: ModelInfo | None) -> int:
        """Returns the longest prefix that the model can draft after. It is 0 unless it is loaded and passed `check`."""
        if self.model_info and target and target.vocabulary_fingerprint in self._target_pieces:
            return self.model_info.context
        return 0

    async def run(self, batch: DraftBatch) -> Sequence[Candidates]:
        """Runs one forward pass."""
        assert self._process
        candidates: Sequence[Candidates] = await self._process.ask(batch)
        self._passes_since_failure += 1
        if self._passes_since_failure >= RECOVERED_PASSES:
            self._failures = 0
        return candidates

    async def look(self, look: Look) -> None:
        """Shows a prompt's images to a draft model that can see. If that fails, or it is mapped, it drafts blind."""
        with suppress(EdgespecError):
            while self._process and self.model_info and self.model_info.sees and not self.is_mapped:
                if await self._process.ask(look):
                    return

    async def encode(self, request: Open) -> Open:
        """Tokenizes the prompt with the draft model's own chat template, for a reply that no server has opened."""
        assert self._process
        encoded: Open = await self._process.ask(request)
        return encoded

    async def close(self) -> None:
        if self._restart:
            self._restart.cancel()
        if self._process:
            await self._process.close()

    def _restart_at(self) -> float:
        doublings = min(self._failures - 1, 20)
        return self._failed_at + min(_MAX_RESTART_S, RESTART_S * 2.0**doublings)

    def _record_failure(self, reason: str) -> None:
        if not self._failures:
            log.warning("replies go on without the drafter %s until it works again: %s", self.name, reason)
        self.model_info = None
        self._failures += 1
        self._passes_since_failure = 0
        self._failed_at = time.monotonic()
