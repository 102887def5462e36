"""Writes surface.json and the generated files of stored/. It runs only in a checkout of release 1; see README.md.

The private modules that it imports are release 1's, so leave their names as they are when today's are renamed.
"""

# isort: skip_file
import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from edgespec import sim
from edgespec.cli.bench.results import ALONE, PEER, TUNING, Case, Results, Run
from edgespec.credentials import Credentials
from edgespec.device.memory import Entry, Memory
from edgespec.sim.wisv.examples import Examples
from tests.models import mock_hub
from tests.release1 import rig, surface
from tests.release1.rig import STORED, command


def make_tokens(scratch):
    for name, token in {"anna": rig.ANNAS_TOKEN, "ben.2": "bens-token-for-tests"}.items():
        with mock.patch("secrets.token_urlsafe", return_value=token):
            Credentials(scratch).issue(name)
    shutil.copy(scratch / "tokens.toml", STORED / "daemon")


def make_memory():
    (path := STORED / "memory.sqlite").unlink(missing_ok=True)
    memory = Memory(path)
    memory.add_documents([Entry("letters.txt", "abcdefghijklm"), Entry("café.txt", "Crème brûlée")])
    memory.add_reply("nopqrstuvwxyz")
    path.chmod(0o644)


def make_benchmark():
    (path := STORED / "bench.jsonl").unlink(missing_ok=True)
    setup = {"version": "0.1.0", "cpu": "a CPU", "target": "owner/large", "drafter": "ngram", "max_tokens": 64}
    results = Results(path, setup | {"quick": True, "prompts": "2 cases, 00000000"})
    for seed, speed in enumerate((10.0, 14.0)):
        case = Case("", seed, 0.7, 64)
        results.add(f"{TUNING}--draft-max 4", case, Run(64, speed))
        results.add(PEER, case, Run(64, speed))
        results.add(ALONE, case, Run(64, 2 * speed))
        results.add("edgespec, stream", case, Run(64, 3 * speed, 48, 6400, 0.32, 1_500_000_000))


def make_simulations(scratch, model):
    folder, pair = STORED / "scenario", ["--target", model, "--drafter", model]
    prompts = folder / "prompts.jsonl"
    command("sim", "record", *pair, "--prompts", prompts, "--max-tokens=12", "--out", folder / "recording.npz")
    with mock.patch("edgespec.cli.bench.profiles.cpu_name", return_value="a CPU"):
        command("bench", "--target", model, "--drafter=none", "--profiles", scratch)
    (folder / "server.toml").write_text((scratch / "server.toml").read_text().replace(f"{scratch}/", ""))
    shutil.rmtree(STORED / "study", ignore_errors=True)
    changes = {"duration": "1s", "warmup": "0s", "users": 1, "seed": 1, "workload.reply_tokens": 20}
    sim.sweep("office-gpu", {"policy": ["joint", "server-only"]}, changes, seeds=1, out=STORED / "study")
    (STORED / "study" / "report.html").unlink()


def make_head(model):
    """The alphabet model answers no question, so the examples are random. A wide gap changes the answer."""

    def collect(pair, questions):
        random = np.random.default_rng(0)
        for question in questions:
            ours, theirs = (random.random((4, size), np.float32) for size in (2 + rig.WIDTH, rig.WIDTH))
            ours[:, 0] += (changed := np.array([0, 1, 0, 1], np.float32))
            yield question, Examples(ours, theirs, changed)

    shutil.rmtree(folder := STORED / "wisv", ignore_errors=True)
    folder.mkdir()
    lines = [json.dumps({"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"}) + "\n" for n in range(5)]
    (folder / "questions.jsonl").write_text("".join(lines))
    with mock.patch("edgespec.sim.wisv.training.collect", collect):
        command("wisv", "train", folder / "questions.jsonl", "--target", model, "--drafter", model, "--out", folder)


