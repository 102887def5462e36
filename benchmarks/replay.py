"""One core cannot draft for several phones. This stands in for a client's model, with recorded guesses."""

import asyncio

from edgespec.device.drafter_process import DraftModelInfo, LoadRequest
from edgespec.device.supervisor import DrafterSupervisor
from edgespec.models.recorded import RecordedDrafter


class Replay(DrafterSupervisor):
    """Each pass takes the time that `curve` gives. Call `drafter.start` with a reply's script before the reply."""

    def __init__(self, curve, target):
        super().__init__(LoadRequest("a recording", 0, 0))
        self.drafter, self.curve = RecordedDrafter(), curve
        self.traits = DraftModelInfo(self.drafter.context, None, "a recording", True, False, 0)
        self._fits[target.vocabulary_fingerprint] = True

    async def run(self, batch):
        candidates, context = self.drafter.run(batch), len(batch.prefix)
        rows = len(batch.paths) if candidates else batch.prefill_rows
        await asyncio.sleep(self.curve.seconds(rows, context, rows * context))
        return candidates
