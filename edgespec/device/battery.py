"""Reads the battery's power and charge from sysfs. This works on Linux, and on Android where it is permitted."""

from contextlib import suppress
from pathlib import Path

SUPPLIES = Path("/sys/class/power_supply")
# The kernel's units are microamperes and microvolts, but some phones' drivers give milliamperes or millivolts. No
# device runs a reply on less than 10 mA or 0.1 V, so a smaller reading is in the larger unit.
_MIN_MICROAMPERES = 10_000
_MIN_MICROVOLTS = 100_000


def battery_w() -> float | None:
    """Returns the power that the whole device draws, or None if that is unknown.

    Only a discharging battery counts. On a charger, the battery's current says nothing about the load.
    """
    for battery in _find_batteries():
        with suppress(OSError, ValueError):
            if _read(battery, "status") == "Discharging":
                power_w = _read_power_w(battery)
                return power_w if power_w else None
    return None


def battery_level() -> float | None:
    """Returns the charge, from 0 to 1, or None if that is unknown."""
    for battery in _find_batteries():
        with suppress(OSError, ValueError):
            return int(_read(battery, "capacity")) / 100
    return None


def _read_power_w(battery: Path) -> float:
    # Drivers differ on the sign of a discharge.
    if (battery / "power_now").exists():
        return abs(int(_read(battery, "power_now"))) / 1e6
    amperes = _read_in_base_unit(battery, "current_now", _MIN_MICROAMPERES)
    volts = _read_in_base_unit(battery, "voltage_now", _MIN_MICROVOLTS)
    return amperes * volts


def _read_in_base_unit(battery: Path, name: str, min_micro_reading: int) -> float:
    reading = abs(int(_read(battery, name)))
    return reading / 1e6 if reading >= min_micro_reading else reading / 1e3


def _find_batteries() -> list[Path]:
    try:
        supplies = sorted(SUPPLIES.iterdir())
    except OSError:
        return []
    return [supply for supply in supplies if _is_system_battery(supply)]


def _is_system_battery(supply: Path) -> bool:
    try:
        # A mouse or a headset has a battery too, and its scope is "Device".
        is_peripheral = (supply / "scope").exists() and _read(supply, "scope") == "Device"
        return not is_peripheral and _read(supply, "type") == "Battery"
    except (OSError, ValueError):
        return False


def _read(supply: Path, name: str) -> str:
    return (supply / name).read_text().strip()
