"""Opens the chat page at a phone's size, behind a link with a round trip."""

import asyncio
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import psutil
from playwright.sync_api import Browser, Page, expect, sync_playwright

from benchmarks.serving.streams import LINK
from edgespec.bench.machine import peak_memory_bytes
from edgespec.bench.processes import ServerProcess
from edgespec.wire.link import parse_link
from edgespec.wire.shaper import shaped

TIMEOUT_MS = 300_000


@contextmanager
def running_chromium() -> Iterator[Browser]:
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


def open_page(browser: Browser, server: ServerProcess, *, drafts: bool) -> Page:
    context = browser.new_context(viewport={"width": 390, "height": 844}, is_mobile=True, has_touch=True)
    context.set_default_timeout(TIMEOUT_MS)
    url = behind_link(server.http_url)
    page = context.new_page()
    page.goto(url)
    if drafts:
        page.get_by_role("button", name="Settings").click()
        page.get_by_label("Draft on this device").click()
        page.get_by_role("button", name="Download").click()
        expect(page.locator("#drafter-status")).to_contain_text("ready")
        # The debugger through which the browser is driven keeps a copy of every download in the tab's memory.
        page.close()
        page = context.new_page()
        page.goto(url)
        expect(page.locator("#drafter-status")).to_contain_text("ready")
    return page


def largest_tab_bytes() -> int:
    """Returns the highest peak resident size among the tabs' processes. It counts the code that they share too."""
    children = psutil.Process().children(recursive=True)
    return max(peak_memory_bytes(child.pid) for child in children if "--type=renderer" in " ".join(child.cmdline()))


def behind_link(url: str) -> str:
    """Returns the URL of a relay to `url`, which runs until the process ends."""
    target = urlsplit(url)
    port: Future[int] = Future()

    async def pump(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while data := await source.read(1 << 16):
                sink.write(data)
                await sink.drain()
        sink.close()

    async def relay(from_browser: asyncio.StreamReader, to_browser: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            async with shaped(target.hostname, target.port, parse_link(LINK)) as shaped_socket:
                from_server, to_server = await asyncio.open_connection(sock=shaped_socket)
                await asyncio.gather(pump(from_browser, to_server), pump(from_server, to_browser))

    async def serve() -> None:
        server = await asyncio.start_server(relay, "127.0.0.1", 0)
        port.set_result(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    threading.Thread(target=asyncio.run, args=[serve()], daemon=True).start()
    return f"http://127.0.0.1:{port.result()}"
