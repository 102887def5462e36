"""What users stored with release 1 opens whole. Expected values come from the files, read here with plain parsers."""

import csv
import json
import shutil
import tomllib

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect

import edgespec
from edgespec import sim
from tests.release1 import private, rig
from tests.release1.rig import command

CACHE = json.loads((rig.STORED / "cache.json").read_text())
# A policy that writes down what it first sees of the two profiles.
PROBE = """
import json
from pathlib import Path

from edgespec.schedulers import Plan


class Probe:
    def plan(self, state, observations):
        (device,) = observations.devices.values()
        seen = {name: getattr(device, name) for name in ("context", "base_w", "drafting_w", "bit_j")}
        seen["steps_s"] = {rows: float(observations.step_s(rows)) for rows in range(1, 129)}
        Path(__file__).with_suffix(".json").write_text(json.dumps(seen))
        return state, {id_: Plan(1) for id_ in observations.devices}
"""


@pytest.fixture
def stored(tmp_path):
    """A copy, since a later release may rewrite what it opens."""
    return shutil.copytree(rig.STORED, tmp_path / "stored")


def assert_holds(whole, part):
    """`whole` has all of `part`, and its tables may have more keys."""
    if isinstance(part, dict):
        for key, value in part.items():
            assert_holds(whole[key], value)
    elif isinstance(part, list):
        for ours, theirs in zip(whole, part, strict=True):
            assert_holds(ours, theirs)
    else:
        assert whole == part


def seconds(text):
    for unit, scale in {"us": 1e-6, "ms": 1e-3, "s": 1}.items():
        if text.endswith(unit):
            return float(text.removesuffix(unit)) * scale
    raise ValueError(text)


def finished(site, prompt, options=None, **settings):
    with edgespec.connect(site.server, **options or {}) as client:
        reply = client.generate(prompt, temperature=0, server_lookup=False, **settings)
        list(reply)
    return reply.totals


def test_a_study_opens_with_every_run_and_row(stored):
    index = json.loads((stored / "study/study.json").read_text())
    study = sim.load(stored / "study")
    assert study.name == "office-gpu"
    assert [(run.case, run.seed) for run in study.runs] == [({"policy": "joint"}, 1), ({"policy": "server-only"}, 1)]
    for run, entry in zip(study.runs, index["runs"], strict=True):
        saved = json.loads((rig.STORED / f"study/runs/{entry['digest']}.json").read_text())
        assert_holds({name: getattr(run.result, name) for name in saved}, saved)


@pytest.mark.parametrize("table", ["runs", "devices", "replies", "timeline"])
def test_a_studys_table_is_the_one_that_release_1_wrote(stored, table):
    written = list(csv.DictReader((stored / f"study/{table}.csv").read_text().splitlines()))
    rows = sim.load(stored / "study").table(table)
    assert written
    assert_holds([{key: "" if cell is None else str(cell) for key, cell in row.items()} for row in rows], written)


def test_a_resolved_scenario_runs_with_every_value(stored):
    path = stored / "study/resolved.toml"
    assert_holds(sim.run(path).scenario, tomllib.loads(path.read_text()))


def test_a_scenario_reads_the_traces_and_tables_beside_it(stored):
    result = sim.run(stored / "scenario/traced.toml")
    walker, rider = result.devices
    assert [(reply["asked_s"], reply["tokens"]) for reply in result.replies] == [(0, 5), (0.5, 9)]
    assert (walker["group"], walker["snr_db"], walker["budget_w"]) == ("walker", 17, 3)
    assert rider["group"] == "rider"
    assert_holds(result.scenario["cell"], {"shadowing": "4dB", "shadowing_distance": "10m", "k_factor": "7dB"})


def test_a_recording_replays_under_a_policy_file(stored):
    result = sim.run(stored / "scenario/recorded.toml")
    replies = [reply for reply in result.replies if reply["latency_s"]]
    assert len(replies) >= 2
    # The model drafted for itself, so a reply is its first token, and then rounds of 3 + 1, 3 + 1 and 2 + 1.
    assert {(reply["tokens"], reply["accepted"]) for reply in replies} == {(12, 8)}
    assert result.scenario["mode"] == "lockstep"
    assert result.scenario["policies"]["policy"] == {"length": 3, "barrier": "5ms"}


