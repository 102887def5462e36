"""Turns a model's Hugging Face address, as a browser, Ollama or another tool writes it, into `owner/repo[:TAG]`."""

import re
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote

from edgespec.core.errors import UsageError
from edgespec.hub.gguf_names import tag_for_file, tag_for_folder

_PREFIX = re.compile(r"\s*(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf:(?://)?)", re.IGNORECASE)
# In a web address, one of these and a revision come between the repository and a path in it.
_VIEWS = ("tree", "blob", "resolve", "raw")
_NOT_MODELS = ("datasets", "spaces", "collections", "papers", "docs", "blog")


def is_hub_link(text: str) -> bool:
    return _PREFIX.match(text) is not None


def short_name(text: str) -> str:
    """Returns `owner/repo[:TAG]` for a hub's address, and any other text as it is."""
    prefix = _PREFIX.match(text)
    if not prefix:
        return text
    without_fragment = text[prefix.end() :].strip().partition("#")[0]
    path, _, query = without_fragment.partition("?")
    segments = unquote(path).strip("/").split("/")
    if len(segments) < 2 or segments[0] in _NOT_MODELS:
        raise UsageError(f"{text!r} is not a model's address; give the address of its page, or owner/repo[:QUANT]")

    owner, repo_and_tag, *inner = segments
    repo, _, tag = repo_and_tag.partition(":")
    repo, _, revision = repo.removesuffix(".git").partition("@")
    if len(inner) >= 2 and inner[0] in _VIEWS:
        _, revision, *inner = inner
    if revision not in ("", "main"):
        raise UsageError(f"{text!r} names the revision {revision!r}, and only main is used; give the address on main")
    # Ollama writes this where the user gave no tag.
    if tag.lower() == "latest":
        tag = ""
    # A model's page has this in its address while it shows one of the GGUF files.
    (inner_path, *_) = parse_qs(query).get("show_file_info", ["/".join(inner)])
    tag = tag or _tag_for_path(inner_path)
    return f"{owner}/{repo}:{tag}" if tag else f"{owner}/{repo}"


def _tag_for_path(path: str) -> str:
    """Returns "" for a path that singles out no model, such as README.md."""
    suffix = PurePosixPath(path).suffix.lower()
    if suffix == ".gguf":
        return tag_for_file(path)
    if suffix == ".onnx":
        return PurePosixPath(path).stem
    return tag_for_folder(path)
