"""Whatever one reply costs, or however it fails, the others keep their text and their pace."""

from dataclasses import dataclass

import numpy as np
import pytest

from edgespec.core.errors import EdgespecError
from edgespec.core.sampling import History, Sampling, distribution, pick
from edgespec.models.target import Logits
from edgespec.schedulers.baselines import Fixed
from tests.fakes import Hashing, PickyGrammar, World, guesser, key_of, plain, request

SAMPLINGS = [{}, {"temperature": 1}, {"temperature": 1, "top_k": 4}, {"temperature": 1, "top_p": 0.9, "min_p": 0.1}]
MODES = {
    "stream": {},
    "coupled": {"mode": "lockstep", "rule": "coupled"},
    "rejection": {"mode": "lockstep", "rule": "rejection", "temperature": 0},
}


@pytest.mark.parametrize("settings", SAMPLINGS, ids=str)
@pytest.mark.parametrize("logits", [[1, 2, np.nan] * 4, [1, np.inf, 0] * 4, [-np.inf] * 12], ids=["nan", "inf", "-inf"])
@pytest.mark.parametrize("sample", [pick, distribution])
def test_logits_that_are_not_finite_give_no_token(sample, logits, settings):
    with pytest.raises(EdgespecError, match="not finite"):
        sample(np.array(logits, np.float32), History(Sampling(**settings), 1, [0]))


@pytest.mark.parametrize("settings", SAMPLINGS, ids=str)
def test_minus_infinity_only_rules_a_token_out(settings):
    logits = np.array([-np.inf] * 11 + [0], np.float32)
    assert pick(logits, History(Sampling(**settings), 1, [0])) == 11
    with pytest.raises(EdgespecError, match="not finite"):
        pick(logits, History(Sampling(**settings), 1, [0], allowed=np.arange(12) < 11))


@dataclass
class Overflowing(Hashing):
    """Has one NaN among the logits that follow `prefix`."""

    prefix: tuple = ()

    def logits(self, key):
        logits = super().logits(key)
        if key == key_of(self.prefix):
            logits[5] = np.nan
        return logits


@pytest.mark.parametrize("mode", MODES)
def test_a_nan_ends_its_own_reply_with_an_error_that_is_not_retried(mode):
    doomed = request(1, sampling={"top_k": 4}, **MODES[mode])
    sound_tokens = plain(Hashing(), doomed)[:20]
    world = World(Overflowing(prefix=(*doomed.prompt_token_ids, *sound_tokens)))
    spare = World(clock=world.clock)
    other = world.phone(guesser()).ask(request(2))
    record = world.reply(doomed, guesser(), fallbacks=[spare.server])

    assert (record.error.code, record.refusal.status) == ("server_error", "INTERNAL")
    assert "not finite" in str(record.error)
    assert len(record.tokens) > 10
    assert record.tokens == sound_tokens[: len(record.tokens)]
    assert not spare.batches
    assert world.verifier.counts.prompt_tokens == len(doomed.prompt_token_ids) + len(request(2).prompt_token_ids)
    assert other.tokens == plain(Hashing(), request(2))


def test_any_error_in_one_replys_verification_ends_only_that_reply(monkeypatch):
    monkeypatch.setattr(Logits, "logprobs", lambda *_: [][0])
    world = World()
    other = world.phone(guesser()).ask(request(2))
    record = world.reply(request(1, logprobs=0), guesser())
    assert record.error.code == "server_error"
    assert "IndexError" in str(record.error)
    assert other.tokens == plain(Hashing(), request(2))


class Decaying(Hashing):
    """Gives NaN logits to every row that attends to a KV cache entry which has been spoiled."""

    def spoil_first_entries(self):
        for entries in filter(None, self.cache.values()):
            entries[0].append("spoiled")

    def decode(self, tokens, positions, sequences, outputs):
        logits = super().decode(tokens, positions, sequences, outputs)
        sampled = [ids[0] for ids, output in zip(sequences, outputs, strict=True) if output]
        logits[["spoiled" in self.cache[sequence][0] for sequence in sampled]] = np.nan
        return logits


@pytest.mark.parametrize("shared", [100, 20], ids=["taken over", "copied"])
def test_a_cached_prefix_that_led_to_a_nan_is_not_used_again(shared):
    world = World(Decaying())
    world.reply(request(prompt=[1] * 100, max_tokens=1, credential=b"mine"))
    world.decoder.spoil_first_entries()
    asked = request(prompt=[1] * shared + [2, 3], max_tokens=5, credential=b"mine")
    assert world.reply(asked).error.code == "server_error"
    assert world.reply(asked).tokens == plain(Hashing(), asked)


def world_with_masks_of(delay_s, **options):
    world = World(grammars=lambda _: PickyGrammar(world, lambda: delay_s), **options)
    return world


@pytest.mark.parametrize("mode", ["stream", "coupled"])
def test_a_slow_mask_holds_up_only_its_own_reply(mode):
    other_request = request(2, max_tokens=200)
    alone = World(policy=Fixed()).reply(other_request)
    world = world_with_masks_of(0.85, policy=Fixed())
    other = world.phone().ask(other_request)
    asked = request(1, [1], 12, json_schema="{}", **MODES[mode])
    slow = world.reply(asked, guesser(0))

    assert slow.tokens == plain(Hashing(), asked) != plain(Hashing(), request(1, [1], 12))
    assert slow.commits[-1][0] > 11 * 0.85
    assert other.tokens == alone.tokens
    gaps, gaps_alone = (np.diff([at for at, _ in record.commits]) for record in (other, alone))
    assert gaps.max() <= 1.2 * gaps_alone.max()


def test_a_reply_whose_masks_are_quick_keeps_its_speculation():
    asked = request(1, max_tokens=200, json_schema="{}")
    record = world_with_masks_of(0).reply(asked, guesser(0), "rtt=2ms")
    assert record.tokens == plain(Hashing(), asked)
    assert record.accepted > 50
