"""Makes one HTTP request to the hub: where the access token goes, waiting out a rate limit, and what errors say."""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.message import Message
from email.utils import parsedate_to_datetime
from functools import cache
from http.client import HTTPException, HTTPResponse
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import BaseHandler, Request, build_opener

from edgespec.core.errors import EdgespecError, UsageError
from edgespec.hub.access_token import AccessToken, find_token

# The hub counts requests in windows of five minutes, so it never asks for a longer wait than this.
_MAX_WAIT_S = 300
_MAX_WAITS = 3
# The hub writes `RateLimit: "api";r=0;t=55`: the requests that remain, and the seconds until the next window.
_RESET_SECONDS = re.compile(r";\s*t=([0-9]{1,9})")


class TransientError(EdgespecError):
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


@contextmanager
def get(url: str, repo: str, headers: dict[str, str]) -> Iterator[HTTPResponse]:
    """Opens `url`. Any network failure becomes an error for the user, even one while the caller reads the body."""
    if os.environ.get("HF_HUB_OFFLINE", "").strip().upper() in ("1", "ON", "YES", "TRUE"):
        raise EdgespecError(f"cannot fetch {repo} while HF_HUB_OFFLINE is set; unset it")
    hub = endpoint()
    token = find_token()
    try:
        with _open_with_or_without(token, url, headers) as response:
            yield response
    except HTTPError as error:
        if error.code in (401, 403, 404) and _is_hub(error.url):
            raise UsageError(_explain_denial(error, f"{hub}/{repo}", token)) from None
        raise TransientError(f"{hub} answered HTTP {error.code} for {repo}; try again later") from None
    except (OSError, HTTPException, ValueError) as error:
        reason = getattr(error, "reason", None) or error
        one_line = " ".join(str(reason).split())
        raise TransientError(
            f"cannot fetch {repo} from {hub}: {one_line}; check the network and try again, which resumes the download"
        ) from error


def _open_with_or_without(token: AccessToken | None, url: str, headers: dict[str, str]) -> HTTPResponse:
    """The hub refuses an expired token even for a public repository, so a refused request is repeated without it."""
    try:
        return _open_patiently(token, url, headers)
    except HTTPError as error:
        if not (token and error.code == 401 and _is_hub(error.url)):
            raise
    response = _open_patiently(None, url, headers)
    _warn_once_of_refused_token(token.source)
    return response


@cache
def _warn_once_of_refused_token(source: str) -> None:
    print(f"the token from {source} was refused, so it is left out; renew or remove it", file=sys.stderr)


def _open_patiently(token: AccessToken | None, url: str, headers: dict[str, str]) -> HTTPResponse:
    """If the server says when to ask again, this waits until then."""
    opener = build_opener(_TokenHandler(token))
    waits = 0
    while True:
        try:
            request = Request(url, headers={"User-Agent": "edgespec", **headers})
            response: HTTPResponse = opener.open(request, timeout=_timeout_s())
            return response
        except HTTPError as error:
            error.close()
            wait_s = _requested_wait_s(error)
            if wait_s is None:
                raise
            cause = f"{endpoint()} asks for a wait of {wait_s} s (HTTP {error.code})"
            if wait_s > _MAX_WAIT_S or waits == _MAX_WAITS:
                advice = ", or set HF_TOKEN for a higher rate limit" if error.code == 429 and not token else ""
                raise EdgespecError(f"{cause}; try again after that{advice}") from None
        print(f"{cause}, so the download goes on after that", file=sys.stderr)
        # The server has rounded its figure, perhaps down.
        time.sleep(wait_s + 1)
        waits += 1


def _requested_wait_s(error: HTTPError) -> int | None:
    # Every answer of the hub has a RateLimit header, but only with 429 is the limit the cause.
    if error.code == 429 and (reset := _RESET_SECONDS.search(error.headers.get("RateLimit", ""))):
        return int(reset[1])
    return _retry_after_s(error.headers) if error.code in (429, 503) else None


def _retry_after_s(headers: Message) -> int | None:
    """The header holds either a number of seconds or a date."""
    text = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]{1,9}", text):
        return int(text)
    with suppress(ValueError, OverflowError):
        return max(0, round(parsedate_to_datetime(text).timestamp() - time.time()))
    return None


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
    return _origin(url) == _origin(endpoint())


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    default_port = 443 if parts.scheme == "https" else 80
    return parts.scheme, parts.hostname, parts.port or default_port


def endpoint() -> str:
    endpoint = os.environ.get("HF_ENDPOINT", "").strip().rstrip("/") or "https://huggingface.co"
    if not endpoint.startswith(("http://", "https://")):
        raise UsageError(f"HF_ENDPOINT={endpoint!r} is not a web address; start it with https://")
    return endpoint


def _timeout_s() -> int:
    text = os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT") or "30"
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise UsageError(f"cannot read HF_HUB_DOWNLOAD_TIMEOUT={text!r}; give a whole number of seconds, such as 30")
    return int(text)
