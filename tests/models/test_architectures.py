"""Each kind of model, loaded as the daemon loads it, against one plain pass of stock llama.cpp over the same tokens."""

import random
from contextlib import closing

import numpy as np
import pytest
from scipy.special import log_softmax

import edgespec
from edgespec.core.interfaces import Batch, Branch, Candidates, DraftBatch, TokenTree
from edgespec.draft_models.loading import load_backend
from edgespec.models.llamacpp import kernel
from edgespec.models.llamacpp.llama import Llama, read_shape
from edgespec.schedulers.baselines import Fixed
from edgespec.server import cache_size
from edgespec.server.startup import TargetSettings, load_target
from edgespec.sim.phone import PhoneDrafter
from tests.conftest import listening
from tests.fakes import DRAFTER_CURVE, FLAT_CURVE, World, plain, request
from tests.tiny import WINDOW, tiny_model

# Whether the kernel makes it exact, and how many tokens it can roll back.
KINDS = {
    "llama": (True, None),
    "qwen3": (True, None),
    "qwen3moe": (True, None),
    "gemma3": (True, None),
    "qwen35": (False, 4),
    "mamba": (False, 0),
}
CONTEXT = 256


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return {name: tiny_model(folder / f"{name}.gguf", name, template="google-gemma-2-2b-it") for name in KINDS}


class Oracle:
    """A drafter that knows the reply. It drafts the right token and a wrong one, which wins at every fifth position."""

    context = 2048

    def __init__(self, tokens):
        self.tokens = tokens

    def run(self, batch):
        positions = [len(batch.prefix) + len(path) for path in batch.paths]
        right = [self.tokens[min(each, len(self.tokens) - 1)] for each in positions]
        return [
            Candidates(np.array([token, token + 1], np.uint32), np.array([0, -2 if position % 5 else 1.0]))
            for token, position in zip(right, positions, strict=True)
        ]


def expected_logprobs(path, tokens, start):
    with closing(Llama(path, cache_tokens=512, sequences=1, batch_rows=512, threads=1, kernel="stock")) as model:
        logits = model.decode(tokens, range(len(tokens)), [[0]] * len(tokens), [True] * len(tokens))
        return log_softmax(logits, axis=1)[np.arange(start - 1, len(tokens) - 1), tokens[start:]]


@pytest.mark.parametrize("choice", ["auto", "stock"])
@pytest.mark.parametrize("kind", KINDS)
def test_drafted_batched_and_later_replies_have_the_models_own_probabilities(models, kind, choice):
    loaded = load_target(models[kind], kind, TargetSettings(threads=1, cache_tokens=CONTEXT, kernel=choice))
    exact, max_rollback_tokens = KINDS[kind]
    with closing(loaded.llama) as llama:
        assert llama.max_rollback_tokens == max_rollback_tokens
        assert loaded.model.exact == (exact and choice == "auto" and bool(kernel.runnable()))
        assert ("decodes plainly" in " ".join(loaded.summary)) == (max_rollback_tokens == 0)
        text = np.random.default_rng(1).integers(3, 30000, 4 * WINDOW).tolist()
        # Two share a step. The third goes back to a prefix that left the sliding window long ago.
        prompts = [text, text[::-1][:21], [*text[: 2 * WINDOW], 7, 8, 9]]
        requests = [request(n, each, 36, 0.7, logprobs=0, credential=b"%d" % (n % 2)) for n, each in enumerate(prompts)]
        alone = [plain(llama, each) for each in requests]
        world = World(
            llama,
            loaded.template.vocabulary,
            curve=FLAT_CURVE,
            context=CONTEXT,
            max_rollback_tokens=max_rollback_tokens,
            policy=Fixed(),
        )
        records = []
        for group in ([0, 1], [2]):
            for n in group:
                phone = world.phone(link="rtt=1ms")
                phone._model = PhoneDrafter(Oracle(prompts[n] + alone[n]), DRAFTER_CURVE, None, None)
                records.append(phone.ask(requests[n]))
            world.clock.run()
    for prompt, tokens, record in zip(prompts, alone, records, strict=True):
        got = [each.chosen.logprob for _, commit in record.commits for each in commit.logprobs]
        assert got == pytest.approx(expected_logprobs(models[kind], prompt + record.tokens, len(prompt)), abs=0.35)
        assert not loaded.model.exact or record.tokens == tokens
    assert (sum(record.accepted for record in records) > 5) == (max_rollback_tokens != 0)
    assert any(tree.forks for batch in world.batches for tree in batch.trees) == (max_rollback_tokens is None)


