"""Supervises the draft model's process: starts it, checks its vocabulary, and restarts it after a failure.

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
from edgespec.device.drafter_process import DrafterProcess, DraftModelInfo, LoadRequest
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
        # Whether the model can draft for a target, by the fingerprint of the target's vocabulary.
        self._fits: dict[bytes, bool] = {}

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
        """Checks that the draft and target models give their tokens the same ids, once for each target vocabulary.

        The fingerprints usually settle it. Only if they differ is the target's whole vocabulary downloaded.
        """
        fingerprint = target.vocabulary_fingerprint
        if not self.model_info or fingerprint in self._fits:
            return
        vocabulary = self.model_info.vocabulary
        problem = None
        if vocabulary.fingerprint != fingerprint:
            try:
                problem = disagreement(vocabulary.ordinary, await connection.download_vocabulary())
            except EdgespecError as error:
                log.warning("%s, so %s is not used until a later reply can check it", error, self.name)
                return
        if problem:
            log.warning("%s, so %s is not used; pick one of the target's family, or ngram", problem, self.name)
        self._fits[fingerprint] = not problem

    def context_for(self, target: ModelInfo | None) -> int:
        """Returns the longest prefix that the model can draft after. It is 0 unless it is loaded and passed `check`."""
        if self.model_info and target and self._fits.get(target.vocabulary_fingerprint):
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
        """Shows a prompt's images to a draft model that can see. If that fails, it drafts blind."""
        with suppress(EdgespecError):
            while self._process and self.model_info and self.model_info.sees:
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
