"""A machine's profile: how long its model takes for a forward pass, and how much power it draws."""

from dataclasses import dataclass
from typing import Annotated, Literal

from edgespec.core.cost import CostCurve
from edgespec.core.errors import UsageError

MAX_ROWS = 4096
RadioName = Literal["lte", "wifi"]


@dataclass(frozen=True)
class Radio:
    """A radio's energy model, and the `[radio]` table of a profile."""

    # The energy of an uploaded bit applies where the transmit power is unknown, which is anywhere but a simulated cell.
    up_bit_j: Annotated[float, "0J", "1J"] = 0.0
    down_bit_j: Annotated[float, "0J", "1J"] = 0.0
    # The radio draws its active power while a reply is open, and then its tail power for `tail_s` before it sleeps.
    active_power_w: Annotated[float, "0W", "1000W"] = 0.0
    tail_power_w: Annotated[float, "0W", "1000W"] = 0.0
    tail_s: Annotated[float, "0s", "10min"] = 0.0
    # The share of the amplifier's draw that is radiated. The default is an assumption.
    amplifier_efficiency: Annotated[float, 0.01, 1] = 0.35
    # What the rest of the transmitter draws while it is on the air.
    circuit_power_w: Annotated[float, "0W", "1000W"] = 0.0

    def transmitting_w(self, radiated_w: float) -> float:
        """Returns what the radio draws on top of its active power while it is on the air."""
        return radiated_w / self.amplifier_efficiency + self.circuit_power_w


# Quoted from Huang et al., MobiSys 2012. Wi-Fi's tail is left out.
RADIOS = {
    "lte": Radio(438.39e-9, 51.97e-9, active_power_w=1.28804, tail_power_w=1.06, tail_s=11.576),
    "wifi": Radio(283.17e-9, 137.01e-9, active_power_w=0.13286),
}


@dataclass(frozen=True)
class Profile:
    """The content of a profile's TOML file. A server's profile needs only the times, and not the power or the radio."""

    # The time of one forward pass, by its number of rows. The keys are text because TOML's keys are.
    steps_s: Annotated[dict[str, float], "10us", "10min"]
    format: int = 1
    # Where the figures come from.
    source: str = ""
    per_reply_s: Annotated[float, "0s", "1s"] = 0.0
    per_row_s: Annotated[float, "0s", "1s"] = 0.0
    idle_power_w: Annotated[float, "0W", "1000W"] = 0.0
    # What drafting adds to the idle power.
    drafting_power_w: Annotated[float, "0W", "1000W"] = 0.0
    radio: RadioName | Radio = "wifi"

    def __post_init__(self) -> None:
        if not _are_valid_row_counts(list(self.steps_s)):
            raise UsageError(f"steps has the keys {list(self.steps_s)}; give row counts, from 1 up to 8 to {MAX_ROWS}")

    @property
    def radio_model(self) -> Radio:
        return self.radio if isinstance(self.radio, Radio) else RADIOS[self.radio]

    def curve(self, slowdown: float = 1.0) -> CostCurve:
        """Returns the cost curve of this machine, or of one that takes `slowdown` times as long."""
        steps_s = {int(rows): slowdown * seconds for rows, seconds in self.steps_s.items()}
        return CostCurve(steps_s, slowdown * self.per_reply_s, slowdown * self.per_row_s)


def _are_valid_row_counts(keys: list[str]) -> bool:
    """Whether the keys are all numbers, of which the least is 1 and the greatest is from 8 to MAX_ROWS."""
    if not keys or not all(key.isascii() and key.isdigit() and len(key) < 9 for key in keys):
        return False
    row_counts = [int(key) for key in keys]
    return min(row_counts) == 1 and 8 <= max(row_counts) <= MAX_ROWS
