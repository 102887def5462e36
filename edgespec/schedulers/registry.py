"""What a policy's name stands for: one that is built in, or the one in a Python file."""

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
# The simulator's search over the lengths of `fixed`.
BEST_FIXED = "best-fixed"


def load_policy(name: str, parameters: Mapping[str, object], source: str | None = None) -> Policy:
    """`source` is the text of the file `name`, if it is one."""
    if name == BEST_FIXED:
        raise UsageError(
            f"{name} is a search, which `edgespec sim run` makes; serve its result: --policy fixed --set length=N"
        )
    if source is None and name not in BUILT_IN:
        raise UsageError(f"there is no policy {name!r}; {suggest(name, BUILT_IN)}, or the path of a .py file")
    try:
        policy = schema.read(BUILT_IN[name] if source is None else _class_in(name, source), parameters, "policy.")
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot load the policy {name}: {describe(error, name)}; correct the file") from None
    check_range(f"the barrier_s of {name}", getattr(policy, "barrier_s", 0), 0, 10)
    if getattr(policy, "solver", None) == "cvxpy":
        with needs_extra("cvxpy"):
            import cvxpy  # noqa: F401
    return policy


def describe(error: BaseException, filename: str) -> str:
    """One line, with the last line number in `filename`."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == filename]
    return " ".join(f"{type(error).__name__}: {error}".split())[:300] + "".join(f" at line {n}" for n in lines[-1:])


def _class_in(name: str, source: str) -> type[Policy]:
    # Dataclasses look their module up by its name.
    module = ModuleType(f"edgespec_policy_{hashlib.sha256(source.encode()).hexdigest()[:12]}")
    module.__file__, sys.modules[module.__name__] = name, module
    exec(compile(source, name, "exec"), vars(module))
    own = [each for each in vars(module).values() if isinstance(each, type) and each.__module__ == module.__name__]
    classes = [each for each in own if hasattr(each, "plan") and not each.__name__.startswith("_")]
    if len(classes) != 1:
        raise UsageError(
            f"{Path(name).name} has {len(classes)} public classes with a `plan` method; give it exactly one"
        )
    return classes[0]
