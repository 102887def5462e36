"""Installs the client libraries, apart from the project's own packages, in a folder of the user's cache.

To move to newer releases, install those named at the top of requirements.txt in a new virtual environment and freeze
it. Run `npm install --save-exact --omit-lockfile-registry-resolved NAME@latest` for each package in package.json.
"""

import hashlib
import shutil
import subprocess
import venv
from pathlib import Path

from filelock import FileLock

from edgespec.config.store import cache_dir

HERE = Path(__file__).parent


def python_command(program):
    def install(folder):
        venv.create(folder, with_pip=True, symlinks=True)
        subprocess.run(
            [folder / "bin/python", "-m", "pip", "install", "-q", "-r", "requirements.txt"], cwd=folder, check=True
        )

    folder = _installed("python", ["requirements.txt"], install)
    return [folder / "bin/python", HERE / "programs" / program]


def node_command(program):
    def install(folder):
        subprocess.run(["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund"], cwd=folder, check=True)

    folder = _installed("node", ["package.json", "package-lock.json"], install)
    # Node looks for packages beside the program, and not in the working directory.
    return ["node", shutil.copy(HERE / "programs" / program, folder)]


def _installed(kind, pin_files, install):
    """Returns the folder, which is made once for each version of the files that pin its packages."""
    pins = hashlib.sha256(b"".join((HERE / name).read_bytes() for name in pin_files)).hexdigest()[:12]
    folder = cache_dir() / "tests" / "clients" / f"{kind}-{pins}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "installed").exists():
            for name in pin_files:
                shutil.copy(HERE / name, folder)
            install(folder)
            (folder / "installed").touch()
    return folder
