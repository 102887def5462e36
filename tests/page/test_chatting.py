"""What a user does in the chat page, with an engine whose replies follow a script."""

import json
import threading

import pytest
from playwright.sync_api import expect

from edgespec.core.errors import CONTEXT_LENGTH_EXCEEDED, SERVER_FAULT, EdgespecError, UsageError
from edgespec.core.messages import Commit, Prefilled, Queued
from tests.app.scripted_engine import ScriptedEngine
from tests.page.browsing import HOSTILE, press, scripted_page, send, texts, turns, type_text, wait_for_end, wait_in


def says(text):
    return [([], text)]


def test_a_reply_can_be_stopped_and_continued_and_a_double_tap_does_not_stop_it(browser):
    engine = ScriptedEngine([([], "Rivers"), ([" run"], " far")], hangs=True)
    with scripted_page(browser, engine) as page:
        type_text(page, "Rivers?")
        page.get_by_role("button", name="Send").dblclick()
        expect(texts(page)).to_have_text(["Rivers?", "Rivers run far"])
        # Nor does looking at another chat.
        press(page, "New")
        expect(texts(page)).to_have_count(0)
        press(page, "Chats")
        press(page, "Rivers?")
        expect(page.get_by_role("button", name="Stop")).to_be_enabled()
        assert not engine.replies[0].cancelled.is_set()

        press(page, "Stop")
        wait_in(page, engine.replies[0].cancelled.is_set)
        page.reload()
        expect(page.locator(".end")).to_have_text("You stopped this reply.")
        engine.steps, engine.hangs = says(" away."), False
        press(page, "Continue")
        expect(texts(page)).to_have_text(["Rivers?", "Rivers run far away."])
    first, second = (reply.request for reply in engine.replies)
    assert turns(second) == [("user", "Rivers?"), ("assistant", "Rivers run far")]
    assert second.prompt.continue_final_message
    assert second.sampling == first.sampling


def test_retrying_and_editing_keep_the_earlier_versions_and_copy_gives_the_source(browser):
    engine = ScriptedEngine(says("**One**"))
    with scripted_page(browser, engine, permissions=["clipboard-read", "clipboard-write"]) as page:
        send(page, "First")
        wait_for_end(page)
        press(page, "Copy")
        assert page.evaluate("navigator.clipboard.readText()") == "**One**"
        engine.steps = says("Two")
        press(page, "Retry")
        expect(texts(page)).to_have_text(["First", "Two"])
        wait_for_end(page)

        engine.steps = says("Three")
        type_text(page, "Meanwhile")
        press(page, "Edit")
        expect(page.get_by_label("Message")).to_have_value("First")
        type_text(page, "Second")
        page.reload()
        press(page, "Send")
        expect(texts(page)).to_have_text(["Second", "Three"])
        expect(page.get_by_label("Message")).to_have_value("Meanwhile")
        press(page, "Previous version")
        expect(texts(page)).to_have_text(["First", "Two"])
        press(page, "Previous version")
        expect(texts(page)).to_have_text(["First", "One"])
    first, retried, edited = (reply.request for reply in engine.replies)
    assert turns(first) == turns(retried) == [("user", "First")]
    assert first.sampling.seed != retried.sampling.seed
    assert turns(edited) == [("user", "Second")]


def test_settings_and_files_reach_the_model_and_the_prefill_is_the_request_to_the_letter(browser):
    def attach(name, data):
        page.locator("#picker").set_input_files({"name": name, "mimeType": "text/plain", "buffer": data})

    engine = ScriptedEngine(says("Fine"))
    with scripted_page(browser, engine) as page:
        expect(page.get_by_role("button", name="Settings")).to_have_text("scripted")
        expect(page.get_by_text("The server reads as you type")).to_be_visible()
        press(page, "Settings")
        page.get_by_label("System prompt").fill("Be brief.")
        page.get_by_label("Temperature").fill("0.2")
        press(page, "Close")
        attach("windows.txt", "Grüße\r\naus Köln\r\n".encode("utf-16"))
        expect(page.locator("#files li")).to_have_count(1)
        for data, words in [("Köln".encode("cp1252"), "UTF-8"), (b"\0\1", "not a text"), (b"a" * 1_000_001, "1 MB")]:
            attach("other.txt", data)
            expect(page.get_by_role("alert")).to_contain_text(words)
        type_text(page, "Where? ")
        page.reload()
        expected = [("system", "Be brief."), ("user", "File: windows.txt\n\nGrüße\naus Köln\n\nWhere?")]
        wait_in(page, lambda: engine.prefills and turns(engine.prefills[-1]) == expected)
        press(page, "Send")
        wait_for_end(page)
        assert turns(engine.replies[0].request) == expected
        assert engine.replies[0].request.sampling.temperature == 0.2

        press(page, "Change")
        page.get_by_label("Let the server read as I type").uncheck()
        press(page, "Close")
        expect(page.get_by_text("The server reads as you type")).to_be_hidden()
        type_text(page, "A secret")
        page.wait_for_timeout(1000)
    assert not any("secret" in str(turns(prefill)) for prefill in engine.prefills)


def test_chats_are_renamed_exported_and_deleted_and_no_text_becomes_markup(browser):
    engine = ScriptedEngine([Commit(0, (0,), HOSTILE, reasoning=HOSTILE)])
    with scripted_page(browser, engine, width=320) as page:
        send(page, HOSTILE)
        wait_for_end(page)
        expect(page.locator(".assistant .text .plain")).to_have_count(0)
        expect(texts(page)).to_have_text([HOSTILE] * 2)
        expect(page.locator(".thinking p")).to_be_hidden()
        page.get_by_text("Thinking").click()
        expect(page.locator(".thinking p")).to_have_text(HOSTILE)
        send(page, "Sure?")
        wait_for_end(page, 2)
        assert not engine.replies[1].request.prompt.messages[1].reasoning

        press(page, "Chats")
        expect(page.locator("#chats .open")).to_have_count(1)
        assert page.locator("body img, body script, body a").count() == 0
        page.on("dialog", lambda dialog: dialog.accept("Köln / 北京"))
        press(page, "Rename")
        expect(page.locator("#chats .open")).to_have_text("Köln / 北京")
        with page.expect_download() as download:
            press(page, "Export")
        assert download.value.suggested_filename == "Köln 北京.md"
        assert download.value.path().read_text().startswith(f"# Köln / 北京\n\n## You\n\n{HOSTILE}\n\n## scripted\n")
        press(page, "Delete")
        expect(page.locator("#chats li")).to_have_count(0)
        page.reload()
        expect(page.get_by_label("Message")).to_be_enabled()
        expect(texts(page)).to_have_count(0)


def test_the_queue_and_the_prefill_are_shown_and_a_failure_is_marked(browser):
    admitted, prefilled = threading.Event(), threading.Event()
    steps = [Commit(4, (), ""), Queued(3, 6.0), admitted, Prefilled(1), prefilled, ([], "So")]
    engine = ScriptedEngine(steps, error=EdgespecError("the logits are not finite", code=SERVER_FAULT))
    with scripted_page(browser, engine) as page:
        send(page, "Hello")
        expect(page.get_by_role("status")).to_contain_text("number 3 in the queue")
        admitted.set()
        expect(page.get_by_role("status")).to_contain_text("25%")
        prefilled.set()
        expect(page.locator(".end")).to_contain_text("the logits are not finite")
        expect(texts(page)).to_have_text(["Hello", "So"])
        expect(page.get_by_role("button", name="Retry")).to_be_enabled()


def test_a_full_context_is_explained_and_the_chat_goes_on_without_its_oldest_part(browser):
    too_long = UsageError("serve with a larger --context", code=CONTEXT_LENGTH_EXCEEDED)
    engine = ScriptedEngine([], error=too_long)
    with scripted_page(browser, engine) as page:
        send(page, "Too long")
        expect(page.locator(".end")).to_contain_text("Edit it to make it shorter")
        engine.steps, engine.error = says("Yes"), None
        press(page, "Edit")
        send(page, "One")
        expect(texts(page)).to_have_text(["One", "Yes"])
        wait_for_end(page)

        engine.steps = [Commit(4095, (0,), "It is", finish_reason="length")]
        send(page, "Two")
        expect(page.locator(".end").last).to_contain_text("filled the model's context")
        expect(page.locator(".end").last).to_be_in_viewport()
        engine.steps = says(" so.")
        press(page, "Go on without the oldest part")
        expect(texts(page).last).to_have_text("It is so.")
        wait_for_end(page, 2)
        send(page, "Three")
        wait_for_end(page, 3)
        expect(page.locator("main")).not_to_contain_text("--context")
    continued, later = (turns(reply.request) for reply in engine.replies[-2:])
    assert continued == [("user", "Two"), ("assistant", "It is")]
    assert later == [("user", "Two"), ("assistant", "It is so."), ("user", "Three")]


def test_two_tabs_on_one_chat_lose_nothing(browser):
    finish = threading.Event()
    engine = ScriptedEngine([([], "A"), finish, ([], "B")])
    with scripted_page(browser, engine) as page:
        send(page, "One")
        expect(texts(page)).to_have_text(["One", "A"])
        other = page.context.new_page()
        other.goto(page.url)
        expect(texts(other)).to_have_text(["One", "A"])
        type_text(page, "T")
        type_text(other, "Unsent in the second tab")
        finish.set()
        wait_for_end(page)
        send(page, "Two")
        type_text(other, "Unsent in the second tab.")
        for tab in (page, other):
            wait_for_end(tab, 2)
            tab.reload()
            expect(texts(tab)).to_have_text(["One", "AB", "Two", "AB"])
        expect(other.get_by_label("Message")).to_have_value("Unsent in the second tab.")
        other.close()
        expect(page.get_by_label("Message")).to_have_value("Unsent in the second tab.")
    assert len(engine.replies) == 2


