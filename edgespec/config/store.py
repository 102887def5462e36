"""The cache on disk, which holds downloaded models and compiled kernels.

An entry is a file or a folder. It is built in `ENTRY.partial/` under the lock `ENTRY.lock`, and then renamed into
place, so an entry that exists is always complete.
"""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from edgespec.core.errors import EdgespecError, UsageError

# After waiting this long for a lock, tell the user why nothing is happening.
_SILENT_WAIT_S = 2


def cache_dir() -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get("EDGESPEC_CACHE") or f"{cache_home}/edgespec"
    try:
        return Path(folder).expanduser()
    except RuntimeError:
        raise UsageError(f"the cache {folder} is in no home folder; set EDGESPEC_CACHE to a whole path") from None


def build_once(entry: Path, build: Callable[[Path], Path]) -> Path:
    """Returns `entry`, after building it if it does not exist. Of several processes, only one builds it.

    `build` is given a scratch folder, and returns the finished file or folder that it made there. If it fails, the
    scratch folder is kept, so that the next try can resume a download.
    """
    try:
        if entry.exists():
            return entry
        entry.parent.mkdir(parents=True, exist_ok=True)
        with _locked(entry):
            # Another process may have built it while this one waited.
            if not entry.exists():
                _build_entry(entry, build)
    except OSError as error:
        raise EdgespecError(
            f"cannot write {entry}: {error.strerror or error}; "
            "free some space or point EDGESPEC_CACHE at another folder"
        ) from error
    return entry


def _build_entry(entry: Path, build: Callable[[Path], Path]) -> None:
    scratch = entry.with_name(entry.name + ".partial")
    scratch.mkdir(exist_ok=True)
    result = build(scratch)
    # The data must reach the disk before the rename does, or a power cut could leave a truncated entry.
    for path in [result, *result.rglob("*")]:
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
    result.replace(entry)
    shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _locked(entry: Path) -> Iterator[None]:
    lock = FileLock(entry.with_name(entry.name + ".lock"))
    try:
        acquired = lock.acquire(timeout=_SILENT_WAIT_S)
    except Timeout:
        print(f"waiting for another process, which is making {entry}", file=sys.stderr)
        acquired = lock.acquire()
    with acquired:
        yield
