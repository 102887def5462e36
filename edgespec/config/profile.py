"""What a machine costs in time and energy."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from edgespec.core.cost import CostCurve
from edgespec.core.errors import UsageError

MAX_ROWS = 4096
RadioName = Literal["lte", "wifi"]


class Radio(NamedTuple):
    up_j_per_bit: float
    down_j_per_bit: float
    active_w: float
    tail_w: float
    tail_s: float


# Quoted from Huang et al., MobiSys 2012. Wi-Fi's tail is left out.
RADIOS = {"lte": Radio(438.39e-9, 51.97e-9, 1.28804, 1.06, 11.576), "wifi": Radio(283.17e-9, 137.01e-9, 0.13286, 0, 0)}


@dataclass(frozen=True)
class Profile:
    """A server uses only the cost curve."""

    # By rows.
    steps_s: Annotated[dict[str, float], "10us", "10min"]
    format: int = 1
    source: str = ""
    per_reply_s: Annotated[float, "0s", "1s"] = 0.0
    per_row_s: Annotated[float, "0s", "1s"] = 0.0
    idle_power_w: Annotated[float, "0W", "1000W"] = 0.0
    # Beyond the idle power.
    drafting_power_w: Annotated[float, "0W", "1000W"] = 0.0
    radio: RadioName = "wifi"

    def __post_init__(self) -> None:
        rows = [int(key) if key.isascii() and key.isdigit() and len(key) < 9 else 0 for key in self.steps_s]
        if not (rows and min(rows) == 1 and 8 <= max(rows) <= MAX_ROWS):
            raise UsageError(f"steps has the keys {list(self.steps_s)}; give row counts, from 1 up to 8 to {MAX_ROWS}")

    def curve(self, slowdown: float = 1.0) -> CostCurve:
        steps_s = {int(rows): slowdown * seconds for rows, seconds in self.steps_s.items()}
        return CostCurve(steps_s, slowdown * self.per_reply_s, slowdown * self.per_row_s)
