"""The page and the API behind HAProxy with TLS, with the configuration that `edgespec sample` prints."""

import signal
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from edgespec.credentials.certificate import make_certificate
from edgespec.credentials.folder import Credentials
from tests.app.raw_http import request
from tests.app.scripted_engine import ScriptedEngine, serving_http
from tests.app.test_service import GATE
from tests.conftest import EDGESPEC, serving
from tests.credentials.qr_code import scan
from tests.page import browsing
from tests.page.browsing import send
from tests.server.fleet import free_address, running

browser = browsing.browser
STEPS = [([], "Paris")]


@pytest.fixture(scope="module")
def proxy_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proxy")
    own = Credentials(folder)
    make_certificate(own, [])
    (folder / "chat.pem").write_text(own.certificate.read_text() + own.key.read_text())
    (folder / "haproxy.cfg").write_bytes(subprocess.check_output([*EDGESPEC, "sample", "haproxy-https.cfg"]))
    return folder


@pytest.fixture
def proxy(proxy_files):
    """Has an `address` from the start, and runs during `with proxy.before(app)`."""
    listen = free_address()

    @contextmanager
    def before(app):
        variables = {"LISTEN": listen, "CERTIFICATE": str(proxy_files / "chat.pem")}
        variables["EDGESPEC"] = app.address.removeprefix("http://")
        with running("haproxy", "-f", proxy_files / "haproxy.cfg", address=listen, **variables):
            yield

    address = "https://" + listen.replace("127.0.0.1", "localhost")
    return SimpleNamespace(address=address, before=before, authority=proxy_files / "authority.crt")


@pytest.fixture
def page(browser):
    with browser.new_page(ignore_https_errors=True) as page:
        yield page


@contextmanager
def empty_site():
    """Yields the origin of a site that answers every request with an error page of its own."""
    with ThreadingHTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.long
def test_a_scanned_link_chats_through_the_proxy_and_text_arrives_before_the_reply_ends(
    proxy, page, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    flags = "--http=127.0.0.1:0", "--public-url", proxy.address, "--policy", GATE, "--max-tokens=20"
    with serving(*flags) as daemon, proxy.before(daemon.http):
        assert request(proxy, certificate=proxy.authority).status == 401
        link = scan(subprocess.run([*EDGESPEC, "pair", "ann"], capture_output=True, text=True, check=True).stderr)
        page.goto(link)
        expect(page).to_have_url(proxy.address + "/")
        send(page, "Hello")
        assert daemon.stdout.readline() == "waiting\n"
        expect(page.locator(".assistant .text")).not_to_be_empty()
        expect(page.get_by_role("button", name="Stop")).to_be_visible()
        daemon.send_signal(signal.SIGUSR1)
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        expect(page.get_by_role("alert")).to_be_hidden()


def test_a_page_that_the_guard_refuses_says_which_flag_it_needs(proxy, page):
    with serving_http(ScriptedEngine(STEPS)) as app, proxy.before(app):
        page.goto(proxy.address)
        expect(page.get_by_role("alert")).to_contain_text("--public-url")
        expect(page.get_by_role("alert")).to_contain_text(proxy.address)
        expect(page.get_by_role("button", name="Send")).to_be_disabled()


@pytest.mark.parametrize(("hosts", "status"), [((), 403), (("chat.example.org",), 200)])
def test_a_host_name_passes_the_proxy_only_if_it_is_allowed(proxy, hosts, status):
    with serving_http(ScriptedEngine(STEPS), allowed_hosts=hosts) as app, proxy.before(app):
        response = request(proxy, headers={"Host": "chat.example.org"}, certificate=proxy.authority)
        assert (response.status, b"--allow-host" in response.read()) == (status, status == 403)


def test_another_sites_page_streams_through_the_proxy_only_if_its_origin_is_allowed(proxy, page, tmp_path):
    fetch = """async ([url, token]) => {
        const headers = { authorization: `Bearer ${token}`, "content-type": "application/json" };
        const body = JSON.stringify({ messages: [{ role: "user", content: "Hello" }], stream: true });
        return fetch(url, { method: "POST", headers, body }).then((response) => response.text(), String);
    }"""

    def fetch_from(origin, token):
        page.goto(origin)
        return page.evaluate(fetch, [proxy.address + "/v1/chat/completions", token])

    credentials = Credentials(tmp_path)
    token = credentials.issue("ann")
    with empty_site() as allowed, empty_site() as other:
        settings = {"credentials": credentials, "public_url": proxy.address, "allowed_origins": (allowed,)}
        with serving_http(ScriptedEngine(STEPS), **settings) as app, proxy.before(app):
            assert "Paris" in fetch_from(allowed, token)
            assert "token is missing" in fetch_from(allowed, "wrong")
            assert fetch_from(other, token).startswith("TypeError")
