"""Reads the battery's power and charge from sysfs. This works on Linux, and on Android where it is permitted."""

from contextlib import suppress
from pathlib import Path

SUPPLIES = Path("/sys/class/power_supply")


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
    # The units are microwatts, microamperes and microvolts. Drivers differ on the sign of a discharge.
    if (battery / "power_now").exists():
        return abs(int(_read(battery, "power_now"))) / 1e6
    return abs(int(_read(battery, "current_now")) * int(_read(battery, "voltage_now"))) / 1e12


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
