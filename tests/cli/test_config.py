"""How `serve` merges its configuration file, the environment and its flags."""

import re
from pathlib import Path

import pytest

from edgespec.cli import config, serve
from edgespec.config.catalog import built_in_file


@pytest.fixture
def resolve(tmp_path):
    def resolve(text, *flags):
        (tmp_path / "e.toml").write_text(text)
        return config.resolve(serve.add_arguments, ["--config", str(tmp_path / "e.toml"), *flags])

    return resolve


def test_an_adapter_overrides_only_the_earlier_one_of_its_name(resolve, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGESPEC_LORA", "poet=variable")
    arguments = resolve('lora = { legal = "a", poet = "b", cook = "c" }', "--lora=legal=flag")
    assert arguments.lora == [("cook", tmp_path / "c"), ("poet", Path("variable")), ("legal", Path("flag"))]


def test_a_list_of_flags_replaces_that_of_the_file(resolve):
    arguments = resolve(
        'allow_origin = ["*"]\nallow_host = ["box"]', "--allow-origin=app://a", "--allow-origin=app://b"
    )
    assert (arguments.allow_origin, arguments.allow_host) == (["app://a", "app://b"], ["box"])


def test_a_projectors_path_starts_at_the_files_folder(resolve, tmp_path):
    assert resolve('mmproj = "mmproj-Q8_0.gguf"').mmproj == str(tmp_path / "mmproj-Q8_0.gguf")
    assert resolve('mmproj = "owner/repo"').mmproj == "owner/repo"


def test_the_sample_file_has_a_key_for_every_flag(resolve):
    keys = set(re.findall(r"(?m)^(?:# )?(\w+) = ", built_in_file("server/edgespec.toml").read_text()))
    assert keys - {"format"} == vars(resolve("")).keys() - {"config"}
