"""Markdown, its direction, and the colours of drafted tokens."""

import threading

import pytest
from playwright.sync_api import expect

from edgespec.app.chat_page.markdown import MAX_CHARACTERS, render_markdown
from edgespec.core.errors import UsageError
from edgespec.core.messages import Commit
from tests.app.scripted_engine import ScriptedEngine
from tests.page.browsing import scripted_page, send, wait_for_end

HEBREW = "אני לומד Python כבר שנה!"


def html_of(text):
    return "".join(block["html"] for block in render_markdown({"text": text})["blocks"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("~~~\n*a*\n~~~", "<pre><code>*a*\n</code></pre>"),
        ("_so_", "<em>so</em>"),
        ("a | b\n:-|-:\n1 \\| 2 | 3", '<td class="left">1 | 2</td>\n<td class="right">3</td>'),
        ("```print(1)", "<pre><code>print(1)\n</code></pre>"),
        ("- a\n  ```python title=a.py\n  b\n  ```", "<li>a<pre><code>python title=a.py\nb\n</code></pre>"),
        ("```one line```\nafter", "<code>one line</code><br>\nafter"),
        ("<b>a</b> [a](javascript:b) [c](/d)", "&lt;b&gt;a&lt;/b&gt; [a](javascript:b) [c](/d)"),
        ("![a](https://example.org)", '!<a href="https://example.org" target="_blank" rel="noopener noreferrer">a</a>'),
        ("[1]: https://example.org", "[1]: https://example.org"),
        (">" * 500 + " <deep>", "&gt; &lt;deep&gt;"),
        ("a | b\n-|-\n`x | y` | z", "`x | y` | z"),
        ("~~~ x = 1 ~~~", "x = 1"),
        pytest.param(("|a" * 256 + "\n" + "|-" * 256 + "\n" + "a\n" * 256 + "\n") * 120, "<pre>|a|a", id="vast tables"),
        ("half \ud83d", "half \ufffd"),
    ],
)
def test_markdown_is_commonmark_with_tables_and_drops_no_text(text, expected):
    assert expected in html_of(text)


def test_blocks_say_where_they_start_and_the_size_is_limited():
    blocks = render_markdown({"text": "# A\r\n\r\n- b\n- c\n\n---\nd"})["blocks"]
    assert [block["line"] for block in blocks] == [0, 2, 5, 6]
    with pytest.raises(UsageError, match="200,000 characters"):
        html_of("a" * (MAX_CHARACTERS + 1))


def test_each_paragraph_takes_its_own_direction(browser):
    # Whether the first word is painted to the right of the last, for each of the element's lines.
    starts_at_right = """node => {
        const text = document.createTreeWalker(node, NodeFilter.SHOW_TEXT).nextNode();
        const x = (offset) => {
            const range = new Range();
            range.setStart(text, offset);
            range.setEnd(text, offset + 1);
            return range.getBoundingClientRect().x;
        };
        let start = 0;
        return text.data.split("\\n").map((line) => {
            start += line.length + 1;
            return x(start - line.length - 1) > x(start - 3);
        });
    }"""
    with scripted_page(browser, ScriptedEngine([([], f"{HEBREW}\n\nIn English")])) as page:
        send(page, f"{HEBREW}\nIn English")
        expect(page.locator(".assistant .text p")).to_have_count(2)
        assert page.locator(".user .text").evaluate(starts_at_right) == [True, False]
        assert [each.evaluate(starts_at_right) for each in page.locator(".assistant .text p").all()] == [
            [True],
            [False],
        ]


@pytest.mark.long
def test_a_code_block_stays_scrolled_while_it_streams_and_nothing_overflows_a_narrow_screen(browser):
    more = threading.Event()
    table = "|" + " a long heading |" * 6 + "\n|" + "-|" * 6
    steps = [([], f"One\n\nTwo\n\n{table}\n\n{'w' * 99}\n\n```\n{'x' * 200}\n"), more, ([], "y\n```\n\n1. Done")]
    with scripted_page(browser, ScriptedEngine(steps), width=320) as page:
        send(page, "w" * 99)
        page.locator(".assistant pre").evaluate("code => { code.scrollLeft = 300 }")
        more.set()
        expect(page.locator(".assistant ol li")).to_have_text("Done")
        assert page.locator(".assistant pre").evaluate("code => code.scrollLeft") == 300
        expect(page.locator(".assistant .text > div")).to_have_count(6)
        assert page.locator("main").evaluate("list => list.scrollWidth") == 320


def test_drafts_are_coloured_by_their_source_inside_the_formatting(browser):
    def commit(*pieces):
        """The last piece is the target's own."""
        texts = [text for text, _ in pieces]
        ends = tuple(len("".join(texts[: index + 1]).encode()) for index in range(len(pieces) - 1))
        sources = tuple(source for _, source in pieces[:-1])
        drafted = {"accepted": len(ends), "accepted_bytes": ends[-1], "accepted_ends": ends, "sources": sources}
        return Commit(0, (0,) * len(pieces), "".join(texts), **drafted)

    steps = [
        commit(("The **Rhône", "device"), (" flows**", "server_model"), (" the", None)),
        commit((" the 🌊", "server_lookup"), (" the\\_", None)),
        commit(("end\n\n```python\nprint", "device"), ("(1)\n```", None)),
    ]
    with scripted_page(browser, ScriptedEngine(steps)) as page:
        send(page, "hi")
        wait_for_end(page)
        expect(page.locator(".assistant pre")).to_have_text("print(1)")
        expect(page.locator("mark")).to_have_count(0)
        page.get_by_role("switch").check()
        marks = page.locator(".text mark").evaluate_all(
            "marks => marks.map(mark => [mark.textContent, mark.className])"
        )
        assert marks == [
            ["The ", "device"],
            ["Rhône", "device"],
            [" flows", "server_model"],
            [" the 🌊", "server_lookup"],
            ["end", "device"],
            ["print", "device"],
        ]
        expect(page.locator(".text strong")).to_have_text("Rhône flows")
        expect(page.locator(".figures")).to_contain_text("57% drafted")  # 4 of the 7 tokens.
        assert (
            len(
                {mark.evaluate("mark => getComputedStyle(mark).backgroundColor") for mark in page.locator("mark").all()}
            )
            == 3
        )
