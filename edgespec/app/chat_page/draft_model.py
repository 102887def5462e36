"""The draft model that the daemon offers to the chat page. It is fetched and packed when a user first asks for it."""

import asyncio
import logging
import os
import sys
import time
from pathlib import Path
from subprocess import DEVNULL, PIPE

from edgespec.core.errors import EdgespecError, UsageError

# After a failure, the users who ask within this time get the same answer.
_RETRY_AFTER_S = 60.0
_TIMEOUT_S = 600.0

log = logging.getLogger("edgespec")


class PageDraftModel:
    def __init__(self) -> None:
        # A GGUF model as `edgespec pull` takes it, or "" if there is none.
        self.name = ""
        # Whether the daemon runs it too. The page then gains little, and does not suggest it.
        self.runs_on_server = False
        self._packing: asyncio.Task[Path | None] | None = None
        self._failed_at = 0.0

    async def prepare(self) -> Path:
        """Returns the packed file. Its folder's name identifies it."""
        if not self.name:
            raise UsageError("this server has no draft model for the page; its operator can name one with --drafter")
        if not self._packing or self._is_stale(self._packing):
            self._packing = asyncio.create_task(self._pack())
        if packed := await asyncio.shield(self._packing):
            return packed
        raise EdgespecError("the server's draft model cannot run in a page; its operator finds the cause in the log")

    def _is_stale(self, packing: asyncio.Task[Path | None]) -> bool:
        if not packing.done():
            return False
        packed = packing.result()
        return not packed.exists() if packed else time.monotonic() > self._failed_at + _RETRY_AFTER_S

    async def _pack(self) -> Path | None:
        try:
            return await asyncio.wait_for(_pack_in_a_process(self.name), _TIMEOUT_S)
        except (EdgespecError, OSError) as error:
            cause = str(error) or f"it was not ready within {_TIMEOUT_S:.0f} s"
            log.error("the page cannot have the draft model", extra={"fields": {"error": cause}})
            self._failed_at = time.monotonic()
            return None


async def _pack_in_a_process(name: str) -> Path:
    """Packing runs Python for several seconds. In this process, that would hold the GIL and stall every reply."""
    command = [sys.executable, "-P", "-m", "edgespec.draft_models.browser", name]
    process = await asyncio.create_subprocess_exec(*command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE)
    try:
        output, errors = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
    if process.returncode:
        last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise EdgespecError(last_line or f"packing it ended with status {process.returncode}")
    return Path(os.fsdecode(output).strip())
