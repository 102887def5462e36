"""`edgespec pair`: its link and QR code, the addresses that it remembers, and the names that it takes."""

import argparse
import io
import re
import sys
from types import SimpleNamespace

import pytest

from edgespec.cli import pair as pair_command
from edgespec.core.errors import UsageError
from edgespec.credentials import addresses
from edgespec.credentials.addresses import remember
from edgespec.credentials.folder import Credentials
from edgespec.wire.address import Endpoint, parse_servers
from tests.app.raw_http import bearer, request
from tests.app.scripted_engine import ScriptedEngine, serving_http
from tests.credentials.certificates import write_self_signed
from tests.credentials.qr_code import scan

THIS_MACHINE = "192.0.2.7"


@pytest.fixture
def pair(tmp_path, capsys, monkeypatch):
    """Runs the command on `tmp_path`, and returns what it printed as `out` and `err`."""
    monkeypatch.setattr(addresses, "_reachable_host", lambda: THIS_MACHINE)
    parser = argparse.ArgumentParser()
    pair_command.add_arguments(parser)

    def run(*arguments):
        pair_command.run(parser.parse_args([*arguments, "--credentials", str(tmp_path)]))
        out, err = capsys.readouterr()
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.mark.parametrize(
    ("served", "flags", "address", "page"),
    [
        ({}, [], "192.0.2.7:7450", "https://192.0.2.7:7451"),
        ({}, ["--address=edge.example:7450"], "edge.example:7450", "https://edge.example:7451"),
        ({}, ["--address=[2001:db8::1]:8443"], "[2001:db8::1]:8443", "https://[2001:db8::1]:8443"),
        ({}, ["--public-url=https://Chat.example/llm/"], "192.0.2.7:7450", "https://chat.example/llm"),
        ({"http": "0.0.0.0:8443", "listen": "[::]:9000"}, [], "192.0.2.7:9000", "https://192.0.2.7:8443"),
        ({"http": "0.0.0.0:8443", "plain_listen": "127.0.0.1:9000"}, [], "192.0.2.7:9000", "https://192.0.2.7:8443"),
        ({"http": "0.0.0.0:8443"}, ["--address=edge.example:7450"], "edge.example:7450", "https://edge.example:8443"),
        ({"http": "127.0.0.1:1", "public_url": "https://chat.example"}, [], "192.0.2.7:7450", "https://chat.example"),
    ],
)
def test_the_code_holds_the_link_and_a_second_pairing_needs_no_flags(pair, tmp_path, served, flags, address, page):
    remember(Credentials(tmp_path), **served)
    for printed in (pair("ann", *flags), pair("bob")):
        url = re.fullmatch(r"edgespec://([\w-]{32})@(.+)\?certificate=[0-9a-f]{64}\n", printed.out)
        assert url[2] == address
        assert scan(printed.err) == f"{page}/#{url[1]}"
        assert f"open {page}/#{url[1]}\n" in printed.err
        assert "--renew" not in printed.err
        assert f"are in {tmp_path}\n" in printed.err


def test_on_a_terminal_the_code_sets_its_own_colours(pair, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    coloured_lines = re.findall(r"\x1b\[97;40m(.*)\x1b\[0m", pair("ann").err)
    assert scan("\n".join(coloured_lines)).startswith("https://192.0.2.7:7451/#")


def test_a_terminal_with_no_block_characters_gets_the_link_alone(pair, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii", "backslashreplace", write_through=True)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        pair("ann")
    assert terminal.buffer.getvalue().splitlines()[1].startswith(b"To chat")


def test_a_daemon_with_no_page_gets_a_code_of_the_devices_url(pair, tmp_path):
    remember(Credentials(tmp_path), listen="0.0.0.0:7450")
    printed = pair("ann")
    assert scan(printed.err) == printed.out.strip()
    assert "--http HOST:PORT" in printed.err


def test_a_certificate_that_clients_would_refuse_is_pointed_out_until_it_is_renewed(pair, tmp_path):
    write_self_signed(tmp_path)
    assert "iPhones" in pair("ann", "--address=localhost:7450").err
    assert "not made for edge.example" in pair("ann", "--address=edge.example:7450").err
    assert "authority.crt" in pair("--renew").err
    assert "--renew" not in pair("ann").err
    assert "already the newest" in pair("--renew").err


def test_an_operators_own_certificate_is_not_renewed_and_the_url_comes_with_advice(pair, tmp_path):
    write_self_signed(tmp_path, "CN=Example Ltd")
    assert "remove the ?" in pair("ann").err
    with pytest.raises(UsageError, match="did not make"):
        pair("--renew")


@pytest.mark.parametrize(
    "name",
    ["jörg@example.org", "ann+phone@example.org", "Seán O'Brien", "王芳", 'a"b\\c = [d]', "../#/%2F", "علی\u200cمحمدی"],
)
def test_a_name_is_any_printable_text(pair, tmp_path, name):
    (endpoint,) = parse_servers(pair(name).out)
    assert Credentials(tmp_path).identify(f"Bearer {endpoint.token}") == name
    assert pair("--list").out == name + "\n"
    pair(name, "--revoke")
    assert pair("--list").out == ""


def test_both_spellings_of_an_accent_are_one_name(pair):
    pair("jo\u0308rg")
    pair("j\u00f6rg")
    assert pair("--list").out == "j\u00f6rg\n"
    pair("jo\u0308rg", "--revoke")


@pytest.mark.parametrize("name", [" ", "a\nb", "\x1b[2J", "a\u202eb", "\udcf6", "\u200d", "x" * 65])
def test_a_name_that_cannot_be_shown_is_refused(pair, name):
    with pytest.raises(UsageError, match="64 printable characters"):
        pair(name)


def test_all_that_pair_prints_works_as_an_api_key(pair, tmp_path):
    printed = pair("ann")
    url = printed.out.strip()
    settings = {"credentials": Credentials(tmp_path), "public_url": "https://chat.example"}
    with serving_http(ScriptedEngine([([], "Paris")]), **settings) as app:
        for key in (url, url.partition("?")[0], scan(printed.err)):
            assert request(app, headers=bearer(key)).status == 200
            assert request(app, headers={"X-Api-Key": key}).status == 200
        for key in (url.replace("://", "://x"), scan(printed.err) + "x"):
            assert request(app, headers=bearer(key)).status == 401


@pytest.mark.parametrize("text", ["http://edge:7450", "HTTP://edge:7450/", "http://edge:7450/v1", " grpc://edge:7450"])
def test_a_server_may_be_written_as_a_base_url(text):
    assert parse_servers(text) == [Endpoint("edge", 7450)]


def test_the_link_is_no_server_and_the_refusal_does_not_show_its_token():
    with pytest.raises(UsageError, match="edgespec:// URL") as caught:
        parse_servers("https://edge:7451/#SECRET")
    assert "SECRET" not in str(caught.value)
