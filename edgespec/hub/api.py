"""Lists and downloads the files of a Hugging Face repository, with the standard library's HTTP client."""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urljoin, urlsplit
from urllib.request import BaseHandler, Request, build_opener

from tqdm import tqdm

from edgespec.core.errors import EdgespecError, UsageError
from edgespec.hub.access_token import AccessToken, find_token

_CHUNK_BYTES = 1 << 20
_MIN_PROGRESS_BAR_BYTES = 1_000_000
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


class _TransientError(EdgespecError):
    """A failure of the network or of the hub, after which another try may succeed."""


class _TokenHandler(BaseHandler):
    """Adds the access token to requests for the hub's own origin, and to no others.

    A redirect makes a new request, which passes through here again. So the token does not follow a download to a CDN.
    """

    def __init__(self, token: AccessToken | None) -> None:
        self._token = token

    def http_request(self, request: Request) -> Request:
        if self._token and _is_hub(request.full_url):
            request.add_unredirected_header("Authorization", f"Bearer {self._token.secret}")
        return request

    https_request = http_request


def list_files(repo: str) -> list[File]:
    """Lists every file on the repository's main branch, pinned to the branch's current revision."""
    api_url = f"{_endpoint()}/api/models/{repo}"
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
            f"{_endpoint()} did not answer like a model hub; check HF_ENDPOINT, and whether the network needs a login"
        ) from error
    raise UsageError(f"the list of files in {repo} is over the limit of {_MAX_PAGES} pages; pick another repository")


def download(file: File, path: Path) -> None:
    """Downloads `file` to `path`, resuming from whatever is there already, and then verifies its checksum."""
    path.touch()
    with _progress_bar(file, downloaded_bytes(path)) as bar:
        stalled_tries = 0
        while (start := downloaded_bytes(path)) < file.size_bytes:
            try:
                with path.open("rb+") as out:
                    for offset, chunk in _stream(file, start):
                        out.seek(offset)
                        out.write(chunk)
                        bar.update(out.tell() - bar.n)
            except _TransientError:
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


def _progress_bar(file: File, initial_bytes: int) -> "tqdm[Any]":
    model_name = file.repo.partition("/")[2]
    return tqdm(
        desc=f"{model_name}: {file.name}",
        initial=initial_bytes,
        total=file.size_bytes,
        unit="B",
        unit_scale=True,
        disable=file.size_bytes < _MIN_PROGRESS_BAR_BYTES,
    )


def _stream(file: File, offset: int) -> Iterator[tuple[int, bytes]]:
    """Yields (offset, chunk) pairs from `offset` to the end, or from the start if the server ignores the range."""
    url = f"{_endpoint()}/{file.repo}/resolve/{file.revision}/{quote(file.name)}"
    headers = {"Range": f"bytes={offset}-"} if offset else {}
    with _get(url, file.repo, headers) as response:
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
    with _get(url, repo, {}) as response:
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


@contextmanager
def _get(url: str, repo: str, headers: dict[str, str]) -> Iterator[HTTPResponse]:
    """Opens `url`. Any network failure becomes an error for the user, even one while the caller reads the body."""
    if os.environ.get("HF_HUB_OFFLINE", "").strip().upper() in ("1", "ON", "YES", "TRUE"):
        raise EdgespecError(f"cannot fetch {repo} while HF_HUB_OFFLINE is set; unset it")
    hub = _endpoint()
    token = find_token()
    try:
        request = Request(url, headers={"User-Agent": "edgespec", **headers})
        with build_opener(_TokenHandler(token)).open(request, timeout=_timeout_s()) as response:
            yield response
    except HTTPError as error:
        error.close()
        if error.code in (401, 403, 404) and _is_hub(error.url):
            raise UsageError(_explain_denial(error, f"{hub}/{repo}", token)) from None
        raise _TransientError(f"{hub} answered HTTP {error.code} for {repo}; try again later") from None
    except (OSError, HTTPException, ValueError) as error:
        reason = getattr(error, "reason", None) or error
        one_line = " ".join(str(reason).split())
        raise _TransientError(
            f"cannot fetch {repo} from {hub}: {one_line}; check the network and try again, which resumes the download"
        ) from error


def _explain_denial(error: HTTPError, repo_url: str, token: AccessToken | None) -> str:
    """Says why the hub denied access. The hub's own message is not repeated, because it could quote the token."""
    log_in = "set HF_TOKEN or run `hf auth login`"
    if error.headers.get("X-Error-Code") == "GatedRepo":
        if not token:
            return f"the repository is gated, and no token was found; accept its licence at {repo_url}, then {log_in}"
        return (
            f"the repository is gated, and the token from {token.source} was refused; accept its licence at {repo_url} "
            "with that token's account, and check that the token is valid and may read gated repositories"
        )
    # The hub gives the same answer for a repository that does not exist and for a private one.
    if not token:
        return f"{repo_url} does not exist or needs a login (HTTP {error.code}); check the name, or {log_in}"
    if error.code == 401:
        return (
            f"the token from {token.source} was refused for {repo_url}; check the name, and renew or remove the token"
        )
    return f"{repo_url} does not exist, or the token from {token.source} may not read it; check the name and the token"


def _is_hub(url: str) -> bool:
    return _origin(url) == _origin(_endpoint())


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    default_port = 443 if parts.scheme == "https" else 80
    return parts.scheme, parts.hostname, parts.port or default_port


def _endpoint() -> str:
    endpoint = os.environ.get("HF_ENDPOINT", "").strip().rstrip("/") or "https://huggingface.co"
    if not endpoint.startswith(("http://", "https://")):
        raise UsageError(f"HF_ENDPOINT={endpoint!r} is not a web address; start it with https://")
    return endpoint


def _timeout_s() -> int:
    text = os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT") or "30"
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise UsageError(f"cannot read HF_HUB_DOWNLOAD_TIMEOUT={text!r}; give a whole number of seconds, such as 30")
    return int(text)
