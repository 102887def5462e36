"""GELATO chooses each device's draft length by Lyapunov drift-plus-penalty, and ends a draft early on high entropy.

The length L maximises V * throughput(L) - Q * power(L). Q is the device's energy backlog, which is how far it has run
over its power budget. Rounds differ in duration, so a round's energy counts per second, as its tokens do.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np

from edgespec.core.messages import MAX_DRAFT_LENGTH, Plan
from edgespec.schedulers.policy import RESTING_SHARE, Observations, expected_tokens


@dataclass(frozen=True)
class Gelato:
    mode: ClassVar = "lockstep"
    # The weight V of throughput against energy, in J^2 per token.
    v: Annotated[float, 1e-6, 1e6] = 1.0
    max_length: Annotated[int, 1, MAX_DRAFT_LENGTH] = 16
    entropy_threshold: Annotated[float, 0, 20] = 1.0
    entropy_limit: Annotated[float, 0, 100] = 0.6
    # This is not in the paper. It divides the band equally among only the devices that have something to send.
    senders_only: bool = False

    def plan(self, state: None, observations: Observations) -> tuple[None, dict[int, Plan]]:
        column = observations.column
        shares = observations.equal_shares()
        # A share of 0 leaves it to the server to divide the band equally.
        planned_shares = np.zeros(len(shares))
        if self.senders_only and (sending := column("shared") & observations.senders()).any():
            shares = column("shared") / sending.sum()
            planned_shares = shares * np.where(sending, 1, RESTING_SHARE)
            planned_shares /= planned_shares.sum()
        # The arrays that follow from this one are indexed by [length, device].
        lengths = np.arange(self.max_length + 1)[:, None]
        token_s = column("pass_s") + column("token_bits") / observations.rates_bps(shares)
        token_j = column("pass_s") * column("drafting_w") + column("token_bits") * column("bit_j")
        round_s = lengths * token_s + column("rtt_s") + observations.step_s(lengths + len(observations.devices))
        gain = self.v * expected_tokens(column("acceptance"), lengths) - column("backlog_j") * lengths * token_j
        plans = (
            Plan(length, uplink_share=share, entropy_threshold=self.entropy_threshold, entropy_limit=self.entropy_limit)
            for length, share in zip((gain / round_s).argmax(0).tolist(), planned_shares.tolist(), strict=True)
        )
        return None, dict(zip(observations.devices, plans, strict=True))