@pytest.mark.long
def test_a_draft_outlives_its_tab_whether_another_tab_has_replaced_it_or_gone_on_from_it(browser):
    def another_tab(shows):
        tab = page.context.new_page()
        tab.goto(page.url)
        expect(tab.get_by_label("Message")).to_have_value(shows)
        return tab

    with scripted_page(browser, ScriptedEngine(says("Yes"))) as page:
        type_text(page, "Dear")
        other = another_tab("Dear")
        type_text(other, "Dear Ann, a letter.")
        expect(page.get_by_label("Message")).to_have_value("Dear Ann, a letter.")
        send(page, "Something else")
        wait_for_end(page)
        other.close()
        another_tab("Dear Ann, a letter.")


def test_an_edit_shows_its_branch_leaves_the_drafts_file_and_is_not_dropped_unasked(browser):
    with scripted_page(browser, ScriptedEngine(says("Yes"))) as page:
        send(page, "One")
        wait_for_end(page)
        press(page, "Retry")
        expect(page.get_by_text("2/2")).to_be_visible()
        send(page, "Two")
        wait_for_end(page, 2)
        page.locator("#picker").set_input_files({"name": "a.txt", "mimeType": "text/plain", "buffer": b"A"})
        expect(page.locator("#files li")).to_have_count(1)
        press(page, "Edit")
        type_text(page, "Three")
        press(page, "Cancel")  # Playwright answers the question with no.
        page.locator('[aria-label="Previous version"]:visible').click()
        press(page, "Send")
        expect(texts(page)).to_have_text(["One", "Yes", "Three", "Yes"])
        expect(page.locator(".user .file")).to_have_count(0)
        expect(page.locator("#files li")).to_have_count(1)


def test_a_reply_that_was_cut_off_in_code_stays_in_view_and_is_exported_closed_and_marked(browser):
    with scripted_page(browser, ScriptedEngine([([], "```\n" + "line\n" * 99 + "end"), threading.Event()])) as page:
        send(page, "One")
        expect(texts(page).last).to_contain_text("end")
        press(page, "Stop")
        page.set_viewport_size({"width": 390, "height": 500})
        expect(page.get_by_role("button", name="Continue")).to_be_in_viewport()
        press(page, "Chats")
        with page.expect_download() as download:
            press(page, "Export")
        assert download.value.path().read_text().endswith("end\n```\n\n*You stopped this reply.*\n")


def test_a_message_that_could_not_be_saved_is_saved_with_the_next(browser):
    with scripted_page(browser, ScriptedEngine(says("Yes"))) as page:
        page.evaluate("""() => {
            window.put = IDBObjectStore.prototype.put;
            IDBObjectStore.prototype.put = () => { throw new DOMException("full", "QuotaExceededError") };
        }""")
        send(page, "One")
        wait_for_end(page)
        expect(page.get_by_role("alert")).to_contain_text("cannot be saved")
        press(page, "Chats")
        expect(page.get_by_role("button", name="Export")).to_be_visible()
        press(page, "Close")
        page.evaluate("void (IDBObjectStore.prototype.put = window.put)")
        send(page, "Two")
        wait_for_end(page, 2)
        page.reload()
        expect(texts(page)).to_have_text(["One", "Yes", "Two", "Yes"])


def test_chats_of_format_1_are_moved_and_a_damaged_one_is_left(browser):
    messages = [{"role": "user", "pieces": [["Kept", False]]}, {"role": "assistant", "pieces": [["*Yes*", False]]}]
    stored = {"edgespec.chat.1.1": json.dumps({"id": "1", "messages": messages}), "edgespec.chat.1.2": "{"}
    with scripted_page(browser, ScriptedEngine([])) as page:
        page.evaluate("stored => void Object.assign(localStorage, stored)", stored)
        page.reload()
        press(page, "Chats")
        press(page, "Kept")
        expect(page.locator(".assistant em")).to_have_text("Yes")
        assert page.evaluate("keys => keys.map(key => localStorage.getItem(key))", list(stored)) == [None, "{"]


def test_the_page_follows_the_phones_light_and_dark_and_can_be_installed(browser):
    with scripted_page(browser, ScriptedEngine([])) as page:
        for scheme, colour in {"light": "rgb(255, 255, 255)", "dark": "rgb(22, 24, 28)"}.items():
            page.emulate_media(color_scheme=scheme)
            expect(page.locator("body")).to_have_css("background-color", colour)
        devtools = page.context.new_cdp_session(page)
        manifest = devtools.send("Page.getAppManifest")
        assert manifest["errors"] == []
        (icon,) = json.loads(manifest["data"])["icons"]
        assert (
            page.evaluate("async url => (await createImageBitmap(await (await fetch(url)).blob())).width", icon["src"])
            == 512
        )
