"""Lists and downloads the files of a Hugging Face repository."""

import hashlib
import json
import re
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

from edgespec.core.errors import EdgespecError, UsageError
from edgespec.hub.progress import show_progress
from edgespec.hub.request import TransientError, endpoint, get

_CHUNK_BYTES = 1 << 20
_MIN_PROGRESS_BYTES = 1_000_000
# A download gives up after this many tries in a row that made no progress. Each one adds to the delay before the next.
_MAX_STALLED_TRIES = 3
_RETRY_DELAY_S = 1.0
# The hub lists 1,000 files a page.
_MAX_PAGES = 100
_MAX_PAGE_BYTES = 16_000_000
_SHA256_HEX_DIGITS = 64


@dataclass(frozen=True)
class File:
    """One file of a repository, at one revision."""

    repo: str
    revision: str
    name: str
    size_bytes: int
    # In hex: the SHA-256 of a file in Git LFS, or the Git object id of a small file.
    digest: str


def list_files(repo: str) -> list[File]:
    """Lists every file on the repository's main branch, pinned to the branch's current revision."""
    api_url = f"{endpoint()}/api/models/{repo}"
    try:
        model_info, _ = _get_json(f"{api_url}/revision/main", repo)
        revision = model_info["sha"]
        # The revision becomes the name of a folder, so it must be a commit id and nothing else.
        if not re.fullmatch(r"[0-9a-f]{40}", revision):
            raise ValueError(revision)
        files: list[File] = []
        page_url = f"{api_url}/tree/{revision}?recursive=true"
        for _ in range(_MAX_PAGES):
            entries, page_url = _get_json(page_url, repo)
            files += [_parse_file(entry, repo, revision) for entry in entries if entry["type"] == "file"]
            if not page_url:
                return files
    except (KeyError, TypeError, ValueError) as error:
        raise EdgespecError(
            f"{endpoint()} did not answer like a model hub; check HF_ENDPOINT, and whether the network needs a login"
        ) from error
    raise UsageError(f"the list of files in {repo} is over the limit of {_MAX_PAGES} pages; pick another repository")


def download(file: File, path: Path) -> None:
    """Downloads `file` to `path`, resuming from whatever is there already, and then verifies its checksum."""
    path.touch()
    title = f"{file.repo.partition('/')[2]}: {file.name}"
    progress = show_progress(title, file.size_bytes, "B", downloaded_bytes(path))
    with progress if file.size_bytes >= _MIN_PROGRESS_BYTES else nullcontext(lambda _: None) as advance_to:
        stalled_tries = 0
        while (start := downloaded_bytes(path)) < file.size_bytes:
            try:
                with path.open("rb+") as out:
                    for offset, chunk in _stream(file, start):
                        out.seek(offset)
                        out.write(chunk)
                        advance_to(out.tell())
            except TransientError:
                made_progress = downloaded_bytes(path) > start
                stalled_tries = 0 if made_progress else stalled_tries + 1
                if stalled_tries == _MAX_STALLED_TRIES:
                    raise
                time.sleep(stalled_tries * _RETRY_DELAY_S)
    if _digest(file, path) != file.digest:
        path.unlink()
        raise EdgespecError(f"{file.name} of {file.repo} does not match the hub's checksum and was deleted; try again")


def downloaded_bytes(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _parse_file(entry: Any, repo: str, revision: str) -> File:
    digest = entry["lfs"]["oid"] if entry.get("lfs") else entry["oid"]
    return File(repo, revision, str(entry["path"]), int(entry["size"]), str(digest))


def _stream(file: File, offset: int) -> Iterator[tuple[int, bytes]]:
    """Yields (offset, chunk) pairs from `offset` to the end, or from the start if the server ignores the range."""
    url = f"{endpoint()}/{file.repo}/resolve/{file.revision}/{quote(file.name)}"
    headers = {"Range": f"bytes={offset}-"} if offset else {}
    with get(url, file.repo, headers) as response:
        if response.status != HTTPStatus.PARTIAL_CONTENT:
            offset = 0
        while offset < file.size_bytes:
            chunk = response.read1(min(_CHUNK_BYTES, file.size_bytes - offset))
            if not chunk:
                raise ConnectionError(f"{file.name} ended after {offset} of {file.size_bytes} bytes")
            yield offset, chunk
            offset += len(chunk)


def _digest(file: File, path: Path) -> str:
    """Hashes what is at `path` in the way that `file.digest` was made. Git hashes a header before the content."""
    is_lfs = len(file.digest) == _SHA256_HEX_DIGITS
    hasher = hashlib.sha256() if is_lfs else hashlib.sha1(b"blob %d\0" % file.size_bytes)
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: hasher).hexdigest()


def _get_json(url: str, repo: str) -> tuple[Any, str]:
    """Returns the parsed response, and the URL of its next page, or "" if this is the last."""
    with get(url, repo, {}) as response:
        body = response.read(_MAX_PAGE_BYTES)
        link_header = response.headers.get("Link", "")
        # `length` counts the bytes that the server promised and that have not been read.
        if response.length and len(body) < _MAX_PAGE_BYTES:
            raise ConnectionError("the answer was cut short")
    return json.loads(body), _next_page_url(url, link_header)


def _next_page_url(url: str, link_header: str) -> str:
    link = re.search(r'<([^>]+)>;\s*rel="next"', link_header)
    if not link:
        return ""
    next_url = urljoin(url, link[1])
    # urllib would open a file: URL too.
    if urlsplit(next_url).scheme not in ("http", "https"):
        raise ValueError(next_url)
    return next_url
