"""A model's address on the hub, in the forms that browsers and other tools give it."""

import pytest

from edgespec.cli import make_parser
from edgespec.core.errors import UsageError
from edgespec.draft_models.loading import parse_drafter
from edgespec.hub.links import short_name
from edgespec.hub.pull import pull
from tests.hub.mock_hub import serving

FILES = ["t-Q4_0", "t-Q8_0", "my t-Q5_0", "chat-F16", "base-F16", "Q6_K/t-00001-of-00002", "Q6_K/t-00002-of-00002"]
PAGE = "https://huggingface.co/owner/tiny"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path) as hub:
        hub.files = {f"{name}.gguf": f"GGUF {name}".encode() for name in FILES}
        yield hub


@pytest.mark.parametrize(
    ("address", "file"),
    [
        ("hf.co/owner/tiny:Q8_0", "t-Q8_0"),
        ("hf.co/owner/tiny:latest", "t-Q4_0"),
        ("hf.co/owner/tiny:t-Q8_0.gguf", "t-Q8_0"),
        ("huggingface.co/owner/tiny", "t-Q4_0"),
        (" HTTP://www.HuggingFace.co/owner/tiny/#usage ", "t-Q4_0"),
        ("hf:owner/tiny:q8_0", "t-Q8_0"),
        ("hf://owner/tiny@main/t-Q8_0.gguf", "t-Q8_0"),
        (f"{PAGE}.git", "t-Q4_0"),
        (f"{PAGE}?local-app=ollama", "t-Q4_0"),
        (f"{PAGE}?show_file_info=t-Q8_0.gguf", "t-Q8_0"),
        (f"{PAGE}/tree/main", "t-Q4_0"),
        (f"{PAGE}/tree/main/Q6_K", "Q6_K/t-00001-of-00002"),
        (f"{PAGE}/blob/main/README.md", "t-Q4_0"),
        (f"{PAGE}/blob/main/base-F16.gguf", "base-F16"),
        (f"{PAGE}/blob/main/Q6_K/t-00002-of-00002.gguf", "Q6_K/t-00001-of-00002"),
        (f"{PAGE}/resolve/main/my%20t-Q5_0.gguf?download=true", "my t-Q5_0"),
    ],
)
def test_an_address_gives_its_file_also_offline_and_as_a_draft_model(hub, monkeypatch, tmp_path, address, file):
    path = pull(address, "Q4_0")
    assert path.read_text() == f"GGUF {file}"
    assert path.is_relative_to(tmp_path / "models/owner/tiny")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert pull(parse_drafter(f"{address}+ngram").gguf, "Q4_0") == path


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("hf.co/owner", "not a model's address"),
        ("https://huggingface.co/datasets/owner/tiny", "not a model's address"),
        (f"{PAGE}/blob/v2/t-Q8_0.gguf", "revision 'v2'"),
        ("hf://owner/tiny@v2", "revision 'v2'"),
        ("hf.co/../tiny", "is not a file"),
        ("https://huggingface.co.example/owner/tiny", "is not a file"),
    ],
)
def test_an_address_that_names_no_model_on_main_is_refused_without_a_request(hub, address, words):
    with pytest.raises(UsageError, match=words):
        pull(address, "Q4_0")
    assert not hub.requests


def test_an_onnx_graphs_address_gives_its_stem_as_the_tag():
    assert short_name(f"{PAGE}/blob/main/onnx/model_q4.onnx") == "owner/tiny:model_q4"


def test_a_daemon_recommends_an_address_to_devices_by_its_short_name():
    assert (
        make_parser().parse_args(["serve", "--drafter", "hf.co/owner/tiny:Q8_0"]).drafter.devices == "owner/tiny:Q8_0"
    )
