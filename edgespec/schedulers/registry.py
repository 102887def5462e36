"""Finds a policy by its name, among those that are built in or in a user's Python file."""

import hashlib
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

from edgespec.config import schema
from edgespec.core.errors import UsageError, check_range, needs_extra, suggest
from edgespec.schedulers.baselines import DeviceOnly, Fixed, ServerOnly
from edgespec.schedulers.gelato import Gelato
from edgespec.schedulers.joint import Joint
from edgespec.schedulers.multi_spin import MultiSpin, UniformMultiSpin
from edgespec.schedulers.policy import Policy

BUILT_IN: Mapping[str, type[Policy]] = {
    "joint": Joint,
    "multi-spin": MultiSpin,
    "multi-spin-uniform": UniformMultiSpin,
    "gelato": Gelato,
    "fixed": Fixed,
    "server-only": ServerOnly,
    "device-only": DeviceOnly,
}
# This is not a policy of its own. The simulator runs `fixed` at each length, and keeps the best.
BEST_FIXED = "best-fixed"


def load_policy(name: str, parameters: Mapping[str, object], source: str | None = None) -> Policy:
    """Makes the policy `name` with `parameters`. If `name` is a Python file, `source` must be its text."""
    if name == BEST_FIXED:
        raise UsageError(
            f"{name} is a search, which `edgespec sim run` makes; serve its result: --policy fixed --set length=N"
        )
    if source is None and name not in BUILT_IN:
        raise UsageError(f"there is no policy {name!r}; {suggest(name, BUILT_IN)}, or the path of a .py file")
    try:
        policy_class = BUILT_IN[name] if source is None else _policy_class_in(name, source)
        policy = schema.read(policy_class, parameters, "policy.")
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(
            f"cannot load the policy {name}: {describe_policy_error(error, name)}; correct the file"
        ) from None
    check_range(f"the barrier_s of {name}", getattr(policy, "barrier_s", 0), 0, 10)
    if getattr(policy, "solver", None) == "cvxpy":
        with needs_extra("cvxpy"):
            import cvxpy  # noqa: F401
    return policy


def describe_policy_error(error: BaseException, filename: str) -> str:
    """Describes an exception from a user's policy in one line, with the last line of `filename` that it passed."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == filename]
    description = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    return f"{description} at line {lines[-1]}" if lines else description


def _policy_class_in(name: str, source: str) -> type[Policy]:
    module = ModuleType(f"edgespec_policy_{hashlib.sha256(source.encode()).hexdigest()[:12]}")
    module.__file__ = name
    # The dataclass decorator looks a class's module up by name.
    sys.modules[module.__name__] = module
    exec(compile(source, name, "exec"), vars(module))
    classes = [
        value
        for value in vars(module).values()
        if isinstance(value, type)
        and value.__module__ == module.__name__
        and hasattr(value, "plan")
        and not value.__name__.startswith("_")
    ]
    if len(classes) != 1:
        raise UsageError(
            f"{Path(name).name} has {len(classes)} public classes with a `plan` method; give it exactly one"
        )
    return classes[0]
