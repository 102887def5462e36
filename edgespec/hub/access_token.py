"""Finds the user's Hugging Face token where the `hf` command would."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from edgespec.core.errors import UsageError

_MAX_BYTES = 8192


@dataclass(frozen=True)
class AccessToken:
    source: str
    secret: str = field(repr=False)


def find_token() -> AccessToken | None:
    source, text = "HF_TOKEN", os.environ.get("HF_TOKEN", "")
    if not text.strip():
        try:
            source = str(path := _token_path())
            with path.open("rb") as file:
                data = file.read(_MAX_BYTES + 1)
        except (FileNotFoundError, NotADirectoryError, RuntimeError):  # The last is for a user with no home folder.
            return None
        except OSError as error:
            raise UsageError(f"cannot read the token file {source}: {error.strerror}; fix it or set HF_TOKEN") from None
        if len(data) > _MAX_BYTES:
            raise UsageError(f"the token file {source} is over the limit of {_MAX_BYTES} bytes; run `hf auth login`")
        # Windows PowerShell's `>` writes UTF-16.
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8", errors="replace")
    secret = text.removeprefix("\ufeff").strip()
    # http.client would quote a malformed header, token and all, in its own error.
    if not re.fullmatch(r"[!-~]*", secret):
        raise UsageError(f"{source} holds more than a token; put only the token there, such as hf_abc123")
    return AccessToken(source, secret) if secret else None


def _token_path() -> Path:
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    return Path(os.path.expandvars(os.environ.get("HF_TOKEN_PATH") or f"{home}/token")).expanduser()
