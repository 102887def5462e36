"""Images in the daemon's own loop, with a fake model whose logits are a hash of all that its KV cache holds."""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np
import pytest

from edgespec.core.errors import Refusal
from edgespec.core.images import HeldImage, ImageLayout
from edgespec.core.prompt import PlacedImage, TokensPrompt
from edgespec.core.reply_settings import make_request
from edgespec.models.image_encoder import SlicedEncoder
from edgespec.server import image_store
from edgespec.server.calls import Calls
from edgespec.server.image_store import ImageStore
from edgespec.server.metrics import Metrics
from edgespec.server.step_loop import Models, run_steps
from tests.fakes import Hashing, World, plain, request, server_guesser
from tests.images.pictures import disc
from tests.server.test_calls import ANN, BOB, QueueTransport

# Two tiles of three tokens, with a separator before each.
LAYOUT = ImageLayout((1, 0, 0, 0, 2, 0, 0, 0), (1, 2, 3, 5, 6, 7))
DAMAGED = 15


class Seeing(Hashing):
    """An embedding has one value, and acts as the token with that id."""

    def prefill_embeddings(self, embeddings, positions, sequences):
        self.decode([int(value) for (value,) in embeddings], positions, sequences, [False] * len(positions))


class FakeTiles:
    """Each of an image's embeddings is its one pixel's value."""

    def __init__(self, layer_s=0.0):
        self.layer_s = layer_s
        self.tiles = 0

    def encode(self, pixels, first_tile):
        for _ in range(first_tile, 2):
            for _ in range(5):
                time.sleep(self.layer_s)
                self.on_progress()
            if pixels == DAMAGED:
                raise KeyError("secret")
            self.tiles += 1
            yield np.full((3, 1), pixels)


def picture(value):
    return HeldImage(LAYOUT, np.array(value))


def with_pictures(parts, pictures, **settings):
    """A part is a list of tokens, or a picture's value. Returns the request, and one that spells the embeddings out."""
    tokens, spelled, placed = [], [], []
    for part in [*parts, [3]]:
        if isinstance(part, int):
            placed.append(PlacedImage(len(tokens), len(tokens) + 8, bytes([part]) * 32))
            tokens += LAYOUT.tokens
            spelled += [token or part for token in LAYOUT.tokens]
        else:
            tokens += part
            spelled += part
    as_text = request(prompt=spelled, max_tokens=12, credential=b"chat", **settings)
    held = {image.digest: pictures[image.digest[0]] for image in placed}
    return replace(as_text, prompt=TokensPrompt(tuple(tokens), images=tuple(placed)), held_images=held), as_text


@asynccontextmanager
async def serving(tiles, decoder, **options):
    world = World(decoder, context=256, **options)
    metrics = Metrics(world.verifier)
    calls = Calls(world.verifier, lambda asked: asked, metrics, None, 64)
    with ThreadPoolExecutor(1) as thread:
        models = Models(world.target, world.drafter, SlicedEncoder(tiles))
        steps = asyncio.create_task(run_steps(world.verifier, models, calls, metrics, thread))
        yield calls
        steps.cancel()


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_images_gives_the_targets_own_text_through_a_small_shared_cache(seed):
    rng = random.Random(seed)
    pictures = {value: picture(value) for value in (4, 5, 6)}
    choices = [4, 5, 6, [7, 8], list(LAYOUT.tokens), [9] * 30]
    pairs = [
        with_pictures(rng.choices(choices, k=rng.randint(1, 5)), pictures, seed=index, no_lookup=False)
        for index in range(10)
    ]
    tiles = FakeTiles(layer_s=rng.choice([0, 0.003]))

    async def ask(calls, asked):
        await asyncio.sleep(rng.random() / 20)
        if rng.random() < 0.3:
            await calls.carry(ANN, QueueTransport(replace(asked, prefill_only=True)))
        transport = QueueTransport(asked)
        assert await calls.carry(ANN, transport) is None
        return await transport.all_tokens()

    async def run():
        async with serving(tiles, Seeing(cache_tokens=300), draft_model=server_guesser()) as calls:
            return await asyncio.gather(*(ask(calls, asked) for asked, _ in pairs))

    assert asyncio.run(run()) == [plain(Hashing(), as_text) for _, as_text in pairs]
    assert tiles.tiles == 2 * len({digest for asked, _ in pairs for digest in asked.held_images})


def test_an_image_that_cannot_be_encoded_ends_only_the_requests_that_have_it():
    pictures = {value: picture(value) for value in (4, DAMAGED)}
    damaged, _ = with_pictures([4, DAMAGED], pictures)
    sound, as_text = with_pictures([4], pictures)

    async def run():
        async with serving(FakeTiles(0.002), Seeing()) as calls:
            assert await calls.carry(ANN, QueueTransport(replace(damaged, prefill_only=True))) is None
            transport = QueueTransport(sound)
            refusal, _ = await asyncio.gather(calls.carry(ANN, QueueTransport(damaged)), calls.carry(BOB, transport))
            return refusal, await transport.all_tokens()

    refusal, tokens = asyncio.run(run())
    assert refusal.code == "server_error"
    assert "secret" not in str(refusal)
    assert tokens == plain(Hashing(), as_text)


def test_an_image_that_gives_way_keeps_its_finished_tile():
    tiles = FakeTiles()
    encoder = SlicedEncoder(tiles)
    first, second = picture(4), picture(5)
    encoder.work_on(first, 0)
    while second.is_waiting:
        encoder.work_on(second, 0)
    assert first.is_waiting
    encoder.work_on(first, 60)
    assert (first.embeddings.ravel().tolist(), first.pixels, tiles.tiles) == ([4] * 6, None, 4)


def test_a_users_images_push_out_only_their_own_and_too_many_that_wait_are_refused(monkeypatch):
    monkeypatch.setattr(image_store, "MAX_BYTES_PER_DEVICE", 2 * 320 * 240 * 3)
    monkeypatch.setattr(image_store, "MAX_WAITING_PER_DEVICE", 3)
    store = ImageStore(lambda width, height: LAYOUT, 1 << 20)

    def send(device, shade, **changes):
        asked = make_request("Hi", {"images": [disc((shade, 0, 0))]})
        return store.attach(asked.copy_unchecked(device=device, credential=b"chat", **changes))

    send("bob", 0)
    still_open = [send("ann", shade) for shade in range(5)]
    assert send("bob", 0, uploads=()).held_images
    assert send("ann", 4, uploads=()).held_images == still_open[4].held_images
    with pytest.raises(Refusal, match="does not have an image"):
        send("ann", 0, uploads=())
    with pytest.raises(Refusal, match="too many images"):
        send("ann", 5)
    still_open.clear()
    assert send("ann", 5).held_images
