import errno
import os
from pathlib import Path

import pytest

from edgespec.config.store import build_once, cache_dir
from edgespec.core.errors import EdgespecError


def append_a_letter(scratch):
    with (scratch / "file").open("a") as file:
        file.write("x")
    return scratch / "file"


def test_the_cache_is_where_the_environment_says(monkeypatch):
    monkeypatch.delenv("EDGESPEC_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert cache_dir() == Path.home() / ".cache/edgespec"
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    assert cache_dir() == Path("/caches/edgespec")
    monkeypatch.setenv("EDGESPEC_CACHE", "~/chosen")
    assert cache_dir() == Path.home() / "chosen"


def test_an_entry_is_built_once_and_leaves_no_scratch(tmp_path):
    entry = tmp_path / "new/entry"
    assert build_once(entry, append_a_letter).read_text() == "x"
    assert build_once(entry, lambda _: pytest.fail("built twice")) == entry
    assert not list(tmp_path.rglob("*.partial"))


def test_a_folder_is_an_entry_only_once_it_is_finished(tmp_path):
    def add_a_file(scratch):
        (scratch / "made/inner").mkdir(parents=True, exist_ok=True)
        if append_a_letter(scratch / "made/inner").read_text() == "x":
            raise EdgespecError("half way")
        return scratch / "made"

    with pytest.raises(EdgespecError, match="half way"):
        build_once(tmp_path / "entry", add_a_file)
    assert not (tmp_path / "entry").exists()
    assert (build_once(tmp_path / "entry", add_a_file) / "inner/file").read_text() == "xx"
    assert not list(tmp_path.rglob("*.partial"))


def test_a_failed_build_leaves_no_entry_and_the_next_resumes_from_its_scratch_folder(tmp_path):
    def fill_the_disk(scratch):
        append_a_letter(scratch)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(EdgespecError, match=r"No space left.*EDGESPEC_CACHE"):
        build_once(tmp_path / "entry", fill_the_disk)
    assert not (tmp_path / "entry").exists()
    assert build_once(tmp_path / "entry", append_a_letter).read_text() == "xx"


def test_a_cache_that_is_not_a_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(EdgespecError, match=r"cannot write .*file.*EDGESPEC_CACHE"):
        build_once(tmp_path / "file/entry", append_a_letter)


@pytest.mark.parametrize(
    "damage", [lambda path: path.write_text("wei"), lambda path: path.unlink()], ids=["cut", "lost"]
)
def test_a_folder_with_a_file_cut_short_or_lost_is_built_again(tmp_path, capsys, damage):
    def export(scratch):
        (scratch / "out").mkdir()
        (scratch / "out/weights").write_text("weights")
        return scratch / "out"

    damage(build_once(tmp_path / "entry", export) / "weights")
    assert (build_once(tmp_path / "entry", export) / "weights").read_text() == "weights"
    assert "entry is cut short" in capsys.readouterr().err