def test_profiles_give_their_times_and_powers(stored):
    (stored / "probe.py").write_text(PROBE)
    result = sim.run(stored / "scenario/recorded.toml", {"policy": stored / "probe.py"})
    seen = json.loads((stored / "probe.json").read_text())
    server = tomllib.loads((stored / "scenario/server.toml").read_text())
    for rows, step in server["steps"].items():
        reading_s = seen["context"] * (seconds(server["per_reply"]) + int(rows) * seconds(server["per_row"]))
        assert seen["steps_s"][rows] == pytest.approx(seconds(step) + reading_s)
    assert result.devices[0]["pass_s"] == 0.007
    # An LTE radio draws 1.288 W, and 438 mJ for a megabit.
    assert [seen["base_w"], seen["drafting_w"], seen["bit_j"]] == pytest.approx([0.5 + 1.288, 4, 438e-9], rel=1e-3)


def test_benchmark_runs_open_and_give_their_table(stored):
    setup, *lines = map(json.loads, (stored / "bench.jsonl").read_text().splitlines())
    del setup["format"]
    runs = private.BenchmarkRuns(stored / "bench.jsonl", setup)
    for line in lines:
        run = runs.rows[line.pop("row")][line.pop("seed"), line.pop("temperature")]
        assert {name: getattr(run, name) for name in line} == line
    table = private.benchmark_table(runs)
    assert "| edgespec, stream | 36.0 (33.0 to 39.0) | 3.00x | 1.50x | 75% | 100 B | 5.0 ms | 1.50 GB |" in table
    assert "--draft-max 4" in table


def test_a_head_opens_with_every_weight(stored):
    saved = json.loads((stored / "wisv/head.json").read_text())
    head = private.read_head(stored / "wisv/head.json")
    for name in ("target_weights", "drafter_weights", "quantiles", "questions"):
        assert list(getattr(head, name)) == saved[name]
    assert head.target.hex() == saved["target"]


def test_training_resumes_from_stored_examples(stored):
    folder, model = stored / "wisv", rig.write_alphabet_model(stored / "alphabet.gguf")
    (folder / "head.json").unlink()
    printed = command(
        "wisv", "train", folder / "questions.jsonl", "--target", model, "--drafter", model, "--out", folder
    )
    assert "5 questions gave 20 model-labelled examples; 10 changed the answer" in printed
    then, now = (private.read_head(each / "wisv/head.json") for each in (rig.STORED, stored))
    assert (now.target, now.questions) == (then.target, then.questions)
    assert now.target_weights == pytest.approx(then.target_weights, rel=0.05, abs=1e-3)


def test_a_daemon_follows_its_configuration_and_takes_a_stored_token(site):
    """That it started at all shows that the stored head still fits the model."""
    totals = finished(site, "a")
    assert totals.model == "alphabet.gguf"
    # The stored template adds " m".
    assert totals.text.startswith("nopqrstuvwxyzabc")
    assert totals.prompt_tokens + len(totals.tokens) == 400
    assert finished(site, "a", mode="lockstep", rule="margin", max_tokens=2).text == "no"


def test_a_token_that_is_not_stored_is_refused(site):
    stranger = site._replace(server=site.server.replace(rig.ANNAS_TOKEN, "another"))
    with pytest.raises(edgespec.EdgespecError, match="token"):
        finished(stranger, "a")


@pytest.mark.parametrize(("variable", "named"), [("EDGESPEC_CREDENTIALS", "edgespec"), ("XDG_CONFIG_HOME", ".")])
def test_credentials_are_found_where_they_were_kept(stored, variable, named):
    (stored / "daemon").rename(stored / "edgespec")
    assert command("pair", "--list", **{variable: stored / named}).split() == ["anna", "ben.2"]


def test_a_memory_lists_its_documents_and_replies(stored):
    lines = [" ".join(line.split()) for line in command("memory", stored / "memory.sqlite").splitlines()]
    assert lines[:2] == ["13 letters.txt", "15 café.txt"]
    assert lines[2].startswith("documents: 2, with 28 of")
    assert lines[3].startswith("replies: 1, with 13 of")


