"""A mock Hugging Face hub on loopback, which can inject faults, and a tiny random Llama checkpoint to put on it."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

REPO = "owner/tiny"


class MockHub(ThreadingHTTPServer):
    """Serves `files` as REPO. Each download of a GGUF or safetensors file takes the next of `faults`, if any is left.

    A fault is an HTTP status to answer with, or one of:
    - "cut": the connection closes halfway.
    - "stall": the response pauses halfway, until `released` is set.
    - "corrupt": one bit is flipped.
    - "whole": the Range header is ignored.

    With a `token`, the repository is gated: anyone may list it, and only that token may download.
    Any request with the `expired` token is refused. Each request takes the next of `refusals`: a status and headers.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {}
        self.faults = []
        self.revision = "a" * 40
        self.login_page = False
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.token = None
        self.expired = None
        self.refusals = []
        self.storage = ""  # Where downloads are redirected to, if not to this server.
        self.next_pages = ""  # The same, for the later pages of a listing.
        self.requests = []  # (path, Authorization header)
        self.downloads = []  # (name, first byte)
        self.released = threading.Event()  # Ends a stall.


@contextmanager
def running():
    with MockHub() as hub:
        thread = threading.Thread(target=hub.serve_forever, args=[0.005])
        thread.start()
        try:
            yield hub
        finally:
            hub.released.set()
            hub.shutdown()
            thread.join()


