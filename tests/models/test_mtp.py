"""A Qwen3.5 whose multi-token-prediction head is right by construction, but only if it gets the right hidden states."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import edgespec
from edgespec.core.interfaces import Batch, Branch, DraftBatch, ReplyDraft, TokenTree
from edgespec.server.startup import TargetSettings, load_target
from edgespec.sim.virtual_time import SimulatedServer
from tests.conftest import listening
from tests.fakes import DRAFTER_CURVE, TARGET_CURVE, World, request
from tests.tiny import tiny_model

# The model counts through these tokens, round and round. Its hidden state after token i of them is the unit vector i.
CYCLE = range(1000, 1128)
SETTINGS = TargetSettings(threads=1, cache_tokens=1024, wants_mtp_head=True)


def counting(name, values):
    """The head ignores its token. It moves the state before that token on by one, which gives the token's own."""
    following = np.roll(np.eye(len(CYCLE), dtype=np.float32), 1, axis=0)
    if name == "token_embd.weight":
        values[:] = np.eye(len(CYCLE))[0]
        values[CYCLE] = np.eye(len(CYCLE))
    elif name == "output.weight":
        values[:] = 0
        values[CYCLE] = following
    elif "eh_proj" in name:
        values[:] = np.hstack([0 * following, following])
    elif any(part in name for part in ("attn_output", "ssm_out", "ffn_down")):
        values[:] = 0
    return values


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("mtp") / "counting.gguf"
    return tiny_model(path, "qwen35", template="google-gemma-2-2b-it", mtp=True, edit=counting)


def draft(slot, text, paths, is_new=False):
    batch = DraftBatch(tuple(text), tuple(map(tuple, paths)), width=1, vocabulary_size=32000, prefill_rows=512)
    return ReplyDraft(slot, is_new, batch, unread_tokens=0, seed=0, position=len(text), target_slot=slot)


def guesses(loaded, *drafts):
    return [[int(each.ids[0]) for each in candidates] for candidates in loaded.mtp_drafter.model.run(drafts)]


@pytest.mark.parametrize("kernel", ["auto", "stock"])
def test_the_head_follows_each_reply_of_a_batch_at_any_depth_and_after_a_rejection(model, kernel):
    loaded = load_target(model, "counting", replace(SETTINGS, kernel=kernel))
    with closing(loaded.llama):
        # The first is longer than the head reads back, and llama.cpp runs chunks of unequal length in several parts.
        prefills = TokenTree(0, 0, tuple(CYCLE[:80])), TokenTree(1, 0, tuple(CYCLE[100:103]))
        for result in loaded.target.run(Batch(prefills)):
            result.keep(0)
        first = draft(0, CYCLE[:81], [[], CYCLE[81:84]], is_new=True)
        second = draft(1, CYCLE[100:104], [CYCLE[104:105]], is_new=True)
        assert guesses(loaded, first, second) == [[1081, 1084], [1105]]

        chain = Branch(1081, 0), Branch(1005, 1), Branch(1006, 2)
        (result,) = loaded.target.run(Batch((TokenTree(0, 80, (1080,), chain),)))
        result.keep(1)
        assert guesses(loaded, draft(0, CYCLE[:83], [[], [1083]])) == [[1083, 1084]]


def test_the_heads_guesses_are_the_same_whether_it_reads_a_text_at_once_or_step_by_step(tmp_path):
    loaded = load_target(tiny_model(tmp_path / "random.gguf", "qwen35", mtp=True), "random", SETTINGS)
    text = np.random.default_rng(0).integers(3, 3000, 30).tolist()

    def logits_after(slot, ends):
        for start, end in zip([0, *ends], ends, strict=False):
            loaded.target.run(Batch((TokenTree(slot, start, tuple(text[start:end])),)))[0].keep(0)
            asked = draft(slot, text[: end + 1], [[], [7, 8]], is_new=not start)
            ((_, deep),) = loaded.mtp_drafter.model.run([asked._replace(batch=replace(asked.batch, width=5))])
        return np.sort(deep.logits)

    with closing(loaded.llama):
        assert logits_after(0, [29]) == pytest.approx(logits_after(1, [4, 5, 9, 28, 29]), abs=0.1)


def test_the_verifier_schedules_the_head_and_accepts_its_hints(model):
    loaded = load_target(model, "counting", SETTINGS)
    with closing(loaded.llama) as llama:
        world = World(llama, loaded.template.vocabulary, max_rollback_tokens=4, draft_curve=DRAFTER_CURVE)
        drafter = loaded.mtp_drafter._replace(curve=DRAFTER_CURVE)
        world.server = SimulatedServer(world.clock, world.verifier, loaded.target, TARGET_CURVE, drafter=drafter)
        assert world.reply(request(0, CYCLE[:10], 100, 0, no_lookup=False)).tokens == list(CYCLE[10:110])
    assert world.verifier.counts.accepted_by_source["server_model"] > 50


def test_a_file_that_declares_a_head_but_lacks_it_is_served_without(tmp_path):
    path = tiny_model(
        tmp_path / "a.gguf", "qwen35", mtp=True, edit=lambda name, each: None if "blk.2" in name else each
    )
    loaded = load_target(path, "headless", SETTINGS)
    with closing(loaded.llama):
        assert loaded.mtp_drafter is None


def test_the_daemon_drafts_with_the_head_by_default(model, capfd):
    flags = "--listen=127.0.0.1:0", "--threads=1", "--context=256"
    with listening("serve", "--target", str(model), *flags) as daemon, edgespec.connect(daemon.address) as client:
        tokens = [token for chunk in client.generate("Hello", max_tokens=100, temperature=0) for token in chunk.tokens]
    assert tokens == list(CYCLE[1:101])
    assert "the server drafts with the target's MTP head" in capfd.readouterr().err
