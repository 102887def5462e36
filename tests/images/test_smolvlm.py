"""The real SmolVLM-256M, as edgespec converts it."""

import threading
import time

import pytest

import edgespec
from tests.conftest import serving
from tests.images.pictures import BLUE, RED, SMALL_VLM, disc
from tests.images.test_serving import finish

COLOUR = "What colour is the circle?"


@pytest.fixture(scope="module")
def smolvlm():
    with serving("--image-max-tokens=64", "--policy=fixed", target=SMALL_VLM) as process:
        yield process.address


def test_it_sees_the_colour_and_other_replies_go_on_while_it_looks(smolvlm):
    with edgespec.connect(smolvlm) as asker, edgespec.connect(smolvlm) as reader:
        arrivals = []
        story = iter(reader.generate("One, two, three,", raw=True, seed=1, repetition_penalty=1.3, server_lookup=False))
        next(story)
        reading = threading.Thread(target=lambda: arrivals.extend(time.monotonic() for _ in story))
        reading.start()
        asked_at = time.monotonic()
        totals = finish(asker.generate(COLOUR, images=[disc(RED)], temperature=0, max_tokens=12))
        reading.join()
    assert "red" in totals.text.lower()
    # Without slices, the two tiles and the prompt's few chunks of prefill would leave room for under ten steps.
    assert sum(asked_at < at < asked_at + totals.ttft_s for at in arrivals) > 20


@pytest.mark.long
def test_a_drafter_that_sees_all_of_the_image_guesses_more_than_one_that_sees_none_and_the_text_is_the_same(smolvlm):
    def describe(client):
        settings = {"temperature": 0, "max_tokens": 40, "mode": "lockstep", "rule": "coupled"}
        return finish(client.generate("Describe the image.", images=[disc(BLUE)], **settings))

    replies = {}
    for share in (0, 0.25, 1):
        with edgespec.connect(smolvlm, drafter=SMALL_VLM, image_share=share) as client:
            # The device encodes the image only while a reply runs, and drafts nothing until it is done.
            assert any(describe(client).accepted for _ in range(60))
            replies[share] = describe(client)
    assert replies[0].tokens == replies[0.25].tokens == replies[1].tokens
    assert replies[1].accepted > replies[0].accepted