def test_a_hybrid_model_serves_a_chat_with_an_8_bit_cache(models, capfd):
    flags = "--listen=127.0.0.1:0", "--threads=1", "--context=256", "--cache-type=q8_0"
    with listening("serve", "--target", str(models["qwen35"]), *flags) as daemon, edgespec.connect(daemon.address) as c:
        assert sum(len(chunk.tokens) for chunk in c.generate("Hello", max_tokens=9, temperature=0)) == 9
    # Eight contexts, of one layer's keys and values: 2 heads of 64, at 34 bytes for 32.
    assert f"cache 2048 tokens at q8_0 ({2048 * 2 * 128 * 34 / 32 / 1e6:.0f} MB)" in (printed := capfd.readouterr().err)
    assert "verifies chains of up to 4 tokens" in printed
    assert "exact: in distribution only" in printed


@pytest.mark.parametrize("kind", ["qwen35", "mamba"])
def test_a_recurrent_draft_model_scores_a_tree_as_one_plain_pass_does(models, kind):
    backend = load_backend(str(models[kind]), 256, 1)
    text = tuple(np.random.default_rng(4).integers(3, 3000, 20).tolist())
    passes = [(text, [()]), (text, [(5,), (6,)]), (text, [(5, 7), (5, 8), (6, 7, 9)]), ((*text, 5, 8, 4), [(), (3,)])]
    try:
        for prefix, paths in passes:
            scored = backend.drafter.run(DraftBatch(prefix, tuple(paths), 32000, 32000, prefill_rows=256))
            for path, candidates in zip(paths, scored, strict=True):
                best = int(candidates.logits.argmax())
                (expected,) = expected_logprobs(models[kind], [*prefix, *path, best], len(prefix) + len(path))
                assert log_softmax(candidates.logits)[best] == pytest.approx(expected, abs=0.2)
    finally:
        backend.close()


@pytest.mark.long
def test_a_hybrid_drafts_for_itself_on_a_device_and_on_the_server(models, capfd):
    model = str(models["qwen35"])
    # Whether the default policy finds it worth drafting for so small a target depends on the machine's load.
    flags = "--policy=fixed", "--listen=127.0.0.1:0", "--threads=1"
    with (
        listening("serve", "--target", model, "--drafter", model, *flags) as daemon,
        edgespec.connect(daemon.address, drafter=model) as client,
    ):
        reply = client.generate("Hello", max_tokens=40, temperature=0, mode="lockstep", rule="coupled")
        list(reply)
    assert reply.totals.accepted > 15
    assert f"the server drafts with {model}" in capfd.readouterr().err


@pytest.mark.parametrize("choice", ["auto", "stock"])
def test_a_prefix_that_has_left_the_window_outlasts_other_replies(models, choice):
    text = np.random.default_rng(2).integers(3, 30000, CONTEXT).tolist()
    with closing(
        Llama(models["gemma3"], cache_tokens=512, sequences=2, batch_rows=64, threads=1, kernel=choice)
    ) as llama:

        def forward(sequence, start, end):
            flags = [position == end - 1 for position in range(start, end)]
            return llama.decode(text[start:end], range(start, end), [[sequence]] * len(flags), flags).copy()

        forward(1, 0, 4)
        expected = forward(0, 0, 2 * WINDOW + 1)
        forward(0, 2 * WINDOW + 1, 4 * WINDOW)
        # llama.cpp looks for room from the hole that this leaves, and goes on through the other sequence's tokens.
        llama.remove(1, 0)
        for start in range(0, CONTEXT, 64):
            forward(1, start, start + 64)
        llama.remove(0, 2 * WINDOW)
        assert np.abs(forward(0, 2 * WINDOW, 2 * WINDOW + 1) - expected).max() < 0.35


