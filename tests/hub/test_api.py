"""Listing and downloading from a mock hub: resuming, checksums, and where the access token goes."""

import random
import socket
import sys
from types import SimpleNamespace

import pytest

from edgespec.core.errors import EdgespecError, UsageError
from edgespec.hub import progress, request
from edgespec.hub.api import download, list_files
from tests.hub.mock_hub import REPO, running, serving

DATA = random.Random(0).randbytes(1 << 20)
TOKEN = "hf_mock123"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "cache") as hub:
        hub.files = {"model.gguf": DATA}
        yield hub


@pytest.fixture
def fetch(hub, tmp_path):
    def fetch():
        download(list_files(REPO)[0], tmp_path / "file")
        return (tmp_path / "file").read_bytes()

    return fetch


def test_a_listing_has_the_files_of_every_page(hub):
    hub.files = {f"folder/{n}.json": b"x" * n for n in range(10)}
    assert {file.name: file.size_bytes for file in list_files(REPO)} == {f"folder/{n}.json": n for n in range(10)}


@pytest.mark.parametrize(("name", "data"), [("a b#é.gguf", DATA), ("config.json", b"{}"), ("empty", b"")], ids=len)
def test_a_download_equals_the_file(hub, fetch, name, data):
    hub.files = {name: data}
    assert fetch() == data


def test_a_large_download_draws_a_bar_on_a_terminal(fetch, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    fetch()
    assert "\rtiny: model.gguf: 100%|" in capsys.readouterr().err


@pytest.mark.parametrize(("period_s", "percents"), [(0, [0, 25, 50, 75, 100]), (3600, [0, 100])])
def test_a_log_gets_a_few_lines_however_long_the_work_takes(capsys, monkeypatch, period_s, percents):
    monkeypatch.setattr(progress, "_MIN_LINE_PERIOD_S", period_s)
    with progress.show_progress("model", 3_000_000_000, "B") as advance_to:
        for done in range(0, 3_000_000_001, 1_000_000):
            advance_to(done)
    assert capsys.readouterr().err == "".join(f"model: {percent}% of 3.00GB\n" for percent in percents)


def test_a_download_resumes_after_each_cut_as_long_as_it_makes_progress(hub, fetch):
    hub.faults = ["cut"] * 5
    assert fetch() == DATA
    assert [first for _, first in hub.downloads] == [len(DATA) - (len(DATA) >> n) for n in range(6)]


@pytest.mark.parametrize("faults", [["cut", "whole"], [503, 429], ["stall"]], ids=str)
def test_a_download_survives_transient_faults(hub, fetch, faults, monkeypatch):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1" if "stall" in faults else "30")
    hub.faults = list(faults)
    assert fetch() == DATA


def test_a_download_that_gives_up_is_resumed_by_the_next(hub, fetch):
    hub.faults = ["cut", 500, 500, 500]
    with pytest.raises(EdgespecError, match=r"HTTP 500.*try again"):
        fetch()
    assert fetch() == DATA
    assert hub.downloads[-1] == ("model.gguf", len(DATA) // 2)


def test_a_corrupt_download_is_deleted(hub, fetch, tmp_path):
    hub.faults = ["corrupt"]
    with pytest.raises(EdgespecError, match=r"model\.gguf.*checksum.*try again"):
        fetch()
    assert not (tmp_path / "file").exists()
    assert fetch() == DATA


def test_resuming_a_small_file_from_corrupt_bytes_fails_its_checksum(hub, fetch, tmp_path):
    hub.files = {"config.json": b'{"a": 1}'}
    (tmp_path / "file").write_bytes(b"\0\0")
    with pytest.raises(EdgespecError, match="checksum"):
        fetch()


def test_an_unknown_repository_is_the_users_mistake(hub):
    with pytest.raises(UsageError, match=r"owner/other does not exist.*check the name"):
        list_files("owner/other")


def test_a_login_page_is_not_taken_for_the_hub(hub):
    hub.login_page = True
    with pytest.raises(EdgespecError, match="did not answer like a model hub"):
        list_files(REPO)


def test_no_network_is_one_line_and_not_the_users_mistake(hub, monkeypatch):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{not_listening.getsockname()[1]}")
        with pytest.raises(EdgespecError, match=r"\Acannot fetch owner/tiny .*; check the network.*\Z") as caught:
            list_files(REPO)
    assert not isinstance(caught.value, UsageError)


@pytest.mark.parametrize(("name", "value"), [("HF_ENDPOINT", "mirror"), ("HF_HUB_DOWNLOAD_TIMEOUT", "soon")])
def test_a_malformed_variable_is_named(hub, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=f"{name}='{value}'"):
        list_files(REPO)


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("variable", "value", "file"),
    [("HF_TOKEN_PATH", "saved", "saved"), ("HF_HOME", "", "token"), ("XDG_CACHE_HOME", "", "huggingface/token")],
)
def test_a_saved_token_opens_a_gated_repository(hub, fetch, tmp_path, monkeypatch, encoding, variable, value, file):
    hub.token = TOKEN
    (tmp_path / "huggingface").mkdir()
    (tmp_path / file).write_bytes(f"{TOKEN}\r\n".encode(encoding))
    monkeypatch.delenv("HF_HOME")
    monkeypatch.setenv(variable, str(tmp_path / value))
    assert fetch() == DATA


def test_the_variable_wins_over_the_file_and_follows_a_redirect_within_the_hub(hub, fetch, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("hf_old")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN", f" {TOKEN}\n")
    assert fetch() == DATA
    assert hub.requests[-1][0].startswith("/storage")
    assert {login for _, login in hub.requests} == {f"Bearer {TOKEN}"}


def test_the_token_follows_neither_a_redirect_nor_a_next_page_to_another_origin(hub, fetch, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.token = TOKEN
    hub.files |= {f"{n}.json": b"" for n in range(4)}
    with running() as other:
        other.files = hub.files
        hub.storage = other.address
        hub.next_pages = other.address
        assert fetch() == DATA
    assert [(path.split("/")[1], login) for path, login in other.requests] == [("api", None), ("storage", None)]


@pytest.mark.parametrize(("token", "words"), [("", "no token was found"), ("hf_other", "from HF_TOKEN was refused")])
def test_a_gated_repository_names_its_licence_page_and_the_tokens_fault(hub, fetch, monkeypatch, token, words):
    hub.token = TOKEN
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(UsageError, match=f"gated.*{words}; accept its licence at {hub.address}/owner/tiny") as caught:
        fetch()
    assert "hf_other" not in str(caught.value)


def test_a_token_that_the_hub_does_not_know_is_blamed_but_not_shown(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with pytest.raises(UsageError, match="token from HF_TOKEN was refused") as caught:
        list_files("owner/private")
    assert TOKEN not in str(caught.value)


@pytest.mark.parametrize(
    "text", [f"{TOKEN}\n{TOKEN}", f"Bearer {TOKEN}", f"\u201c{TOKEN}\u201d", TOKEN * 1000], ids=len
)
def test_a_malformed_token_file_is_named_but_neither_shown_nor_sent(hub, tmp_path, monkeypatch, text):
    (tmp_path / "saved").write_text(text, "utf-8")
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "saved"))
    with pytest.raises(UsageError, match=r"saved (holds more than a token|is over the limit)") as caught:
        list_files(REPO)
    assert TOKEN not in str(caught.value)
    assert not hub.requests


def test_a_next_page_must_be_an_http_url(hub, tmp_path):
    hub.files = {f"{n}.json": b"" for n in range(4)}
    hub.next_pages = tmp_path.as_uri()
    with pytest.raises(EdgespecError, match="did not answer like a model hub"):
        list_files(REPO)


def test_a_listing_has_a_limit(hub, monkeypatch):
    monkeypatch.setattr("edgespec.hub.api._MAX_PAGES", 2)
    hub.files = {f"{n}.json": b"" for n in range(6)}
    with pytest.raises(UsageError, match="limit of 2 pages"):
        list_files(REPO)


def test_an_expired_token_is_warned_of_once_and_does_not_block_a_public_model(
    hub, fetch, tmp_path, monkeypatch, capsys
):
    hub.expired = TOKEN
    (tmp_path / "saved").write_text(TOKEN)
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "saved"))
    assert fetch() == DATA
    printed = capsys.readouterr().err
    assert printed.count("saved was refused") == 1
    assert TOKEN not in printed


