"""Runs the scheduling policy: shows it the replies, checks its plans, and finds those that devices must be sent."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from edgespec.core.cost import CostCurve
from edgespec.core.errors import UsageError, check_range
from edgespec.core.messages import Plan
from edgespec.schedulers.joint import Joint
from edgespec.schedulers.policy import PLAN_PERIOD_S, Array, Observation, Observations, Policy
from edgespec.schedulers.registry import describe_policy_error
from edgespec.verifier.plan_check import checked_plan
from edgespec.verifier.reply import ServerReply
from edgespec.verifier.status import AWAITING_DEVICE

# For plain clients there is little to plan, and the policy would take 1% of the time.
_PERIOD_WITHOUT_DEVICES_S = 1.0
# Up to this many replies, the policy also runs whenever one opens.
_MAX_REPLIES_TO_REPLAN_ON_OPEN = 16
# The share of the uplink that a queued reply keeps.
_QUEUED_SHARE = 1e-4
# A smaller relative change in a plan is not worth a message.
_MIN_CHANGE = 0.04

# Plans to send, each with the id of its reply.
PlanUpdates = list[tuple[int, Plan]]


def _raise_fault(fault: str) -> None:
    raise UsageError(f"{fault}; correct it")


class Planner:
    """Keeps every reply's plan up to date.

    `uplink_bps` is the rate of an uplink that is shared by all devices which report no radio channel of their own.
    If the policy raises or returns an invalid plan, `on_fault` is told, and the default policy replaces it for good.
    """

    def __init__(
        self,
        policy: Policy,
        name: str = "",
        uplink_bps: float = math.inf,
        on_fault: Callable[[str], None] = _raise_fault,
    ) -> None:
        # Given a device's name and the time, returns what a base station has measured, as fields of an Observation.
        self.measure_radio: Callable[[str, float], Mapping[str, float]] = lambda device, now: {}
        # Hears every plan that the policy makes, with the name of its device, whether or not the plan is sent.
        self.on_plan: Callable[[str, Plan], None] = lambda device, plan: None
        self._policy = policy
        self._name = name
        self._uplink_bps = uplink_bps
        self._on_fault = on_fault
        self._policy_state: Any = None
        self._planned_at = -math.inf
        self._has_unplanned_reply = False

    @property
    def barrier_s(self) -> float:
        """How long a lockstep round waits for late devices. At 0, it takes whoever is ready."""
        return float(getattr(self._policy, "barrier_s", 0.0))

    def due(self, replies: Mapping[int, ServerReply], now: float) -> bool:
        is_urgent = self._has_unplanned_reply or any(reply.has_heard_from_device for reply in replies.values())
        return now >= self._planned_at + (PLAN_PERIOD_S if is_urgent else _PERIOD_WITHOUT_DEVICES_S)

    def plan_newcomer(
        self, reply: ServerReply, replies: Mapping[int, ServerReply], curve: CostCurve, now: float
    ) -> PlanUpdates:
        """Gives a new reply its first plan. If many are running, that plan is not to draft until the policy is due.

        That way a rush of requests does not run the policy once for each.
        """
        if len(replies) <= _MAX_REPLIES_TO_REPLAN_ON_OPEN or now >= self._planned_at + PLAN_PERIOD_S:
            return self.plan(replies, curve, now)
        shares_uplink = self._observe(reply, 1, now).shared
        reply.plan = Plan(0, uplink_share=1 / len(replies) if shares_uplink else 0.0)
        self._has_unplanned_reply = True
        return []

    def stop_drafting(self, waiting: Mapping[int, ServerReply]) -> PlanUpdates:
        """Tells the devices of replies that wait for KV cache not to draft. The policy does not see those replies."""
        updates = []
        for reply_id, reply in waiting.items():
            if reply.plan and (reply.plan.draft_length or reply.plan.uplink_share > _QUEUED_SHARE):
                reply.plan = Plan(0, uplink_share=min(reply.plan.uplink_share, _QUEUED_SHARE))
                updates.append((reply_id, reply.plan))
        return updates

    def plan(self, replies: Mapping[int, ServerReply], curve: CostCurve, now: float) -> PlanUpdates:
        """Runs the policy, and returns the plans that have changed enough to be sent."""
        if not replies:
            return []
        self._planned_at = now
        self._has_unplanned_reply = False
        devices = {reply_id: self._observe(reply, len(replies), now) for reply_id, reply in replies.items()}
        observations = Observations(now, curve, devices)
        plans, shares = self._run_policy(observations)

        # Devices on the shared uplink that were given no share divide what is left.
        unassigned = observations.column("shared") & (shares == 0)
        if unassigned.any():
            shares[unassigned] = max(1 - shares.sum(), 0.01) / unassigned.sum()
        rates_bps = observations.rates_bps(shares, [plan.transmit_power_w or math.inf for plan in plans])

        updates = []
        for reply_id, plan, share, rate_bps in zip(replies, plans, shares.tolist(), rates_bps.tolist(), strict=True):
            reply = replies[reply_id]
            reply.follow(plan)
            self.on_plan(reply.request.device, plan)
            pace_bps = min(plan.uplink_bps or math.inf, rate_bps) if share else plan.uplink_bps
            if reply.plan and _is_close(reply.plan, plan, share, pace_bps):
                # No message is due, but the daemon still publishes the policy's own figures.
                if plan.columns != reply.plan.columns:
                    reply.plan = replace(reply.plan, columns=plan.columns)
                continue
            alone = plan.alone and reply.can_run_on_device
            reply.plan = replace(plan, uplink_share=share, uplink_bps=pace_bps, alone=alone)
            updates.append((reply_id, reply.plan))
        return updates

    def _run_policy(self, observations: Observations) -> tuple[list[Plan], Array]:
        """Returns a valid plan and its share of the uplink for each observed device, in order."""
        try:
            self._policy_state, plans_by_id = self._policy.plan(self._policy_state, observations)
            plans = [checked_plan(reply_id, plans_by_id) for reply_id in observations.devices]
            shares = np.array([plan.uplink_share for plan in plans], float) * observations.column("shared")
            check_range("the sum of the shares", float(shares.sum()), 0, 1.001)
        except (Exception, SystemExit) as error:  # A user's policy can fail in any way.
            if type(self._policy) is Joint:
                raise
            reason = (
                str(error).replace("; give", ", and must be")
                if isinstance(error, UsageError)
                else describe_policy_error(error, self._name)
            )
            self._on_fault(f"the policy {self._name} failed: {reason}")
            self._policy = Joint()
            self._policy_state = None
            return self._run_policy(observations)
        return plans, shares

    def _observe(self, reply: ServerReply, reply_count: int, now: float) -> Observation:
        # A base station's measurements override the device's own.
        reported: dict[str, Any] = {**vars(reply.report), **self.measure_radio(reply.request.device, now)}
        reported.setdefault("instant_snr", reported["snr"])
        in_radio_cell = bool(reported["snr"] and reported["uplink_bps"])
        reported["uplink_bps"] = reported["uplink_bps"] or math.inf
        server_limits_uplink = self._uplink_bps < math.inf
        if server_limits_uplink and not in_radio_cell:
            # The cap makes sure that an equal share is no more than the device's own link can carry.
            reported["uplink_bps"] = min(reply_count * reported["uplink_bps"], self._uplink_bps)
        return Observation(
            **reported,
            device=reply.request.device,
            group=reply.request.group,
            has_turn=reply.status in AWAITING_DEVICE,
            mode=reply.request.mode,
            shared=in_radio_cell or server_limits_uplink,
            context=reply.position,
            tokens=reply.position - reply.history.prompt_length,
            drafted=reply.drafted,
            accepted=reply.accepted,
            tokens_per_s=reply.tokens_per_s,
            server_drafting=reply.model_hints.drafted_share if reply.model_hints else 0.0,
        )


def _is_close(sent: Plan, plan: Plan, share: float, pace_bps: float) -> bool:
    """Whether `plan`, with that share and pace, is too close to the one that was `sent` to be worth a message."""
    return (
        sent.draft_length == plan.draft_length
        and sent.entropy_threshold == plan.entropy_threshold
        and sent.entropy_limit == plan.entropy_limit
        and math.isclose(sent.probability_floor, plan.probability_floor, rel_tol=_MIN_CHANGE)
        and math.isclose(sent.transmit_power_w or 0, plan.transmit_power_w or 0, rel_tol=_MIN_CHANGE)
        and math.isclose(sent.uplink_share, share, rel_tol=_MIN_CHANGE)
        and math.isclose(sent.uplink_bps, pace_bps, rel_tol=4 * _MIN_CHANGE)
    )