@pytest.mark.parametrize("kind", ["qwen35", "mamba"])
def test_replies_that_start_from_checkpoints_have_the_models_own_probabilities(models, kind):
    loaded = load_target(models[kind], kind, TargetSettings(threads=1, cache_tokens=4 * CONTEXT))
    text = np.random.default_rng(3).integers(3, 30000, 60).tolist()
    # Six choices, then a next turn that rewrites the prompt's end, and then a retry of that turn beside another.
    next_turn = [*text[:-4], *text[:20]]
    groups = [[text] * 6, [next_turn], [next_turn, [*next_turn, 5, 6]]]
    with closing(loaded.llama) as llama:
        assert llama.sequences == 32
        options = {"curve": FLAT_CURVE, "context": CONTEXT, "max_rollback_tokens": llama.max_rollback_tokens}
        world = World(llama, loaded.template.vocabulary, policy=Fixed(), **options)
        records = []
        for prompts in groups:
            for prompt in prompts:
                phone = world.phone(link="rtt=1ms")
                # Its wrong drafts leave a rollback pending in the slots that others copy.
                phone._model = PhoneDrafter(Oracle([7]), DRAFTER_CURVE, None, None)
                records.append(phone.ask(request(len(records), prompt, 12, logprobs=0, credential=b"ann")))
            world.clock.run()
    assert [record.commits[0][1].cached_tokens for record in records] == [0, *[52] * 6, 68, 68]
    for prompt, record in zip([prompt for prompts in groups for prompt in prompts], records, strict=True):
        got = [each.chosen.logprob for _, commit in record.commits for each in commit.logprobs]
        assert got == pytest.approx(expected_logprobs(models[kind], prompt + record.tokens, len(prompt)), abs=0.35)


def test_a_hybrid_gets_fewer_sequences_where_memory_is_short_and_its_estimated_state_is_near_the_true_one(
    models, monkeypatch
):
    # One DeltaNet layer has 2 heads of 64 by 64 floats, and the last 3 inputs of its convolution.
    state_bytes = 4 * (2 * 64 * 64 + 3 * 384)
    monkeypatch.setattr(cache_size, "free_bytes", lambda: int(4 * 10.5 * 8 * state_bytes))
    loaded = load_target(models["qwen35"], "qwen35", TargetSettings(threads=1, cache_tokens=CONTEXT))
    with closing(loaded.llama) as llama:
        assert llama.sequences == 10
    assert state_bytes < read_shape(models["qwen35"]).state_bytes < 2 * state_bytes


def test_a_hybrid_rolls_back_chains_of_unequal_length_among_many_replies(models):
    rng = random.Random(8)
    loaded = load_target(models["qwen35"], "qwen35", TargetSettings(threads=1, cache_tokens=1024))
    texts = {slot: [] for slot in range(8)}
    last_rows = {}
    with closing(loaded.llama) as llama:
        for _ in range(60):
            trees = []
            for slot in rng.sample(list(texts), rng.randint(1, 8)):
                chain = tuple(Branch(rng.randrange(3, 3000), node) for node in range(rng.randint(0, 4)))
                trees.append(TokenTree(slot, len(texts[slot]), (rng.randrange(3, 3000),), chain))
            for tree, result in zip(trees, loaded.target.run(Batch(tuple(trees))), strict=True):
                accepted = rng.randint(0, len(tree.branches))
                last_rows[tree.slot] = result.row(accepted).copy()
                result.keep(accepted)
                texts[tree.slot] += [*tree.trunk, *(branch.token for branch in tree.branches[:accepted])]
        for slot, text in texts.items():
            flags = [False] * (len(text) - 1) + [True]
            llama.resize(1024)
            assert last_rows[slot] == pytest.approx(
                llama.decode(text, range(len(text)), [[0]] * len(text), flags)[0], abs=0.1
            )
