"""A drafter's model as a client sees it: checked against the target, named once if it fails, and started again."""

import asyncio
import logging
import time
from collections.abc import Sequence

from edgespec.chat.vocabulary import disagreement
from edgespec.core.errors import EdgespecError, UsageError
from edgespec.core.interfaces import Candidates, DraftBatch
from edgespec.core.messages import ModelInfo, Open
from edgespec.device.connection import Connection
from edgespec.device.drafter_process import DrafterProcess, DraftModelInfo, LoadRequest

log = logging.getLogger("edgespec")

# After a fault. It doubles with each one, up to an hour.
RESTART_S = 15.0


class DrafterSupervisor:
    """One reply uses it at a time, and holds `lock`. `traits` is None unless the model is loaded."""

    def __init__(self, load: LoadRequest) -> None:
        self.name = load.name
        self.lock = asyncio.Lock()
        self.traits: DraftModelInfo | None = None
        self._load = load
        self._process: DrafterProcess | None = None
        self._restart: asyncio.Task[None] | None = None
        self._faults = 0
        self._failed_at = 0.0
        self._fits: dict[bytes, bool] = {}

    async def start(self, *, quietly: bool) -> None:
        """A mistake of the user's is raised, unless `quietly`. Any other fault is named."""
        if self._process:
            await self._process.close()
        faults = self._faults
        try:
            self._process = await DrafterProcess.spawn(self._failed)
            self.traits = await self._process.ask(self._load)
        except (EdgespecError, OSError) as error:
            if isinstance(error, UsageError) and not quietly:
                raise
            if faults == self._faults:
                self._failed(str(error))

    async def revive(self) -> None:
        """Starts a model that has failed, if it is time. That goes on if the caller is cancelled."""
        due = time.monotonic() >= self._failed_at + min(3600, RESTART_S * 2 ** min(self._faults - 1, 20))
        if not self.traits and due and (not self._restart or self._restart.done()):
            self._restart = asyncio.create_task(self.start(quietly=True))
        if self._restart:
            await asyncio.shield(self._restart)

    async def check(self, target: ModelInfo, connection: Connection) -> None:
        key = target.vocabulary_fingerprint
        if (traits := self.traits) and key not in self._fits:
            same = traits.vocabulary.fingerprint == key
            tokens = () if same else (await connection.describe(with_tokens=True)).tokens
            if problem := disagreement(traits.vocabulary.ordinary, tokens):
                log.warning("%s, so %s is not used; pick one of the target's family, or ngram", problem, self.name)
            self._fits[key] = not problem

    def context_for(self, target: ModelInfo | None) -> int:
        """The longest prefix that it can draft for, or 0 unless it runs and has passed the check."""
        fits = target and self._fits.get(target.vocabulary_fingerprint)
        return self.traits.context if self.traits and fits else 0

    async def run(self, batch: DraftBatch) -> Sequence[Candidates]:
        assert self._process
        candidates: Sequence[Candidates] = await self._process.ask(batch)
        return candidates

    async def encode(self, request: Open) -> Open:
        assert self._process
        encoded: Open = await self._process.ask(request)
        return encoded

    async def close(self) -> None:
        if self._restart:
            self._restart.cancel()
        if self._process:
            await self._process.close()

    def _failed(self, reason: str) -> None:
        if not self._faults:
            log.warning("replies go on without the drafter %s until it works again: %s", self.name, reason)
        self.traits, self._faults, self._failed_at = None, self._faults + 1, time.monotonic()