def test_an_expired_token_is_blamed_for_a_gated_model(hub, fetch, monkeypatch):
    hub.token = "hf_other"
    hub.expired = TOKEN
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with pytest.raises(UsageError, match="gated, and the token from HF_TOKEN was refused"):
        fetch()


@pytest.fixture
def waits(monkeypatch):
    """The seconds of each sleep that a request takes, on a clock that stands at the start of 2026."""
    waits = []
    monkeypatch.setattr(request, "time", SimpleNamespace(sleep=waits.append, time=lambda: 1767225600))
    return waits


@pytest.mark.parametrize(
    ("status", "headers", "expected"),
    [
        (429, {"RateLimit": '"api";r=0;t=55', "RateLimit-Policy": '"fixed window";"api";q=500;w=300'}, 55),
        (429, {"Retry-After": "300"}, 300),
        (503, {"Retry-After": "Thu, 01 Jan 2026 00:00:40 GMT", "RateLimit": '"api";r=499;t=200'}, 40),
        (429, {"Retry-After": "Thu, 01 Jan 2015 00:00:00 GMT"}, 0),
    ],
)
def test_a_listing_and_a_download_wait_as_long_as_the_hub_asks(hub, waits, tmp_path, capsys, status, headers, expected):
    hub.refusals = [(status, headers)]
    (file,) = list_files(REPO)
    hub.refusals = [(status, headers)]
    download(file, tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == DATA
    assert waits == [expected + 1] * 2
    assert f"a wait of {expected} s" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("retry_after", "words", "count"),
    [("301", "301 s.*set HF_TOKEN", 0), ("5", "5 s.*set HF_TOKEN", 3), ("soon", "HTTP 429.*try again later", 0)],
)
def test_waiting_for_the_hub_has_limits(hub, waits, retry_after, words, count):
    hub.refusals = [(429, {"Retry-After": retry_after})] * 9
    with pytest.raises(EdgespecError, match=words):
        list_files(REPO)
    assert len(waits) == count
