"""Puts a daemon together from a target, a policy and the operator's limits.

`edgespec serve` does this with a real model, and the load benchmark with a synthetic one.
"""

import gc
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.cost import CostCurve
from edgespec.core.interfaces import GrammarFactory, ImageEncoder, Target, TimedDrafter
from edgespec.core.messages import ModelInfo, Open
from edgespec.schedulers.policy import Policy
from edgespec.server.daemon import Daemon, NetworkSettings
from edgespec.server.head_file import check_fit
from edgespec.server.step_loop import Models
from edgespec.verifier.admission import Admission
from edgespec.verifier.lossy import Head
from edgespec.verifier.planner import Planner
from edgespec.verifier.verifier import Verifier

if TYPE_CHECKING:
    # This imports llama.cpp, which a daemon with a synthetic target does without.
    from edgespec.server.startup import LoadedTarget


@dataclass(frozen=True)
class VerifierSettings:
    """How the verifier schedules replies, and which ones it admits."""

    policy: Policy
    policy_name: str
    max_queued: int
    # The uplink rate that the policy shares out among the devices.
    uplink_bps: float = math.inf
    # Whether requests may ask for lossy acceptance rules. The WISV rules also need the trained head.
    lossy: bool = False
    head: Head | None = None


@dataclass(frozen=True)
class ServedTarget:
    """All that a daemon needs of its target model, whichever runtime computes it."""

    model: ModelInfo
    target: Target
    vocabulary: Vocabulary
    curve: CostCurve
    # Applies the chat template to a request, and tokenizes it.
    encode: Callable[[Open], Open]
    grammars: GrammarFactory
    # The size of the KV cache, and the number of sequences that may share it.
    cache_tokens: int
    sequences: int
    max_rollback_tokens: int | None = None
    # The draft model that the server runs itself, if any.
    drafter: TimedDrafter | None = None
    encoder: ImageEncoder | None = None


def prepare_target(loaded: "LoadedTarget", head: Head | None, drafter: TimedDrafter | None) -> ServedTarget:
    """Readies a llama.cpp model. A WISV `head` must have been trained on it, and needs its hidden states."""
    if head:
        check_fit(head, loaded.model.fingerprint, loaded.llama.state_size)
        loaded.llama.keep_states()
    return ServedTarget(
        model=loaded.model,
        target=loaded.target,
        vocabulary=loaded.template.vocabulary,
        curve=loaded.curve,
        encode=loaded.encode,
        grammars=loaded.grammars,
        cache_tokens=loaded.llama.cache_tokens,
        sequences=loaded.llama.sequences,
        max_rollback_tokens=loaded.llama.max_rollback_tokens,
        drafter=drafter,
        encoder=loaded.vision.encoder if loaded.vision else None,
    )


def assemble_daemon(served: ServedTarget, settings: VerifierSettings, network: NetworkSettings) -> Daemon:
    verifier = Verifier(
        served.model,
        served.vocabulary,
        served.curve,
        Planner(settings.policy, settings.policy_name, settings.uplink_bps, _log_policy_fault),
        cache_tokens=served.cache_tokens,
        sequences=served.sequences,
        grammars=served.grammars,
        max_rollback_tokens=served.max_rollback_tokens,
        admission=Admission(settings.max_queued, network.device_replies),
        lossy=settings.lossy,
        head=settings.head,
        draft_curve=served.drafter.curve if served.drafter else None,
    )
    # Without this, every full garbage collection would walk the vocabulary again, in the middle of a step.
    gc.freeze()
    models = Models(served.target, served.drafter.model if served.drafter else None, served.encoder)
    return Daemon(verifier, models, served.encode, network)


def _log_policy_fault(fault: str) -> None:
    logging.error("%s; going on with joint", fault)
