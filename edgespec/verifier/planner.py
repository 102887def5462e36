"""Asks the policy for plans, checks them, and finds those that are news to their devices."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from edgespec.core.cost import CostCurve
from edgespec.core.errors import UsageError, check_range
from edgespec.core.messages import MAX_DRAFT_LENGTH, Plan
from edgespec.schedulers.joint import Joint
from edgespec.schedulers.policy import Observation, Observations, Policy
from edgespec.schedulers.registry import describe
from edgespec.verifier.reply import ServerReply

_PERIOD_S = 0.1
_FEW = 16
_SLIVER = 1e-4
# A smaller change is not worth a message.
_NOTABLE = 0.04
_LIMITS = {
    "probability_floor": (0, 1),
    "uplink_share": (0, 1),
    "uplink_bps": (0, 1e15),
    "entropy_threshold": (0, 1e6),
    "entropy_limit": (0, 1e6),
    "priority": (1e-30, 1e30),
}


def _raise(fault: str) -> None:
    raise UsageError(f"{fault}; correct it")


class Planner:
    """`uplink_bps` is the rate that devices with no channel of their own to report must share.

    If the policy raises or returns nonsense, `on_fault` is told, and the default takes its place for good.
    """

    def __init__(
        self, policy: Policy, name: str = "", uplink_bps: float = math.inf, on_fault: Callable[[str], None] = _raise
    ) -> None:
        self._policy = policy
        self._name = name
        self._uplink_bps = uplink_bps
        self._on_fault = on_fault
        self._state: Any = None
        self._planned_at = -math.inf

    @property
    def barrier_s(self) -> float:
        """How long a lockstep round waits for late devices. At 0, it takes whoever is ready."""
        return getattr(self._policy, "barrier_s", 0.0)

    def due(self, now: float) -> bool:
        return now >= self._planned_at + _PERIOD_S

    def open(
        self, reply: ServerReply, replies: Mapping[int, ServerReply], curve: CostCurve, now: float
    ) -> list[tuple[int, Plan]]:
        """Gives a new reply its first plan. Among many, it rests until plans are due, so that a rush costs little."""
        if len(replies) <= _FEW or self.due(now):
            return self.plan(replies, curve, now)
        reply.plan = Plan(0, uplink_share=self._observe(reply, 1).shared / len(replies))
        return []

    def rest(self, queued: Mapping[int, ServerReply]) -> list[tuple[int, Plan]]:
        """The policy does not see replies that wait for cache space. They keep a sliver of the band."""
        news = []
        for id_, reply in queued.items():
            if reply.plan and (reply.plan.draft_length or reply.plan.uplink_share > _SLIVER):
                reply.plan = Plan(0, uplink_share=min(reply.plan.uplink_share, _SLIVER))
                news.append((id_, reply.plan))
        return news

    def plan(self, replies: Mapping[int, ServerReply], curve: CostCurve, now: float) -> list[tuple[int, Plan]]:
        """Gives each reply its plan, and returns those to send."""
        if not replies:
            return []
        self._planned_at = now
        observations = Observations(
            now, curve, {id_: self._observe(reply, len(replies)) for id_, reply in replies.items()}
        )
        try:
            self._state, plans = self._policy.plan(self._state, observations)
            checked = [_checked(id_, plans) for id_ in replies]
            shares = np.array([plan.uplink_share for plan in checked], float) * observations.column("shared")
            check_range("the sum of the shares", float(shares.sum()), 0, 1.001)
        except (Exception, SystemExit) as error:
            reason = str(error).split(";")[0] if isinstance(error, UsageError) else describe(error, self._name)
            if type(self._policy) is Joint:
                raise
            self._on_fault(f"the policy {self._name} failed: {reason}")
            self._policy, self._state = Joint(), None
            return self.plan(replies, curve, now)
        # Those that were given no share divide the rest.
        if (unnamed := observations.column("shared") & (shares == 0)).any():
            shares[unnamed] = max(1 - shares.sum(), 0.01) / unnamed.sum()
        news = []
        rates_bps = observations.rates_bps(shares).tolist()
        for (id_, reply), plan, share, rate_bps in zip(
            replies.items(), checked, shares.tolist(), rates_bps, strict=True
        ):
            reply.priority = plan.priority
            pace_bps = min(plan.uplink_bps or math.inf, rate_bps) if share else plan.uplink_bps
            if not (reply.plan and _alike(reply.plan, plan, share, pace_bps)):
                alone = bool(plan.alone) and reply.may_go_alone
                reply.plan = replace(plan, uplink_share=share, uplink_bps=pace_bps, alone=alone)
                news.append((id_, reply.plan))
        return news

    def _observe(self, reply: ServerReply, count: int) -> Observation:
        report = reply.report
        uplink_bps = report.uplink_bps or math.inf
        in_band = bool(report.snr and report.uplink_bps)
        if not in_band and self._uplink_bps < math.inf:
            # So that an equal share comes to no more than its own link carries.
            uplink_bps = min(count * uplink_bps, self._uplink_bps)
        reported: dict[str, Any] = vars(report) | {"uplink_bps": uplink_bps}
        return Observation(
            **reported,
            mode=reply.request.mode,
            shared=in_band or self._uplink_bps < math.inf,
            context=reply.position,
            tokens=reply.position - reply.history.prompt_length,
            drafted=reply.drafted,
            accepted=reply.accepted,
            tokens_per_s=reply.tokens_per_s,
        )


def _checked(id_: int, plans: Mapping[int, Plan]) -> Plan:
    if not (isinstance(plans, Mapping) and isinstance(plan := plans.get(id_), Plan)):
        raise UsageError(f"it gave no Plan for device {id_}")
    check_range("a plan's draft_length", plan.draft_length, 0, MAX_DRAFT_LENGTH, whole=True)
    for name, (lowest, highest) in _LIMITS.items():
        check_range(name, getattr(plan, name), lowest, highest)
    return plan


def _alike(sent: Plan, plan: Plan, share: float, pace_bps: float) -> bool:
    return (
        sent.draft_length == plan.draft_length
        and (sent.entropy_threshold, sent.entropy_limit) == (plan.entropy_threshold, plan.entropy_limit)
        and math.isclose(sent.probability_floor, plan.probability_floor, rel_tol=_NOTABLE)
        and math.isclose(sent.uplink_share, share, rel_tol=_NOTABLE)
        and math.isclose(sent.uplink_bps, pace_bps, rel_tol=4 * _NOTABLE)
    )