def make_cache(scratch):
    """Pulls from a hub on loopback. Each file of weights is then replaced by a word."""
    sizes = {"hidden_size": rig.WIDTH, "intermediate_size": rig.WIDTH, "vocab_size": len(rig.TOKENS)}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    checkpoint = mock_hub.tiny_model(**sizes, **counts, bos_token_id=rig.END_TOKEN, eos_token_id=rig.END_TOKEN)
    tokenizer = checkpoint["tokenizer.json"]
    tokenizer["model"] |= {"vocab": {text: token for token, text in enumerate(rig.TOKENS[:-1])}, "merges": ["1 2"]}
    tokenizer["added_tokens"] = [{"id": rig.END_TOKEN, "content": rig.TOKENS[-1], "special": True}]
    parts = ["m-Q4_0-00001-of-00002.gguf", "m-Q4_0-00002-of-00002.gguf", "m-Q8_0.gguf"]
    repositories = {
        "owner/single": dict.fromkeys(["m-Q6_K.gguf"], b"GGUF"),
        "owner/several": dict.fromkeys(["m-Q4_K_M.gguf", "m-UD-Q5_K_XL.gguf", "m-Q8_0.gguf"], b"GGUF"),
        "owner/split": dict.fromkeys(parts, b"GGUF"),
        "owner/alphabet": mock_hub.encoded(checkpoint),
    }
    names = [*repositories, "owner/several:Q8_0", "owner/several:Q5_K_XL", "onnx:owner/alphabet"]
    cache, pulled = scratch / "cache", {}
    for name in [*names, "qnn:owner/alphabet"]:
        repository = next(each for each in repositories if each in name)
        with mock_hub.running() as hub, mock.patch.object(mock_hub, "REPO", repository):
            hub.files = repositories[repository]
            variables = {"HF_ENDPOINT": hub.address, "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
            path = command("pull", name, EDGESPEC_CACHE=cache, **variables).strip()
        pulled[name] = Path(path).relative_to(cache).as_posix()
    shutil.rmtree(STORED / "export", ignore_errors=True)
    export = cache / pulled["qnn:owner/alphabet"]
    shutil.copytree(export, STORED / "export", ignore=shutil.ignore_patterns("weights.data"))
    files = {
        path.relative_to(cache).as_posix(): "GGUF" if path.suffix == ".gguf" else path.read_text()
        for path in sorted(cache.rglob("*"))
        if path.is_file() and path.parent != export
    }
    write_json(STORED / "cache.json", {"files": files, "pulled": pulled})


def make_chat(site):
    numbers = {"tokens": 4, "accepted": 3, "tokens_per_s": 40, "rtt_s": 0.02, "uplink_bytes": 1500, "energy_j": 2}
    choice = {"delta": {"content": "It is **four**.", "reasoning_content": "Add them."}, "finish_reason": "length"}
    chunk = {"choices": [choice], "edgespec": numbers | {"alone": True, "accepted_text": "It is"}}

    def answer(route):
        if route.request.headers["authorization"] == f"Bearer {rig.ANNAS_TOKEN}":
            route.fulfill(body=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n")
        else:
            route.fulfill(status=401)

    with rig.chat_page(site) as page:
        page.route("**/v1/chat/completions", answer)
        page.on("dialog", lambda dialog: dialog.accept(rig.ANNAS_TOKEN))
        page.get_by_label("Message").fill("Two and two?")
        page.get_by_role("button", name="Send").click()
        while page.evaluate("localStorage.length") < 2:
            page.wait_for_timeout(50)
        write_json(STORED / "browser.json", page.evaluate("({...localStorage})"))


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def write_snapshot(parts):
    """With one fact a line."""
    sections = []
    for part, facts in parts.items():
        lines = [f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(facts.items())]
        sections.append(f' "{part}": {{\n' + ",\n".join(lines) + "\n }")
    surface.SNAPSHOT.write_text("{\n" + ",\n".join(sections) + "\n}\n")


def main(scratch):
    assert subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).startswith("e0212a7")
    model = rig.write_alphabet_model(scratch / "alphabet.gguf")
    make_tokens(scratch)
    make_memory()
    make_benchmark()
    make_simulations(scratch, model)
    make_head(model)
    make_cache(scratch)
    parts = {
        "python": surface.python_api(),
        "commands": surface.commands(),
        "settings": surface.settings(scratch),
        "simulator": surface.simulator(scratch),
        "protocol": surface.protocol(),
    }
    with rig.running_broker() as broker, rig.running_site(scratch / "site", broker) as site:
        parts |= {"http": surface.http(site), "metrics": surface.metrics(site), "mqtt": surface.mqtt(site, broker)}
        make_chat(site)
    write_snapshot(parts)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
