"""The cache on disk, which holds downloaded models and compiled kernels.

An entry is a file or a folder. It is built in `ENTRY.partial/` under the lock `ENTRY.lock`, and then renamed into
place, so it is complete when it appears. Something else may cut it short later, such as a copy of the cache to another
disk. So a folder holds a list of its files' sizes, and is built again if one of them has shrunk or gone.
"""

import json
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
_SIZES_FILE = ".sizes.json"


def cache_dir() -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get("EDGESPEC_CACHE") or f"{cache_home}/edgespec"
    try:
        return Path(folder).expanduser()
    except RuntimeError:
        raise UsageError(f"the cache {folder} is in no home folder; set EDGESPEC_CACHE to a whole path") from None


def _has_shrunk(entry: Path) -> bool:
    try:
        sizes = json.loads((entry / _SIZES_FILE).read_text())
    except (OSError, ValueError):  # The entry is one file, or an earlier release built it.
        return False
    return any(not (entry / name).exists() or (entry / name).stat().st_size < size for name, size in sizes.items())


def is_built(entry: Path, lacks_data: Callable[[Path], bool] = _has_shrunk) -> bool:
    """Returns whether `entry` exists and is whole. If it lacks data, it is deleted, so that it can be built again."""
    if entry.exists() and lacks_data(entry):
        with _locked(entry):
            # Another process may have replaced it while this one waited.
            if entry.exists() and lacks_data(entry):
                print(f"{entry} is cut short, so it is deleted and will be made again", file=sys.stderr)
                _delete(entry)
    return entry.exists()


def build_once(entry: Path, build: Callable[[Path], Path]) -> Path:
    """Returns `entry`, after building it if it does not exist. Of several processes, only one builds it.

    `build` is given a scratch folder, and returns the finished file or folder that it made there. If it fails, the
    scratch folder is kept, so that the next try can resume a download.
    """
    try:
        if is_built(entry):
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
    if result.is_dir():
        _record_sizes(result)
    # The data must reach the disk before the rename does, or a power cut could leave a truncated entry.
    for path in [result, *result.rglob("*")]:
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
    result.replace(entry)
    shutil.rmtree(scratch, ignore_errors=True)


def _record_sizes(folder: Path) -> None:
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != _SIZES_FILE]
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
    (folder / _SIZES_FILE).write_text(json.dumps(sizes))


def _delete(entry: Path) -> None:
    if entry.is_dir() and not entry.is_symlink():
        shutil.rmtree(entry)
    else:
        entry.unlink()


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