@pytest.mark.parametrize("prompt", ["abc", "nop"], ids=["document", "reply"])
def test_lookup_drafts_from_a_memorys_text(site, stored, prompt):
    settings = {"raw": True, "mode": "lockstep", "max_tokens": 9}
    assert finished(site, prompt, **settings).accepted == 0
    # After the first token, each of two rounds has three drafted tokens and one of the target's.
    assert finished(site, prompt, {"memory": stored / "memory.sqlite"}, **settings).accepted == 6


@pytest.fixture
def cache(tmp_path):
    """Release 1's model cache. Only the export can be run: the GGUF files are stand-ins."""
    folder = tmp_path / "edgespec"
    for name, text in CACHE["files"].items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    write_export_weights(shutil.copytree(rig.STORED / "export", folder / CACHE["pulled"]["qnn:owner/alphabet"]))
    return folder


def write_export_weights(folder):
    """Puts the alphabet model where the stored graph looks for weights. There, weight = scale * (code - 128)."""
    embedding, output = rig.alphabet_tables()
    tables = {"model.embed_tokens.weight.rows": embedding, "lm_head.weight": output}
    with (folder / "weights.data").open("wb") as file:
        for tensor in onnx.load(folder / "tree.onnx", load_external_data=False).graph.initializer:
            if place := {entry.key: entry.value for entry in tensor.external_data}:
                file.seek(int(place["offset"]))
                if tensor.data_type == onnx.TensorProto.UINT8:
                    weights = tables.get(tensor.name, np.zeros(tensor.dims))
                    file.write((weights + 128).astype(np.uint8).tobytes())
                else:
                    file.write(np.ones(tensor.dims, np.float32).tobytes())


@pytest.mark.parametrize(("model", "path"), CACHE["pulled"].items(), ids=list(CACHE["pulled"]))
def test_a_cached_model_is_found_without_the_network(cache, model, path):
    assert command("pull", model, EDGESPEC_CACHE=cache).strip() == str(cache / path)


def test_the_cache_is_found_in_its_default_place(cache):
    found = command("pull", "owner/single", EDGESPEC_CACHE="", XDG_CACHE_HOME=cache.parent)
    assert found.strip() == str(cache / "models/owner/single/Q6_K.gguf")


def test_an_onnx_export_drafts_the_right_tokens(site, cache, monkeypatch):
    monkeypatch.setenv("EDGESPEC_CACHE", str(cache))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    totals = finished(site, "a", {"drafter": "onnx:owner/alphabet"}, raw=True, mode="lockstep", max_tokens=21)
    assert totals.text == "bcdefghijklmnopqrstuv"
    # On a busy machine the device may sit a round out.
    assert totals.accepted >= 3


def test_the_chat_page_shows_a_saved_chat_and_sends_the_saved_token(site):
    storage = json.loads((rig.STORED / "browser.json").read_text())
    with rig.chat_page(site) as page:
        page.evaluate("storage => void Object.assign(localStorage, storage)", storage)
        page.reload()
        page.get_by_role("button", name="Chats").click()
        page.get_by_role("button", name="Two and two?").click()
        for text in ("It is four.", "Add them.", "small model alone", "filled the model's context"):
            expect(page.locator("article.assistant")).to_contain_text(text)
        page.get_by_role("switch").check()
        expect(page.locator(".text mark")).to_have_text("It is")
        for figure in ("40.0 tokens/s", "75% drafted", "20 ms", "1.5 kB", "2.0 J"):
            expect(page.locator("article.assistant")).to_contain_text(figure)
        page.get_by_label("Message").fill("Sure?")
        with page.expect_request("**/page/replies/*") as sent:
            page.get_by_role("button", name="Send").click()
        assert sent.value.headers["authorization"] == f"Bearer {rig.ANNAS_TOKEN}"
        history = [message["content"] for message in sent.value.post_data_json["messages"]]
        assert history == ["Two and two?", "It is **four**.", "Sure?"]
