"""Comparing the rules: the memoized models, the saved outcomes, the statistics and the `wisv test` command."""

import json
import subprocess
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from edgespec.models.drafter import DecoderDrafter
from edgespec.sim.experiment import prepare
from edgespec.sim.scenario import load_scenario
from edgespec.verifier.lossy import Head
from edgespec.wisv import evaluation
from edgespec.wisv.evaluation import Outcome, evaluate, paired_interval
from edgespec.wisv.memoized import MemoizedDrafter, MemoizedTarget
from edgespec.wisv.questions import Question
from tests.conftest import EDGESPEC
from tests.fakes import Hashing, World, guesser, plain, request
from tests.wisv.models import DRAFTER, TARGET, write_lenient_head


def test_the_paired_interval_covers_the_true_difference_95_times_in_100():
    # Each trial draws, for each of 100 questions, who answers it correctly.
    trials = np.random.default_rng(0).choice(
        ["neither", "both", "baseline", "method"], (2000, 100), p=[0.4, 0.4, 0.15, 0.05]
    )
    true_difference = 0.05 - 0.15
    covered = []
    for trial in trials:
        correct = np.isin(trial, ["both", "method"])
        baseline_correct = np.isin(trial, ["both", "baseline"])
        low, high = paired_interval(correct, baseline_correct)
        covered.append(low < true_difference < high)
    assert np.mean(covered) == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize("mode", ["stream", "lockstep"])
def test_a_memoized_target_gives_the_same_reply_and_computes_it_once(mode):
    opening = request(mode=mode, rule="coupled")
    expected = plain(Hashing(), opening)
    model = MemoizedDrafter(DecoderDrafter(Hashing(), 2048))
    world = World()
    world.target = MemoizedTarget(model, 16)
    assert world.reply(opening, guesser()).tokens == expected

    computed = len(model.memo)
    assert world.reply(replace(opening, mode="stream"), None).tokens == expected
    assert len(model.memo) == computed


def test_a_memoized_drafter_gets_as_many_tokens_accepted_as_the_model_itself():
    # The prompt needs several passes of prefill.
    opening = request(prompt=[1, 2, 3] * 50)
    world = World()
    phone = world.phone(guesser())
    phone._model = phone._model._replace(drafter=MemoizedDrafter(phone._model.drafter))
    record = phone.ask(opening)
    world.clock.run()
    assert record.accepted == World().reply(opening, guesser()).accepted > 10


def test_saved_outcomes_are_reused_until_the_code_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "ModelPair", Mock(return_value=Mock(prompts=[(1,)])))
    monkeypatch.setattr(evaluation, "_MemoizedModels", Mock())

    def reported_tokens(code_digest, tokens_if_run):
        monkeypatch.setattr("edgespec.sim.experiment.code_digest", lambda: code_digest)
        monkeypatch.setattr(evaluation, "_run_reply", lambda *_: Outcome(tokens_if_run, 1, 0, 1.0, 0, True))
        experiment = prepare(load_scenario("wisv", {}))
        head = Head(np.zeros(2), np.zeros(2), np.zeros(2))
        (outcomes,) = evaluate(experiment, head, [Question("1 + 1?", 2)], tmp_path, threads=1)
        return outcomes["good"]["wisv"].tokens

    assert reported_tokens(b"old", tokens_if_run=1) == 1
    assert reported_tokens(b"old", tokens_if_run=2) == 1
    assert reported_tokens(b"new", tokens_if_run=3) == 3


@pytest.mark.long
def test_the_test_command_prints_every_method_for_each_link_and_resumes(tmp_path):
    write_lenient_head(tmp_path / "head.json")
    questions = tmp_path / "questions.jsonl"
    questions.write_text(json.dumps({"question": "What is 2 + 2?", "answer": 4}))
    command = [*EDGESPEC, "wisv", "test", questions, "--out", tmp_path, "--target", TARGET, "--drafter", DRAFTER]
    table = subprocess.check_output(command, text=True)
    assert table.count("| good |") == table.count("| poor |") == 6
    assert subprocess.check_output(command, text=True) == table
