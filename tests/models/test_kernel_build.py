"""Choosing, compiling and checking the kernel, and falling back to stock."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from edgespec.core.errors import UsageError
from edgespec.models.llamacpp import kernel
from edgespec.models.llamacpp.kernel import cpu
from tests.models.kernel_models import forward, needs_kernel, opened, random_model

PRINT_LIBRARY = "from edgespec.models.llamacpp import kernel; print(kernel.load('auto').library._name)"

pytestmark = needs_kernel


def test_an_unknown_kernel_is_a_usage_error_that_lists_the_choices(tmp_path):
    with pytest.raises(UsageError, match=f"auto, .*{kernel.runnable()[-1]} or stock"):
        opened(random_model(tmp_path), "altivec")


@pytest.fixture
def first_start(tmp_path, monkeypatch):
    """Empties the cache. Gives a function that makes a shell script the compiler, with $OUT and a $GOOD library."""
    good = kernel.load("auto").library._name
    monkeypatch.setenv("EDGESPEC_CACHE", str(tmp_path / "cache"))

    def compiler(script):
        (tmp_path / "cc").write_text(f"for OUT; do :; done\nGOOD='{good}'\n{script}\n")
        monkeypatch.setenv("CC", f"sh '{tmp_path / 'cc'}'")
        kernel.load.cache_clear()

    compiler('cp "$GOOD" "$OUT"')
    yield compiler
    kernel.load.cache_clear()


def fallback_notice(folder, capfd):
    """Loads a model twice, checks that stock runs it, and returns the one line that was printed about that."""
    path = random_model(folder)
    for _ in range(2):
        with opened(path) as model:
            assert (model.kernel, model.exact) == ("stock", False)
            assert np.isfinite(forward(model, [1, 2, 3])).all()
    (line,) = capfd.readouterr().err.splitlines()
    assert "using stock" in line
    return line


def test_no_compiler_is_reported_once_and_stock_runs(first_start, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("CC", str(tmp_path / "missing"))
    assert "install gcc" in fallback_notice(tmp_path, capfd)


def test_an_unknown_cpu_is_reported_once_and_stock_runs(first_start, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(cpu, "_features", lambda: {"sse2"})
    assert "AVX2" in fallback_notice(tmp_path, capfd)


@pytest.mark.parametrize(
    ("system", "capabilities", "expected"),
    [
        ("linux", 0x00119FFF, ["neon-dotprod"]),
        ("android", 0x00119FFF, ["neon-dotprod"]),
        ("linux", 0x000008FF, []),
        ("darwin", 0x00119FFF, []),
        ("win32", 0x00119FFF, []),
    ],
)
def test_arm_needs_linux_or_android_and_dot_products(monkeypatch, system, capabilities, expected):
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", system)
        patch.setattr("platform.machine", lambda: "aarch64")
        patch.setattr(cpu, "_hardware_capabilities", lambda: capabilities)
        assert kernel.runnable() == expected


def test_another_binding_is_reported_once_and_stock_runs(first_start, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("llama_cpp.__version__", "0.4.0")
    assert "0.4.0" in fallback_notice(tmp_path, capfd)


def test_a_cache_that_cannot_be_written_is_reported_once_and_stock_runs(first_start, tmp_path, capfd):
    (tmp_path / "cache").write_text("a file, not a folder")
    assert "EDGESPEC_CACHE" in fallback_notice(tmp_path, capfd)


@pytest.mark.long
def test_a_miscompiled_kernel_fails_its_check_and_stock_runs(first_start, tmp_path, capfd):
    first_start("""exec cc "$@" -O0 '-D__builtin_convertvector(x,type)=(type){0}'""")
    assert "disagrees with stock" in fallback_notice(tmp_path, capfd)


def test_a_compile_that_fails_halfway_leaves_nothing_for_the_next_start(first_start, tmp_path, capfd):
    first_start('head -c 5000 "$GOOD" > "$OUT"; echo "ld: error: No space left on device" >&2; exit 1')
    assert "No space left" in fallback_notice(tmp_path, capfd)
    first_start('cp "$GOOD" "$OUT"')
    assert kernel.load("auto")


@pytest.mark.parametrize("length", [0, 5000])
def test_a_damaged_kernel_is_compiled_again(first_start, tmp_path, capfd, length):
    good = Path(subprocess.check_output([sys.executable, "-c", PRINT_LIBRARY], text=True).strip())
    whole = good.read_bytes()
    good.write_bytes(whole[:length])
    assert kernel.load("auto")
    assert good.read_bytes() == whole
    assert capfd.readouterr().err == ""


def test_two_first_starts_at_once_compile_once(first_start, tmp_path):
    first_start(f'echo run >> "{tmp_path}/runs"; head -c 5000 "$GOOD" > "$OUT"; sleep 1; cp "$GOOD" "$OUT"')
    starts = [subprocess.Popen([sys.executable, "-c", PRINT_LIBRARY], stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [start.wait() for start in starts] == [0, 0]
    assert (tmp_path / "runs").read_text() == "run\n"
