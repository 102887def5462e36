"""Lists and downloads the files of a Hugging Face repository, with the standard library's HTTP client."""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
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
# A download gives up after this many tries in a row that brought it no further.
_TRIES = 3
_PAUSE_S = 1.0
# The hub lists 1,000 files a page.
_MAX_PAGES = 100
_MAX_PAGE_BYTES = 16_000_000


@dataclass(frozen=True)
class File:
    """One file at one revision. Its digest is a SHA-256 for a large file, and git's object id for a small one."""

    repo: str
    revision: str
    name: str
    size_bytes: int
    digest: str


class _Interrupted(EdgespecError):
    """A failure that another try may get past."""


class _Login(BaseHandler):
    """Gives the token to the hub's own origin only. Each redirect makes a new request, which is judged anew."""

    def __init__(self, token: AccessToken | None) -> None:
        self._token = token

    def http_request(self, request: Request) -> Request:
        if self._token and _is_hub(request.full_url):
            request.add_unredirected_header("Authorization", f"Bearer {self._token.secret}")
        return request

    https_request = http_request


def list_files(repo: str) -> list[File]:
    """Every file of the repository's main branch, pinned to the revision that it has now."""
    api = f"{_endpoint()}/api/models/{repo}"
    try:
        revision = _get_json(f"{api}/revision/main", repo)[0]["sha"]
        if not re.fullmatch(r"[0-9a-f]{40}", revision):
            raise ValueError(revision)
        files = []
        page = f"{api}/tree/{revision}?recursive=true"
        for _ in range(_MAX_PAGES):
            entries, page = _get_json(page, repo)
            for entry in entries:
                if entry["type"] == "file":
                    digest = (entry.get("lfs") or entry)["oid"]
                    files.append(File(repo, revision, str(entry["path"]), int(entry["size"]), str(digest)))
            if not page:
                return files
    except (KeyError, TypeError, ValueError) as error:
        raise EdgespecError(
            f"{_endpoint()} did not answer like a model hub; check HF_ENDPOINT, and whether the network needs a login"
        ) from error
    raise UsageError(f"the list of files in {repo} is over the limit of {_MAX_PAGES} pages; pick another repository")


def bytes_held(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def download(file: File, path: Path) -> None:
    """Completes `path`, keeping what an earlier download left there, and checks it against the hub's digest."""
    furthest, fruitless = bytes_held(path), 0
    label = f"{file.repo.partition('/')[2]}: {file.name}"
    path.touch()
    with tqdm(
        desc=label, initial=furthest, total=file.size_bytes, unit="B", unit_scale=True, disable=file.size_bytes < 1e6
    ) as bar:
        while (held := bytes_held(path)) < file.size_bytes:
            try:
                with path.open("rb+") as out:
                    for offset, chunk in _chunks(file, held):
                        out.seek(offset)
                        out.write(chunk)
                        bar.update(out.tell() - bar.n)
            except _Interrupted:
                fruitless = 0 if bytes_held(path) > furthest else fruitless + 1
                furthest = bytes_held(path)
                if fruitless == _TRIES:
                    raise
                time.sleep(fruitless * _PAUSE_S)
    if _digest(file, path) != file.digest:
        path.unlink()
        raise EdgespecError(f"{file.name} of {file.repo} does not match the hub's checksum and was deleted; try again")


def _chunks(file: File, offset: int) -> Iterator[tuple[int, bytes]]:
    """Yields the file from `offset` on, or from its start if the server ignores ranges, each chunk with its offset."""
    url = f"{_endpoint()}/{file.repo}/resolve/{file.revision}/{quote(file.name)}"
    with _get(url, file.repo, {"Range": f"bytes={offset}-"} if offset else {}) as response:
        if response.status != 206:
            offset = 0
        while offset < file.size_bytes:
            chunk = response.read1(min(_CHUNK_BYTES, file.size_bytes - offset))
            if not chunk:
                raise ConnectionError(f"{file.name} ended after {offset} of {file.size_bytes} bytes")
            yield offset, chunk
            offset += len(chunk)


def _digest(file: File, path: Path) -> str:
    digest = hashlib.sha256() if len(file.digest) == 64 else hashlib.sha1(b"blob %d\0" % file.size_bytes)
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: digest).hexdigest()


def _get_json(url: str, repo: str) -> tuple[Any, str]:
    """The answer, and the address of its next page if it has one."""
    with _get(url, repo, {}) as response:
        body, links = response.read(_MAX_PAGE_BYTES), response.headers.get("Link", "")
        if response.length and len(body) < _MAX_PAGE_BYTES:
            raise ConnectionError("the answer was cut short")
    following = re.search(r'<([^>]+)>;\s*rel="next"', links)
    page = urljoin(url, following[1]) if following else ""
    if page and urlsplit(page).scheme not in ("http", "https"):
        raise ValueError(page)
    return json.loads(body), page


@contextmanager
def _get(url: str, repo: str, headers: dict[str, str]) -> Iterator[HTTPResponse]:
    """Turns every network failure, also one while the body is read, into an error for the user."""
    if os.environ.get("HF_HUB_OFFLINE", "").strip().upper() in ("1", "ON", "YES", "TRUE"):
        raise EdgespecError(f"cannot fetch {repo} while HF_HUB_OFFLINE is set; unset it")
    hub, token = _endpoint(), find_token()
    try:
        request = Request(url, headers={"User-Agent": "edgespec", **headers})
        with build_opener(_Login(token)).open(request, timeout=_timeout_s()) as response:
            yield response
    except HTTPError as error:
        error.close()
        if error.code in (401, 403, 404) and _is_hub(error.url):
            raise UsageError(_refusal(error, f"{hub}/{repo}", token)) from None
        raise _Interrupted(f"{hub} answered HTTP {error.code} for {repo}; try again later") from None
    except (OSError, HTTPException, ValueError) as error:
        cause = " ".join(str(getattr(error, "reason", None) or error).split())
        raise _Interrupted(
            f"cannot fetch {repo} from {hub}: {cause}; check the network and try again, which resumes the download"
        ) from error


def _refusal(error: HTTPError, page: str, token: AccessToken | None) -> str:
    """Repeats none of the hub's own words, which could quote the token."""
    log_in = "set HF_TOKEN or run `hf auth login`"
    if error.headers.get("X-Error-Code") == "GatedRepo":
        if not token:
            return f"the repository is gated, and no token was found; accept its licence at {page}, then {log_in}"
        return (
            f"the repository is gated, and the token from {token.source} was refused; accept its licence at {page} "
            "with that token's account, and check that the token is valid and may read gated repositories"
        )
    if token and error.code == 401:
        return f"the token from {token.source} was refused for {page}; check the name, and renew or remove the token"
    # The hub answers alike for a repository that is absent and one that is private.
    if token:
        return f"{page} does not exist, or the token from {token.source} may not read it; check the name and the token"
    return f"{page} does not exist or needs a login (HTTP {error.code}); check the name, or {log_in}"


def _is_hub(url: str) -> bool:
    def origin(address: str) -> tuple[str, str | None, int]:
        split = urlsplit(address)
        return split.scheme, split.hostname, split.port or (443 if split.scheme == "https" else 80)

    return origin(url) == origin(_endpoint())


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