@contextmanager
def serving(monkeypatch, cache):
    """Points this process and its children at a new hub and at the folder `cache`, with no token."""
    with running() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.address)
        monkeypatch.setenv("EDGESPEC_CACHE", str(cache))
        monkeypatch.setenv("HF_HOME", str(cache / "no-login"))
        for name in ("HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("edgespec.hub.api._RETRY_DELAY_S", 0)
        yield hub


def _is_in_lfs(name):
    return name.endswith((".gguf", ".safetensors"))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        url = urlsplit(self.path)
        folder, _, name = unquote(url.path).partition(f"/{hub.revision}/")
        login = self.headers.get("Authorization")
        hub.requests.append((url.path, login))
        with suppress(ConnectionError):
            if hub.login_page:
                self._answer(200, b"<html>Sign in to use this network</html>")
            elif hub.refusals:
                status, headers = hub.refusals.pop(0)
                self._answer(status, b"", **headers)
            elif login == f"Bearer {hub.expired}":
                self._answer(401, b"", **{"X-Error-Message": "Invalid credentials in Authorization header"})
            elif url.path == f"/api/models/{REPO}/revision/main":
                self._answer(200, json.dumps({"sha": hub.revision}).encode())
            elif url.path == f"/api/models/{REPO}/tree/{hub.revision}":
                self._list(url.path, int(parse_qs(url.query).get("cursor", [0])[0]))
            elif folder == f"/{REPO}/resolve" and hub.token and login != f"Bearer {hub.token}":
                refusal = {"X-Error-Code": "GatedRepo", "X-Error-Message": f"No access for {login}"}
                self._answer(403 if login else 401, b"", **refusal)
            elif folder == f"/{REPO}/resolve":
                self._answer(302, b"", Location=hub.storage + self.path.replace(f"/{REPO}/resolve", "/storage"))
            elif folder == "/storage":
                self._send(name)
            else:
                self._answer(401, b"")

    def _list(self, path, cursor):
        entries = [{"type": "directory", "path": "onnx", "size": 0, "oid": "0" * 40}]
        for name, data in self.server.files.items():
            git_id = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
            entries.append({"type": "file", "path": name, "size": len(data), "oid": git_id})
            if _is_in_lfs(name):
                entries[-1] |= {"oid": "0" * 40, "lfs": {"oid": hashlib.sha256(data).hexdigest()}}
        following = f"{self.server.next_pages}{path}?cursor={cursor + 3}"
        more = {"Link": f'<{following}>; rel="next"'} if entries[cursor + 3 :] else {}
        self._answer(200, json.dumps(entries[cursor : cursor + 3]).encode(), **more)

    def _send(self, name):
        hub = self.server
        fault = hub.faults.pop(0) if hub.faults and _is_in_lfs(name) else None
        first = 0 if fault == "whole" else int(self.headers.get("Range", "bytes=0-")[6:-1])
        hub.downloads.append((name, first))
        if isinstance(fault, int):
            return self._answer(fault, b"")
        data = hub.files[name][first:]
        if fault == "corrupt":
            data = data[:-1] + bytes([data[-1] ^ 1])
        self._begin(206 if first else 200, len(data))
        self.wfile.write(data[: len(data) // 2])
        if fault == "stall":
            hub.released.wait()
        if fault != "cut":
            self.wfile.write(data[len(data) // 2 :])

    def _answer(self, status, body, **headers):
        self._begin(status, len(body), **headers)
        self.wfile.write(body)

    def _begin(self, status, size_bytes, **headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": size_bytes}).items():
            self.send_header(key, value)
        self.end_headers()

    def log_message(self, *_):
        pass


def tiny_model(**changes):
    """Returns a checkpoint's files by name, as plain data for a test to edit. `changes` go into config.json."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "vocab_size": 272,
        "rope_theta": 50.0,
        "rms_norm_eps": 0.05,
        "tie_word_embeddings": False,
        "bos_token_id": 259,
        "eos_token_id": 260,
    } | changes
    # Token n is byte n. Byte-level BPE spells a printable byte as itself, and any other as a character from 256 up.
    stand_ins = iter(range(256, 512))
    letters = [chr(b if 32 < b < 127 or (b > 160 and b != 173) else next(stand_ins)) for b in range(256)]
    tokenizer = {
        "model": {
            "type": "BPE",
            "vocab": {text: token for token, text in enumerate([*letters, "12", "123", "1234"])},
            "merges": ["1 2", "12 3", "123 4"],
        },
        "added_tokens": [
            {"id": 259 + n, "content": text, "special": True} for n, text in enumerate(["<a>", "<z>", "<y>", "<x>"])
        ],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
    }
    return {
        "config.json": config,
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"chat_template": "{{ messages[0].content }}"},
        "model.safetensors": _random_weights(config),
    }


def _random_weights(config):
    hidden_size = config["hidden_size"]
    intermediate_size = config["intermediate_size"]
    vocabulary = config["vocab_size"]
    head_size = config.get("head_dim") or hidden_size // config["num_attention_heads"]
    queries = config["num_attention_heads"] * head_size
    keys = config["num_key_value_heads"] * head_size
    shapes = {"model.embed_tokens": (vocabulary, hidden_size), "model.norm": (hidden_size,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (vocabulary, hidden_size)
    for layer in range(config["num_hidden_layers"]):
        for name, shape in {
            "input_layernorm": (hidden_size,),
            "post_attention_layernorm": (hidden_size,),
            "self_attn.q_proj": (queries, hidden_size),
            "self_attn.k_proj": (keys, hidden_size),
            "self_attn.v_proj": (keys, hidden_size),
            "self_attn.o_proj": (hidden_size, queries),
            "mlp.gate_proj": (intermediate_size, hidden_size),
            "mlp.up_proj": (intermediate_size, hidden_size),
            "mlp.down_proj": (hidden_size, intermediate_size),
        }.items():
            shapes[f"model.layers.{layer}.{name}"] = shape
    rng = np.random.default_rng(0)
    weights = {}
    for name, shape in shapes.items():
        is_norm = len(shape) == 1
        values = rng.normal(1 if is_norm else 0, 0.15, shape)
        # Multiples of 1/128 below 2 are exact in bfloat16 and in float16.
        weights[f"{name}.weight"] = (np.round(values * 128) / 128).astype(np.float32)
    return weights


def safetensors(weights, stored="BF16"):
    index = {"__metadata__": {"format": "pt"}}
    data = b""
    for name, values in weights.items():
        raw = values.astype("<f2" if stored == "F16" else "<f4")
        raw = (raw.view("<u2")[..., 1::2] if stored == "BF16" else raw).tobytes()
        index[name] = {"dtype": stored, "shape": values.shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    header = json.dumps(index).encode()
    return len(header).to_bytes(8, "little") + header + data


def encoded(model):
    """Returns the bytes of each file of a checkpoint that `tiny_model` gave."""
    files = {}
    for name, content in model.items():
        if not isinstance(content, bytes):
            content = safetensors(content) if name.endswith(".safetensors") else json.dumps(content).encode()
        files[name] = content
    return files


def save(model, folder):
    for name, data in encoded(model).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder
