"""Images through every client and API, against a real daemon. The model is random, so its text shows what it saw."""

import hashlib
import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import anthropic
import numpy as np
import ollama
import openai
import pytest
from PIL import Image

import edgespec
from edgespec.app.gateway import Gateway
from tests.conftest import EDGESPEC, SMALL, app_on, serving
from tests.images.pictures import BLUE, RED, disc, image_part, in_base64, saved, tiny_vision_flags

QUESTION = "What is this?"
GREEDY = {"temperature": 0, "max_tokens": 8}
# A JPEG of noise is far larger than the rest of a request.
NOISE = saved(Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)))


def finish(reply):
    list(reply)
    return reply.totals


def openai_for(daemon):
    return openai.OpenAI(base_url=f"{daemon.http.address}/v1", api_key="none", max_retries=0)


def ask_over_http(daemon, *parts, **settings):
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]
    return openai_for(daemon).chat.completions.create(model="any", messages=messages, **GREEDY | settings)


@pytest.fixture
def client(seeing_daemon):
    with edgespec.connect(seeing_daemon.address) as client:
        yield client


def test_every_api_shows_the_model_the_same_image(seeing_daemon):
    url = seeing_daemon.http.address
    red = disc(RED)
    expected = ask_over_http(seeing_daemon, image_part(red)).choices[0].message.content
    assert expected != ask_over_http(seeing_daemon, image_part(disc(BLUE))).choices[0].message.content

    content = [{"type": "input_image", "image_url": image_part(red)["image_url"]["url"]}]
    content.append({"type": "input_text", "text": QUESTION})
    responses = openai_for(seeing_daemon).responses
    response = responses.create(input=[{"role": "user", "content": content}], temperature=0, max_output_tokens=8)
    assert response.output_text == expected

    source = {"type": "base64", "media_type": "image/png", "data": in_base64(red)}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]}]
    message = anthropic.Anthropic(base_url=url, api_key="none").messages.create(
        model="any", messages=messages, max_tokens=8, extra_body={"temperature": 0}
    )
    assert message.content[0].text == expected

    options = {"temperature": 0, "num_predict": 8}
    chat = [{"role": "user", "content": QUESTION, "images": [red]}]
    assert ollama.Client(url).chat("any", chat, options=options).message.content == expected
    assert ollama.Client(url).generate("any", QUESTION, images=[red], options=options).response == expected
    assert "vision" in ollama.Client(url).show("any").capabilities


def test_base64_may_have_line_breaks_the_other_alphabet_and_no_padding(seeing_daemon):
    encoded = in_base64(NOISE + b"\0")
    wrapped = "\r\n".join(encoded[start : start + 76] for start in range(0, len(encoded), 76))
    forms = (encoded, wrapped, encoded.replace("+", "-").replace("/", "_").rstrip("="))
    parts = [{"type": "image_url", "image_url": f"data:application/octet-stream;base64,{form}"} for form in forms]
    assert len({ask_over_http(seeing_daemon, part).choices[0].message.content for part in parts}) == 1


def test_a_part_with_the_empty_fields_of_other_kinds_is_read_by_its_type(seeing_daemon):
    clean = [image_part(disc(RED)), {"type": "text", "text": "Look."}]
    padded = [clean[0] | {"text": ""}, clean[1] | {"image_url": {"url": ""}}]
    assert ask_over_http(seeing_daemon, *padded).choices == ask_over_http(seeing_daemon, *clean).choices


def test_images_go_to_the_users_message_when_the_assistants_is_continued(client):
    question = {"role": "user", "content": [{"type": "image", "image": NOISE}, {"type": "text", "text": QUESTION}]}
    start = {"role": "assistant", "content": "It is"}
    settings = GREEDY | {"continue_final_message": True}
    expected = finish(client.generate([question, start], **settings))
    got = finish(client.generate([question | {"content": QUESTION}, start], images=[NOISE], **settings))
    assert (got.prompt_tokens, got.tokens) == (expected.prompt_tokens, expected.tokens)


def test_an_error_says_which_of_several_images_is_bad(seeing_daemon, client):
    images = [disc(RED), NOISE[:5000], disc(BLUE)]
    with pytest.raises(edgespec.UsageError, match="image 2 of 3 is damaged"):
        finish(client.generate(QUESTION, images=images))
    with pytest.raises(openai.BadRequestError, match="image 2 of 3 is damaged"):
        ask_over_http(seeing_daemon, *map(image_part, images))


def test_an_app_that_does_not_know_its_model_yet_has_the_limits_for_photos():
    gateway = Gateway(SimpleNamespace(target=None), None)
    assert gateway._limits._max_body_bytes == 32 << 20


def test_the_command_the_client_and_the_app_agree(seeing_daemon, client, tmp_path):
    path = tmp_path / "a photo.png"
    path.write_bytes(disc(RED))
    expected = finish(client.generate(QUESTION, images=[path], **GREEDY))
    flags = ["--server", seeing_daemon.address, "--temperature=0", "--max-tokens=8", "--json"]
    printed = subprocess.check_output([*EDGESPEC, "generate", QUESTION, "--image", path, *flags])
    assert json.loads(printed)["tokens"] == expected.tokens
    with app_on(seeing_daemon.address) as app:
        app.http = app
        assert ask_over_http(app, image_part(disc(RED))).choices[0].message.content == expected.text


def test_a_second_question_uploads_nothing_and_finds_the_image_in_the_cache(client):
    chat = [{"role": "user", "content": [{"type": "image", "image": NOISE}, {"type": "text", "text": QUESTION}]}]
    first = finish(client.generate(chat, **GREEDY))
    chat += [{"role": "assistant", "content": "Noise."}, {"role": "user", "content": "Why?"}]
    second = finish(client.generate(chat, **GREEDY))
    assert first.uplink_bytes > 50_000 > 2000 > second.uplink_bytes
    assert second.cached_tokens >= first.prompt_tokens


def test_another_image_in_the_same_place_is_not_taken_from_the_cache(seeing_daemon, client):
    def ask(client, images):
        return finish(client.generate(QUESTION, images=images, **GREEDY))

    red, blue = disc(RED), disc(BLUE)
    first = ask(client, [red, red])
    second = ask(client, [red, blue])
    with edgespec.connect(seeing_daemon.address) as fresh:
        assert ask(fresh, [red, blue]).tokens == second.tokens != first.tokens
    assert first.prompt_tokens / 3 < second.cached_tokens < first.prompt_tokens / 2


def test_an_image_is_known_by_its_digest_only_to_the_user_who_sent_it(seeing_daemon, client):
    def named(data):
        return {"type": "image_url", "image_url": {"url": f"sha256:{hashlib.sha256(data).hexdigest()}"}}

    photo = disc((1, 2, 3))
    uploaded = ask_over_http(seeing_daemon, image_part(photo))
    assert ask_over_http(seeing_daemon, named(photo)).choices[0].message == uploaded.choices[0].message

    finish(client.generate(QUESTION, images=[disc((4, 5, 6))], **GREEDY))
    (upload,) = client._client._engine._image_uploads._uploads.values()
    with pytest.raises(openai.BadRequestError) as refusal:
        ask_over_http(seeing_daemon, named(upload.data))
    assert refusal.value.code == "image_not_found"


def test_an_image_is_encoded_and_prefilled_before_its_question_is_sent(client):
    client.prefill("Wh", images=[NOISE])
    totals = finish(client.generate(QUESTION, images=[NOISE], **GREEDY))
    assert totals.prompt_tokens - totals.cached_tokens < 12
    assert totals.uplink_bytes < 2000


@pytest.mark.long
def test_a_reply_resumes_on_a_daemon_that_has_never_had_its_image(seeing_daemon, client):
    settings = {"images": [NOISE, disc(RED)], "seed": 1, "max_tokens": 300}
    expected = finish(client.generate(QUESTION, **settings)).tokens
    with (
        serving(*tiny_vision_flags()) as doomed,
        edgespec.connect(f"{doomed.address},{seeing_daemon.address}", link="down=200kbit") as moving,
    ):
        reply = moving.generate(QUESTION, **settings)
        for _ in reply:
            doomed.kill()
    assert reply.totals.tokens == expected


@pytest.mark.parametrize("mode", [{}, {"mode": "lockstep", "rule": "coupled"}])
def test_a_blind_drafter_does_not_change_the_text(seeing_daemon, client, mode):
    settings = {"images": [disc(RED)], "seed": 2, "max_tokens": 12}
    expected = finish(client.generate(QUESTION, server_lookup=False, **settings)).tokens
    with edgespec.connect(seeing_daemon.address, drafter=SMALL) as drafting:
        assert finish(drafting.generate(QUESTION, **settings | mode)).tokens == expected


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("https://example.com/cat.png", "never fetches"),
        ("file:///cat.png", "never fetches"),
        ("data:image/png;base64,A", "not base64"),
        ("data:image/png;base64,AAAA", "cannot be read"),
        (image_part(NOISE[:5000])["image_url"]["url"], "cut short"),
    ],
    ids=["https", "file", "base64", "no image", "cut short"],
)
def test_a_bad_image_fails_its_own_request_by_its_cause(seeing_daemon, url, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        ask_over_http(seeing_daemon, {"type": "image_url", "image_url": {"url": url}})


def test_json_cannot_name_a_file_of_the_server(seeing_daemon, tmp_path):
    (tmp_path / "a.png").write_bytes(disc(RED))
    with pytest.raises(openai.BadRequestError, match="is a str"):
        ask_over_http(seeing_daemon, {"type": "image", "image": str(tmp_path / "a.png")})


def test_the_python_api_names_each_mistake(client, tiny_server):
    for prompt, settings, cause in [
        (QUESTION, {"images": ["cat.png"]}, "pathlib.Path"),
        (QUESTION, {"images": [Path("/no/such.png")]}, "cannot read the image"),
        (QUESTION, {"images": disc(RED)}, "give a list"),
        (QUESTION, {"images": [disc(RED)] * 33}, "33 images"),
        (QUESTION, {"images": [disc(RED)] * 20}, "context holds"),
        (QUESTION, {"images": [disc(RED)], "raw": True}, "only for a chat"),
        ([{"role": "user", "content": QUESTION, "images": [disc(RED)]}], {}, "a part of its content"),
        ([{"role": "assistant", "content": [image_part(disc(RED))]}], {}, "of the assistant"),
    ]:
        with pytest.raises(edgespec.UsageError, match=cause):
            finish(client.generate(prompt, **settings))
    with edgespec.connect(tiny_server) as blind, pytest.raises(edgespec.UsageError, match="takes no images"):
        finish(blind.generate(QUESTION, images=[disc(RED)]))


@pytest.mark.parametrize("size", [(1, 1), (5000, 2), (3, 4000)])
def test_an_image_of_any_shape_is_served(client, size):
    assert finish(client.generate(QUESTION, images=[saved(Image.new("RGB", size))], **GREEDY)).tokens
