"""The package as users get it: its wheel, an installed copy, and what a device needs in order to run it."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.version import Version

from tests.conftest import DIRECT, SMALL, app_on

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
BUILT_IN_FOLDERS = ("sim", "device/profiles", "server/profiles")
SOURCE_SUFFIXES = (".py", ".c", ".h", ".js", ".md", ".toml")
SAMPLES = ("edgespec.service", "edgespec.toml", "haproxy-https.cfg")


def files_under(folder):
    """Returns their paths relative to the repository, without Python's caches."""
    paths = (path for path in (ROOT / folder).rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(ROOT).as_posix() for path in paths}


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this copy of the tree has no git repository")
def test_git_ignores_no_source_file():
    """An ignored file works in its author's tree, but is missing from every clone, and ruff skips it."""
    folders = ("benchmarks", "docs", "edgespec", "protos", "schedulers", "tests", *BUILT_IN_FOLDERS)
    paths = "\n".join(path for folder in folders for path in files_under(folder) if path.endswith(SOURCE_SUFFIXES))
    command = ["git", "check-ignore", "--no-index", "--stdin"]
    checked = subprocess.run(command, input=paths, cwd=ROOT, capture_output=True, text=True)
    assert checked.stdout + checked.stderr == ""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.check_call([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT])
    (path,) = folder.glob("*.whl")
    return path


def test_the_wheel_holds_the_whole_package_and_finds_its_built_in_files(wheel, tmp_path):
    built_in = {f"edgespec/built_in/{path}" for folder in BUILT_IN_FOLDERS for path in files_under(folder)}
    built_in |= {f"edgespec/built_in/server/{name}" for name in SAMPLES}
    with zipfile.ZipFile(wheel) as archive:
        packaged = {name for name in archive.namelist() if name.startswith("edgespec/")}
        archive.extractall(tmp_path)
    assert packaged == files_under("edgespec") | built_in

    # Python looks in the working directory first, so this runs the unpacked wheel.
    listing = subprocess.check_output([sys.executable, "-m", "edgespec", "sim", "list"], cwd=tmp_path, text=True)
    assert "office-gpu" in listing
    for folder in BUILT_IN_FOLDERS:
        assert str(tmp_path / "edgespec/built_in" / folder) in listing
    for name in SAMPLES:
        printed = subprocess.check_output([sys.executable, "-m", "edgespec", "sample", name], cwd=tmp_path)
        assert printed == (ROOT / "server" / name).read_bytes()


def test_the_wheels_version_is_later_than_release_1s(wheel):
    assert Version(wheel.name.split("-")[1]) > Version("0.1.0")


@pytest.mark.long
def test_an_upgrade_installs_each_new_commit_and_a_tree_without_git_builds(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    source = tmp_path / "source"

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).strip()

    def git(*arguments):
        return run("git", "-C", source, "-c", "user.name=Ann", "-c", "user.email=ann@example.org", *arguments)

    def upgrade(requirement):
        run("env/bin/pip", "install", "--upgrade", "--no-deps", requirement)
        return Version(run("env/bin/python", "-c", "import importlib.metadata as m; print(m.version('edgespec'))"))

    def commit_and_upgrade(text):
        (source / "edgespec/marker.txt").write_text(text)
        git("add", "--all")
        git("commit", "--message", text)
        version = upgrade(f"git+{source.as_uri()}")
        (marker,) = tmp_path.glob("env/lib/*/site-packages/edgespec/marker.txt")
        assert marker.read_text() == text
        return version

    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".git", ".venv", "node_modules", "__pycache__", ".*_cache")
    )
    run(sys.executable, "-m", "venv", "env")
    without_git = upgrade(source)
    git("init")
    first = commit_and_upgrade("first")
    git("tag", "backup-7")
    second = commit_and_upgrade("second")
    assert Version("0.1.0") < without_git < first < second
    assert second.base_version == first.base_version
    assert git("rev-parse", "HEAD").startswith(second.local.removeprefix("g"))
    git("tag", "v3.0.0")
    assert upgrade(f"git+{source.as_uri()}") == Version("3.0.0")


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_installed_copy(source, wheel, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--no-deps", wheel if source == "wheel" else f"git+{ROOT.as_uri()}")
    # The new environment borrows this one's dependencies, which saves compiling llama.cpp again.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(packages) in run("env/bin/python", "-c", "import edgespec; print(edgespec.__file__)")
    assert "the same text" in run("env/bin/edgespec", "demo", "--target", SMALL, "--max-tokens=8")
    assert "goodput" in run("env/bin/edgespec", "sim", "run", "office-gpu", "--set=models.kind=recording")


@pytest.mark.long
def test_a_device_needs_no_compiler_beyond_numpy(tmp_path):
    """Termux packages numpy. Every other requirement of the base install, transitively, has a pure-Python wheel."""
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = [requirement for requirement in requirements if not requirement.startswith("numpy")]
    subprocess.check_call([*PIP, "download", "--only-binary=:all:", "--platform=any", "--dest", tmp_path, *wanted])
    wheels = [path.name for path in tmp_path.iterdir()]
    assert len(wheels) > len(wanted)
    assert all(name.endswith("-none-any.whl") for name in wheels)


def test_a_device_runs_without_the_parts_of_python_that_only_unix_has(server, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("""
import asyncio, os, signal, sys
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))
del os.fork, os.sched_getaffinity, os.sched_setaffinity, signal.SIGHUP, signal.SIGUSR1
del asyncio.SelectorEventLoop.add_signal_handler
""")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with app_on(server, "--drafter", SMALL, "--link=wifi", "--power-budget=9W") as app:
        with DIRECT.open(f"{app.address}/v1/completions", b'{"prompt": "One, two,", "temperature": 0}') as answer:
            assert b"three" in answer.read()
        app.terminate()
        assert app.wait(30) == 0
