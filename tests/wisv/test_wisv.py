"""Training and testing a head. The real commands run under `make test-long`."""

import json
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

import edgespec
from edgespec import UsageError, sim
from edgespec.core.sampling import Sampling
from edgespec.hub.pull import pull
from edgespec.models.drafter import DecoderDrafter
from edgespec.server.head_file import save_head
from edgespec.server.startup import fingerprint
from edgespec.sim.experiment import prepare
from edgespec.sim.model_pair import ModelPair
from edgespec.sim.scenario import load_scenario
from edgespec.verifier.lossy import Head
from edgespec.wisv import evaluation, examples
from edgespec.wisv.evaluation import paired_interval
from edgespec.wisv.questions import Question, last_number, read_questions
from edgespec.wisv.remembered import RememberedDrafter, RememberedTarget
from edgespec.wisv.training import fit
from tests.conftest import EDGESPEC, SMALL, serving
from tests.fakes import Hashing, World, guesser, plain, request

ROUGH = SMALL.replace("Q8_0", "Q4_0")


def lenient_head(path):
    save_head(path, Head(np.zeros(578), np.zeros(576), np.ones(2), fingerprint(pull(SMALL, ""))))
    return path


@pytest.mark.parametrize(
    ("text", "number"),
    [("so <<3*4=12>>\n#### 1,200", 1200), ("It is $3.50.", 3.5), ("9-4", 4), ("x = -4", -4), ("none", None)],
)
def test_a_reply_s_answer_is_its_last_number(text, number):
    assert last_number(text) == number


def test_questions_are_read_once_and_a_bad_line_is_named(tmp_path):
    (path := tmp_path / "q.jsonl").write_text('{"question": "1 + 1?", "answer": 2}\r\n\r\n' * 2, "utf-8-sig")
    assert read_questions(path) == [Question("1 + 1?", 2)]
    path.write_text('\n{"question": "Why?", "answer": "because"}')
    with pytest.raises(UsageError, match="line 2"):
        read_questions(path)


def test_the_paired_interval_covers_the_true_difference():
    rng = np.random.default_rng(0)
    draws = rng.choice(4, (2000, 100), p=[0.4, 0.4, 0.15, 0.05])
    intervals = np.array([paired_interval(np.isin(each, (1, 3)), np.isin(each, (1, 2))) for each in draws])
    assert ((intervals[:, 0] < -0.1) & (intervals[:, 1] > -0.1)).mean() == pytest.approx(0.95, abs=0.02)


def test_a_fitted_head_finds_a_planted_signal_and_passes_its_share():
    def question(rng):
        ours, theirs = rng.normal(5, 2, (30, 12)), rng.normal(-3, 9, (30, 8))
        return examples.Examples(ours, theirs, (ours[:, 7] - 5) / 2 - (theirs[:, 2] + 3) / 9 > rng.normal(0, 0.3, 30))

    rng = np.random.default_rng(0)
    made, fresh = fit([question(rng) for _ in range(40)], b"", ()), [question(rng) for _ in range(40)]
    assert made.head_auc > 0.95 > 0.6 > made.margin_auc
    rows = [row for each in fresh for row in zip(*each, strict=True)]
    for hardship, share in (0, 0.1), (0.5, 0.35):
        passed = [changed for ours, theirs, changed in rows if made.head.passes(ours, theirs, hardship)]
        assert len(passed) / len(rows) == pytest.approx(share, abs=0.08)
        assert np.mean(passed) < 0.1
    with pytest.raises(UsageError, match="more questions"):
        fit(fresh[:4], b"", ())


@pytest.mark.parametrize("mode", ["stream", "lockstep"])
def test_remembered_models_give_the_same_replies_and_compute_them_once(mode):
    world, asked = World(), request(mode=mode, rule="coupled")
    large = RememberedDrafter(DecoderDrafter(Hashing(), 2048))
    world.target = RememberedTarget(large, 16)
    assert world.reply(asked, guesser()).tokens == plain(Hashing(), asked)
    known = len(large.known)
    assert world.reply(replace(asked, mode="stream"), None).tokens == plain(Hashing(), asked)
    assert len(large.known) == known


