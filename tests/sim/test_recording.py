"""Recorded logits, which stand in for the real models in a run."""

import json

import pytest

from edgespec import sim
from edgespec.core.errors import UsageError
from edgespec.core.sampling import Sampling
from edgespec.sim.prompts import load_prompts
from edgespec.sim.recording import make_scripts, read_recording, save_recording
from tests.conftest import SMALL
from tests.sim.runs import REPOSITORY, column

DRAFTER = SMALL.replace("Q8", "Q4")


@pytest.mark.long
def test_a_recording_predicts_the_real_models_that_it_came_from(one_phone, tmp_path):
    prompts = ["Write a long essay about rivers.", "Explain how a bicycle works.", "Tell a story about a fox."]
    (tmp_path / "prompts.jsonl").write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))
    # The simulator shuffles a file's prompts as it loads them, so record them in that order.
    prompts = [prompt.text for prompt in load_prompts(tmp_path / "prompts.jsonl")]
    save_recording(tmp_path / "recording.npz", list(make_scripts(SMALL, DRAFTER, prompts, Sampling(), 60, 1)), "")
    real_models = {
        "models.kind": "real",
        "models.target": SMALL,
        "models.drafter": DRAFTER,
        "models.temperature": 0,
        "models.prompts": tmp_path / "prompts.jsonl",
    }
    recording = {"models.kind": "recording", "models.recording": tmp_path / "recording.npz"}
    # Off the recorded text, a recording's guesses are not the real ones. Stream mode drafts there too, so a single
    # reply may be off by two steps, depending on its text and thus on the CPU. Several replies even that out.
    for mode, count, duration in (("stream", 3, "5.5s"), ("lockstep", 1, "3.6s")):
        changes = {"duration": duration, "warmup": "0s", "workload.reply_tokens": 60, "mode": mode}
        real = sim.run(one_phone, changes | real_models).replies[:count]
        replayed = sim.run(one_phone, changes | recording).replies[:count]
        assert len(real) == len(replayed) == count
        assert sum(column(real, "accepted")) > 20 * count
        assert sum(column(replayed, "latency_s")) == pytest.approx(sum(column(real, "latency_s")), rel=0.1)


@pytest.mark.parametrize(
    "changes", [{"models.lookup": True}, {"mode": "lockstep"}, {"mode": "lockstep", "rule": "block"}], ids=str
)
def test_the_built_in_recording_has_a_realistic_acceptance_rate(one_phone, changes):
    result = sim.run(one_phone, changes | {"duration": "20s", "models.kind": "recording"})
    assert 0.4 < result.summary["accepted_share"] < 0.8


@pytest.mark.parametrize("end", [0, 3000, -20])
def test_a_truncated_recording_is_refused(tmp_path, end):
    whole = (REPOSITORY / "sim/smollm2.npz").read_bytes()
    (tmp_path / "recording.npz").write_bytes(whole[:end])
    with pytest.raises(UsageError, match="damaged"):
        read_recording(tmp_path / "recording.npz")
