"""Photos in the chat page, against a real daemon with a tiny vision model."""

import base64
import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.conftest import serving
from tests.images.pictures import RED, colours_of_quarters, disc, quarters, saved, tiny_vision_flags
from tests.images.test_photos import STORED_AS, UPRIGHT, exif_with
from tests.page.browsing import open_page, press, send, texts, wait_for_end
from tests.server.fleet import free_address


def attach(page, name, data, kind, input_id="picker"):
    # Unlike a user, Playwright can choose a file while the controls wait for the chat to load.
    expect(page.get_by_label("Attach a file")).to_be_enabled()
    page.locator(f"#{input_id}").set_input_files({"name": name, "mimeType": kind, "buffer": data})


def serving_photos(address):
    return serving(*tiny_vision_flags(), f"--http={address}", "--max-tokens=6")


@pytest.mark.parametrize(
    ("kind", "input_id"), [("JPEG", "camera"), pytest.param("HEIF", "picker", marks=pytest.mark.long)]
)
def test_a_photo_is_shrunk_upright_and_uploaded_once_until_the_server_has_lost_it(browser, kind, input_id):
    address = free_address()
    photo = saved(quarters((2000, 1500)).transpose(STORED_AS[6]), kind, exif=exif_with(6))
    uploads = []

    def note_upload(request):
        if "data:image/jpeg" in (request.post_data or "") and "shrink" not in request.url:
            uploads.append(request.url)

    with serving_photos(address) as daemon, open_page(browser, daemon.http.address) as page:
        page.on("request", note_upload)
        expect(page.get_by_label("Take a photo")).to_be_visible()
        with page.expect_response("**/v1/chat/completions"):
            attach(page, f"IMG_1.{kind}", photo, f"image/{kind.lower()}", input_id)
        send(page, "What is this?")
        wait_for_end(page)
        page.reload()
        send(page, "Why?")
        wait_for_end(page, 2)
        assert len(uploads) == 1

        shown = base64.b64decode(page.locator(".user .photo").get_attribute("src").partition(",")[2])
        pixels = np.asarray(Image.open(io.BytesIO(shown)))
        assert b"Secret" not in shown
        assert pixels.shape == (886, 1182, 3)
        assert np.abs(colours_of_quarters(pixels) - UPRIGHT).max() < 12

        daemon.kill()
        daemon.wait()
        with serving_photos(address):
            send(page, "Are you sure?")
            wait_for_end(page, 3)
        expect(texts(page).last).not_to_be_empty()
        assert len(uploads) > 1


@pytest.mark.long
def test_a_damaged_photo_and_a_model_for_text_are_explained(browser, tiny_daemon):
    with open_page(browser, tiny_daemon.http.address) as page:
        expect(page.locator("#model")).to_have_text("tiny.gguf")
        attach(page, "a.png", disc(RED), "image/png")
        expect(page.locator("#problem")).to_contain_text("this model takes only text")
    with serving_photos(free_address()) as daemon, open_page(browser, daemon.http.address) as page:
        expect(page.get_by_label("Take a photo")).to_be_visible()
        attach(page, "a.png", b"no image", "image/png")
        expect(page.locator("#problem")).to_contain_text("a.png cannot be attached: an image cannot be read")
        attach(page, "b.png", disc(RED), "image/png")
        press(page, "Remove b.png")
        expect(page.locator(".photo")).to_have_count(0)
