"""Scheduling policies, which share out draft length, uplink and energy among devices.

The names here are the public interface of a policy; see docs/reference/schedulers.md.
"""

from edgespec.core.messages import Plan
from edgespec.schedulers.policy import Observation, Observations, Policy, expected_tokens

__all__ = ["Observation", "Observations", "Plan", "Policy", "expected_tokens"]
