"""Replays a draft model's recorded logits on a real client, because one core cannot draft for several phones."""

import asyncio
from collections.abc import Sequence

from edgespec import AsyncClient
from edgespec.core.cost import CostCurve
from edgespec.core.interfaces import Candidates, DraftBatch
from edgespec.core.messages import ModelInfo
from edgespec.device.connection import Connection
from edgespec.device.drafter_process import DraftModelInfo, LoadRequest
from edgespec.device.supervisor import DrafterSupervisor
from edgespec.models.recorded import RecordedDrafter
from edgespec.sim.phone import time_pass


class _ReplaySupervisor(DrafterSupervisor):
    """Starts no process. Each forward pass only sleeps for the time that the cost curve gives."""

    def __init__(self, drafter: RecordedDrafter, curve: CostCurve, vocabulary_fingerprint: bytes) -> None:
        super().__init__(LoadRequest("a recording", context=0, threads=0))
        self.model_info = DraftModelInfo(drafter.context, None, "a recording", trees=True, encodes=False, pass_s=0)
        self._target_pieces[vocabulary_fingerprint] = None
        self._drafter = drafter
        self._curve = curve

    async def check(self, target: ModelInfo, connection: Connection) -> None:
        """A recording is in the target's own vocabulary."""

    async def run(self, batch: DraftBatch) -> Sequence[Candidates]:
        prefilled_tokens = self._drafter._prefilled
        candidates = self._drafter.run(batch)
        seconds, _ = time_pass(self._curve, batch, prefilled_tokens, scored=bool(candidates))
        await asyncio.sleep(seconds)
        return candidates


def attach_recorded_drafter(client: AsyncClient, curve: CostCurve) -> RecordedDrafter:
    """Gives the client a recorded draft model. Pass each reply's script to its `start` before generating that reply."""
    drafter = RecordedDrafter()
    engine = client._engine
    engine.supervisor = _ReplaySupervisor(drafter, curve, engine.target.vocabulary_fingerprint)
    return drafter
