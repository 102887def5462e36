"""Runs edgespec through its public surface alone, so that this works on release 1 and on every later one."""

import io
import logging
import os
import shutil
import signal
import socket
import string
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import gguf
import numpy as np
import pytest

from edgespec.cli import main

STORED = Path(__file__).with_name("stored")
# stored/daemon/tokens.toml has its digest under the name "anna". It opens nothing but these tests' daemon.
ANNAS_TOKEN = "annas-token-for-tests"
WIDTH = 32
END_TOKEN = 257
# GPT-2's alphabet, in which token n is byte n, then one merged token and the end of a reply.
_STAND_INS = iter(range(256, 512))
_BYTES = [chr(byte if 32 < byte < 127 or (byte > 160 and byte != 173) else next(_STAND_INS)) for byte in range(256)]
TOKENS = [*_BYTES, "12", "<end>"]


class Outcome(NamedTuple):
    status: int
    output: str
    errors: str


class Site(NamedTuple):
    """Where a daemon and its app backend answer."""

    server: str
    metrics: str
    app: str


def environment(**variables):
    """This process's environment, without the user's own settings for edgespec."""
    kept = {name: text for name, text in os.environ.items() if not name.startswith("EDGESPEC_")}
    if "EDGESPEC_CACHE" in os.environ:
        kept["EDGESPEC_CACHE"] = os.environ["EDGESPEC_CACHE"]
    return kept | {"HF_HUB_OFFLINE": "1"} | {name: str(value) for name, value in variables.items()}


def attempt(*arguments, **variables):
    """Runs the `edgespec` command in this process, with these environment variables."""
    output, errors, status = io.StringIO(), io.StringIO(), 0
    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        stack.enter_context(mock.patch.object(sys, "argv", ["edgespec", *map(str, arguments)]))
        stack.enter_context(mock.patch.dict(os.environ, environment(**variables), clear=True))
        stack.enter_context(mock.patch("logging.basicConfig"))
        # `top` switches the log off for good, which would silence it for the later tests of this process.
        stack.enter_context(mock.patch.object(logging.getLogger("edgespec"), "disabled", False))
        stack.enter_context(redirect_stdout(output))
        stack.enter_context(redirect_stderr(errors))
        try:
            main()
        except SystemExit as ending:
            status = ending.code or 0
    return Outcome(status, output.getvalue(), errors.getvalue())


def command(*arguments, **variables):
    """What a command that must succeed prints."""
    outcome = attempt(*arguments, **variables)
    assert outcome.status == 0, outcome.errors
    return outcome.output


def alphabet_tables():
    """The embedding and the output layer of a model that follows each letter with the next, and all else with "a"."""
    embedding = np.zeros((len(TOKENS), WIDTH), np.float32)
    output = np.zeros_like(embedding)
    for token, text in enumerate(TOKENS):
        place = string.ascii_lowercase.find(text)
        embedding[token, place % 26] = 1
        if place >= 0:
            output[token, (place - 1) % 26] = 4
    return embedding, output


def write_alphabet_model(path):
    """Its bytes must never change, since the stored head and examples name it by its fingerprint."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(TOKENS)
    writer.add_token_types([gguf.TokenType.NORMAL] * END_TOKEN + [gguf.TokenType.CONTROL])
    writer.add_token_merges(["1 2"])
    writer.add_bos_token_id(END_TOKEN)
    writer.add_eos_token_id(END_TOKEN)
    writer.add_add_bos_token(False)
    writer.add_chat_template("{{ messages[-1].content }}")
    embedding, output = alphabet_tables()
    writer.add_tensor("token_embd.weight", embedding)
    writer.add_tensor("output.weight", output)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros((WIDTH, WIDTH), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def find_program(*names):
    """Skips the test if none of them is installed, but fails in CI."""
    for name in names:
        if found := shutil.which(name, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin"):
            return found
    assert not os.environ.get("CI"), f"{names[0]} is not installed"
    pytest.skip(f"{names[0]} is not installed")


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


@contextmanager
def running_broker():
    """Yields the address of a mosquitto on loopback."""
    address = free_address()
    host, port = address.split(":")
    with subprocess.Popen([find_program("mosquitto"), "-p", port], stderr=subprocess.DEVNULL) as process:
        try:
            while True:
                assert process.poll() is None
                with suppress(OSError), socket.create_connection((host, port)):
                    break
                time.sleep(0.02)
            yield address
        finally:
            process.kill()


@contextmanager
def listening(*arguments, **variables):
    """Yields the address that a command says it listens on."""
    line = [sys.executable, "-m", "edgespec", *map(str, arguments)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, env=environment(**variables)) as process:
        try:
            ready = process.stdout.readline()
            assert ready.startswith("listening on "), f"`edgespec {arguments[0]}` did not start"
            yield ready.split()[-1]
        finally:
            process.kill()


@contextmanager
def running_site(folder, broker):
    """A daemon on the files of stored/daemon, and an app backend that has Anna's token."""
    shutil.copytree(STORED / "daemon", folder, dirs_exist_ok=True)
    shutil.copy(STORED / "wisv" / "head.json", folder)
    write_alphabet_model(folder / "alphabet.gguf")
    pairing = command("pair", "newcomer", "--address=127.0.0.1:1", "--credentials", folder)
    certificate = pairing.strip().partition("?")[2]
    metrics = free_address()
    variables = {"EDGESPEC_METRICS": metrics, "EDGESPEC_BROKER": f"mqtt://{broker}" if broker else ""}
    with listening("serve", "--config", folder / "edgespec.toml", **variables) as address:
        server = f"edgespec://{ANNAS_TOKEN}@{address}?{certificate}"
        with listening("app", "--listen=127.0.0.1:0", EDGESPEC_SERVER=server) as app:
            yield Site(server, f"http://{metrics}", app)


@contextmanager
def chat_page(site):
    from playwright.sync_api import sync_playwright

    chromium = find_program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.goto(site.app)
        yield page
