"""Finds the user's Hugging Face access token, in the places where the `hf` command looks for it."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from edgespec.config.files import decode_text
from edgespec.core.errors import UsageError

_MAX_BYTES = 8192
_VISIBLE_ASCII = re.compile(r"[!-~]+")


@dataclass(frozen=True)
class AccessToken:
    # The variable or the file that the token came from. Errors name this, and never the secret.
    source: str
    secret: str = field(repr=False)


def find_token() -> AccessToken | None:
    """Returns the token in HF_TOKEN, or else the one that `hf auth login` saved, or else None."""
    variable = os.environ.get("HF_TOKEN", "")
    if variable.strip():
        return _parse_token(os.fsencode(variable), "HF_TOKEN")
    try:
        path = _token_path()
    except RuntimeError:  # The user has no home folder.
        return None
    return _parse_token(_read_token_file(path), str(path))


def _token_path() -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    hf_home = os.environ.get("HF_HOME") or f"{cache_home}/huggingface"
    path = os.environ.get("HF_TOKEN_PATH") or f"{hf_home}/token"
    return Path(os.path.expandvars(path)).expanduser()


def _read_token_file(path: Path) -> bytes:
    """A missing file counts as an empty one."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return b""
    except OSError as error:
        raise UsageError(f"cannot read the token file {path}: {error.strerror}; fix it or set HF_TOKEN") from None
    if len(data) > _MAX_BYTES:
        raise UsageError(f"the token file {path} is over the limit of {_MAX_BYTES} bytes; run `hf auth login`")
    return data


def _parse_token(data: bytes, source: str) -> AccessToken | None:
    secret = decode_text(data, source).strip()
    if not secret:
        return None
    # http.client would refuse a malformed header too, but its error would show the token.
    if not _VISIBLE_ASCII.fullmatch(secret):
        raise UsageError(f"{source} holds more than a token; put only the token there, such as hf_abc123")
    return AccessToken(source, secret)
