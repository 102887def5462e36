"""Finds a scenario, recording or profile by name. A name is that of a file that ships with edgespec, or a path."""

from pathlib import Path

from edgespec.config import schema
from edgespec.config.paths import user_path
from edgespec.config.profile import Profile
from edgespec.config.toml_file import read_toml
from edgespec.core.errors import UsageError, suggest

# The built-in files are in top-level folders of a checkout, such as sim/. A wheel has them in edgespec/built_in/.
_PACKAGE = Path(__file__).parents[1]
_BUILT_IN = _PACKAGE / "built_in" if (_PACKAGE / "built_in").is_dir() else _PACKAGE.parent


def built_in(folder: str, suffix: str = ".toml") -> dict[str, Path]:
    """Returns the built-in files of a folder such as "sim", by their names without the suffix."""
    return {path.stem: path for path in sorted((_BUILT_IN / folder).glob(f"*{suffix}"))}


def built_in_file(path: str) -> Path:
    return _BUILT_IN / path


def find(name: str, what: str, folder: str, suffix: str = ".toml") -> Path:
    """Returns the built-in file called `name`, or else `name` as a path. Errors call the file a `what`."""
    known = built_in(folder, suffix)
    if name in known:
        return known[name]
    if "/" in name or "." in name:
        return user_path(name)
    raise UsageError(f"there is no {what} {name!r}; {suggest(name, known)}, or the path of a {suffix} file")


def read_profile(name: str, folder: str) -> Profile:
    """Reads a profile, given by its built-in name or its path. `folder` is "device" or "server"."""
    path = find(name, f"{folder} profile", f"{folder}/profiles")
    table = read_toml(path)
    try:
        return schema.read(Profile, table)
    except UsageError as error:
        raise UsageError(f"in {path}, {error}") from None
