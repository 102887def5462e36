"""The options of `connect` and `connect_async`, with their defaults and their validation."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from edgespec.config.catalog import read_profile
from edgespec.config.paths import user_path
from edgespec.core.errors import UsageError, check_range
from edgespec.core.messages import MAX_WEIGHTS, check_group
from edgespec.draft_models.loading import AUTO, parse_drafter
from edgespec.drafting.energy import EnergyMeter
from edgespec.drafting.proposer import DEFAULT_TOP_K
from edgespec.drafting.retry import DEFAULT_RETRY_S
from edgespec.hub import DEFAULT_IMAGE_SHARE
from edgespec.wire.address import Endpoint, parse_servers
from edgespec.wire.link import Link, parse_link

log = logging.getLogger("edgespec")

DEFAULT_PROFILE = "zen5-135m"
MAX_THREADS = 256


class Options(TypedDict, total=False):
    """The options of a client. The Python API's reference gives their ranges and defaults."""

    drafter: str
    drafter_loras: Mapping[str, str | os.PathLike[str]] | None
    link: str | None
    threads: int
    profile: str | None
    power_budget_w: float | None
    weight: float
    group: str | None
    upload_top_k: int
    retry_s: float
    offline: bool
    broker: str | None
    memory: str | os.PathLike[str] | None
    image_share: float


@dataclass(frozen=True)
class ClientConfig:
    """The options after validation, with every default filled in."""

    servers: list[Endpoint]
    broker: str | None
    link: Link | None
    draft_model: str | None
    drafter_loras: Mapping[str, Path]
    prompt_lookup: bool
    memory: str | None
    threads: int
    meter: EnergyMeter
    weight: float
    group: str
    upload_top_k: int
    retry_s: float
    offline: bool
    image_share: float


def read_options(server: str, options: Mapping[str, Any]) -> ClientConfig:
    """Raises a UsageError if an option is unknown, of the wrong type, or out of range."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise UsageError(f"there is no option {min(unknown)}; use {', '.join(Options.__annotations__)}")
    threads = options.get("threads", 1)
    check_range("threads", threads, 1, MAX_THREADS, whole=True)
    upload_top_k = options.get("upload_top_k", DEFAULT_TOP_K)
    check_range("upload_top_k", upload_top_k, 1, MAX_WEIGHTS, whole=True)
    retry_s = options.get("retry_s", DEFAULT_RETRY_S)
    check_range("retry_s", retry_s, 0, 86400)
    weight = options.get("weight", 1.0)
    check_range("weight", weight, 0.01, 100)
    group = _read_text(options, "group") or ""
    if group:
        check_group("group is", group)
    image_share = options.get("image_share", DEFAULT_IMAGE_SHARE)
    check_range("image_share", image_share, 0, 1)

    drafter_name = _read_text(options, "drafter", default="ngram")
    drafter = parse_drafter("none" if drafter_name is None else drafter_name)
    memory = _read_text(options, "memory")
    if memory is not None and not drafter.lookup:
        raise UsageError("only prompt lookup drafts from a memory; make the drafter ngram, or MODEL+ngram")
    link = _read_text(options, "link")
    return ClientConfig(
        servers=parse_servers(str(server)),
        broker=_read_text(options, "broker"),
        link=None if link is None else parse_link(link),
        draft_model=drafter.model,
        drafter_loras=_read_drafter_loras(options.get("drafter_loras"), drafter.model),
        prompt_lookup=drafter.lookup,
        memory=memory,
        threads=threads,
        meter=_make_meter(_read_text(options, "profile"), options.get("power_budget_w")),
        weight=weight,
        group=group,
        upload_top_k=upload_top_k,
        retry_s=retry_s,
        offline=options.get("offline", False),
        image_share=image_share,
    )


def _read_text(options: Mapping[str, Any], name: str, default: str | None = None) -> str | None:
    """Returns an option that may be a string, a path or None."""
    value = options.get(name, default)
    if not isinstance(value, str | os.PathLike | None):
        raise UsageError(f"{name} is a {type(value).__name__}; give a string")
    return None if value is None else str(value)


def _read_drafter_loras(loras: object, draft_model: str | None) -> dict[str, Path]:
    if loras is None:
        return {}
    if not isinstance(loras, Mapping):
        raise UsageError(f"drafter_loras is a {type(loras).__name__}; give a dict of paths by name")
    # With auto, the server could recommend another model at any time.
    if loras and draft_model in (None, AUTO):
        raise UsageError("a drafter's adapters belong to one draft model; name that model as the drafter")
    paths = {}
    for name, path in loras.items():
        if not (name and isinstance(name, str) and path and isinstance(path, str | os.PathLike)):
            raise UsageError(f"the drafter's adapter {name!r} is malformed; give it a name and a path")
        # The draft model's process may be restarted after the program has changed its working directory.
        paths[name] = user_path(os.fspath(path)).absolute()
        if not os.path.exists(paths[name]):  # noqa: PTH110 (Path.exists raises if a folder cannot be searched)
            raise UsageError(f"there is no adapter at {paths[name]}; give a PEFT folder or a GGUF file")
    return paths


def _make_meter(profile_name: str | None, budget_w: float | None) -> EnergyMeter:
    if budget_w is not None:
        check_range("power_budget_w", budget_w, 0.001, 1000)
        profile_name = profile_name or DEFAULT_PROFILE
    profile = read_profile(profile_name, "device") if profile_name else None
    meter = EnergyMeter(profile, budget_w or 0.0)
    if meter.infeasible:
        log.warning(
            "a budget of %g W is infeasible: profile %s draws %.2f W with no drafting; raise it, or drafting will stop",
            budget_w,
            profile_name,
            meter.base_w,
        )
    return meter