def test_the_scenario_relaxes_more_on_its_poor_link_and_gains_by_it():
    exact, asked, full = (
        sim.run("wisv", {"rule": rule, "duration": "30s"}) for rule in ("coupled", "wisv", "wisv-full")
    )
    good, poor = (each["relaxed"] / each["tokens"] for each in asked.devices)
    assert exact.summary["relaxed_share"] == 0 < 1.5 * good < poor
    assert full.summary["uplink_bytes_per_token"] > 2 * asked.summary["uplink_bytes_per_token"]
    assert sim.run("wisv", {"mode": "stream", "duration": "5s"}).summary["relaxed_share"] == 0


def test_saved_outcomes_are_resumed_until_the_code_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "Pair", Mock(return_value=Mock(prompts=[(1,)])))
    monkeypatch.setattr(evaluation, "_Source", Mock())

    def tokens(code, now):
        monkeypatch.setattr("edgespec.sim.experiment._code", lambda: code)
        monkeypatch.setattr(evaluation, "_reply", lambda *_: evaluation.Outcome(now, 1, 0, 1.0, 0, True))
        experiment, head = prepare(load_scenario("wisv", {})), Head(*np.zeros((3, 2)))
        return evaluation.evaluate(experiment, head, [Question("1 + 1?", 2)], tmp_path, 1)[0]["good"]["wisv"].tokens

    assert [tokens(b"old", 1), tokens(b"old", 2), tokens(b"new", 3)] == [1, 1, 3]


def test_a_daemon_relaxes_only_for_those_who_ask(tmp_path):
    settings = {"seed": 1, "temperature": 0, "max_tokens": 24, "mode": "lockstep"}
    flags = "--policy=fixed", "--lossy", "--wisv-head", lenient_head(tmp_path / "head.json")
    with serving(*flags) as daemon, edgespec.connect(daemon.address, drafter=ROUGH) as client:
        replies = [
            client.generate("Tell me a story.", rule=rule, **settings) for rule in ("coupled", "wisv", "wisv-full")
        ]
        exact, asked, full = (list(each) and each.totals for each in replies)
    assert exact.relaxed == 0 < asked.relaxed == full.relaxed
    assert exact.tokens != asked.tokens == full.tokens
    assert exact.uplink_bytes < 1152 * asked.relaxed < asked.uplink_bytes < full.uplink_bytes


@pytest.mark.long
def test_labels_are_those_of_plain_decoding_with_the_token_put_in(monkeypatch):
    monkeypatch.setattr(examples, "MAX_TOKENS", 48)
    question = Question("A farm has 17 hens and sells 5. Each of the rest lays 3 eggs. How many eggs is that?", 0)
    with ExitStack() as stack:
        pair = ModelPair(stack, SMALL, ROUGH, [question.prompt], 64, 1)
        pair.target.resize(256)
        pair.drafter.resize(256)
        (prompt,), ends = pair.prompts, pair.vocabulary.ends

        def written(model, start, count):
            return plain(model, replace(request(prompt=[*prompt, *start], max_tokens=count), sampling=Sampling()), ends)

        def answer(tokens):
            return last_number(b"".join(pair.vocabulary.pieces[each] for each in tokens).decode())

        reply, expected = written(pair.target, [], 48), []
        for place, token in enumerate(reply):
            (guess,) = written(pair.drafter, reply[:place], 1)
            if guess != token and not {guess, token} & ends:
                start = [*reply[:place], guess]
                expected.append(answer(start + written(pair.target, start, max(1, 47 - place))[: 47 - place]))
        ((_, made),) = examples.collect(pair, [question._replace(answer=answer(reply))])
    assert expected
    assert sorted(made.changed) == sorted(each != answer(reply) for each in expected)


@pytest.mark.long
def test_the_test_command_compares_rules_on_other_questions_and_resumes(tmp_path):
    lenient_head(tmp_path / "head.json")
    (path := tmp_path / "q.jsonl").write_text(json.dumps({"question": "What is 2 + 2?", "answer": 4}))
    command = [*EDGESPEC, "wisv", "test", path, "--out", tmp_path, "--target", SMALL, "--drafter", ROUGH]
    table = subprocess.check_output(command, text=True)
    assert table.count("| good |") == table.count("| poor |") == 6
    assert subprocess.check_output(command, text=True) == table


def test_a_remembered_drafter_is_as_quick_and_as_useful_as_the_model_itself():
    asked, world = request(prompt=[1, 2, 3] * 50), World()
    phone = world.phone(guesser())
    phone._model = phone._model._replace(drafter=RememberedDrafter(phone._model.drafter))
    record = phone.ask(asked)
    world.clock.run()
    assert record.accepted == World().reply(asked, guesser()).accepted > 10
