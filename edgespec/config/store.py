"""The folder of downloaded models and compiled kernels. An entry is there whole, or not at all."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from edgespec.core.errors import EdgespecError, UsageError


def cache_dir() -> Path:
    chosen = os.environ.get("EDGESPEC_CACHE") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/edgespec"
    try:
        return Path(chosen).expanduser()
    except RuntimeError:
        raise UsageError(f"the cache {chosen} is in no home folder; set EDGESPEC_CACHE to a whole path") from None


def build_once(entry: Path, build: Callable[[Path], Path]) -> Path:
    """Returns `entry`, first making it with `build(scratch folder) -> finished file or folder` if it is absent.

    Only one process builds an entry. The scratch folder outlives a failed build, so that a download can resume.
    """
    scratch = entry.with_name(entry.name + ".partial")
    try:
        if entry.exists():
            return entry
        entry.parent.mkdir(parents=True, exist_ok=True)
        with _locked(entry):
            if not entry.exists():
                scratch.mkdir(exist_ok=True)
                made = build(scratch)
                for path in filter(Path.is_file, [made, *made.rglob("*")]):
                    with path.open("rb+") as file:
                        os.fsync(file.fileno())
                made.replace(entry)
                shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise EdgespecError(
            f"cannot write {entry}: {error.strerror or error}; "
            "free some space or point EDGESPEC_CACHE at another folder"
        ) from error
    return entry


@contextmanager
def _locked(entry: Path) -> Iterator[None]:
    lock = FileLock(entry.with_name(entry.name + ".lock"))
    try:
        held = lock.acquire(timeout=2)
    except Timeout:
        print(f"waiting for another process, which is making {entry}", file=sys.stderr)
        held = lock.acquire()
    with held:
        yield
