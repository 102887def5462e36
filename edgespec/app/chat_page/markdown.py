"""Renders a reply's Markdown for the page: CommonMark with tables and strikethrough, and no HTML of the text's own.

The result is a list of top-level blocks, so that a page which streams can ask again for the last few only.
"""

import re
from collections.abc import Sequence
from html import escape

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_core import StateCore
from markdown_it.token import Token

from edgespec.app.body_fields import read_text
from edgespec.app.exchange import Json
from edgespec.core.errors import UsageError
from edgespec.core.reply_settings import mend_text

MAX_CHARACTERS = 200_000
_MAX_NESTING = 40
# A table's missing cells are filled in, so a short text can make a great many tokens.
_MAX_BLOCK_TOKENS = 30_000
_CELL_BORDER = re.compile(r"(?<!\\)\|")
_LINK = re.compile("https?://|mailto:", re.IGNORECASE)
_LANGUAGE = re.compile(r"[\w+#.-]*")
_LINE_BREAK = re.compile("\r\n?|\n")
# Each of these takes its direction from its own first letter.
_DIRECTED = ("p", "h1", "h2", "h3", "h4", "h5", "h6", "ul", "ol", "blockquote", "table")


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_LINK.match(url))


class _TooManyTokens(Exception):
    pass


def _check_size(state: StateBlock | StateCore, *_: object) -> bool:
    """A rule that matches nothing."""
    if len(state.tokens) > _MAX_BLOCK_TOKENS:
        raise _TooManyTokens
    return False


# An image would be an outside request, and a reference's definition would vanish from the text.
_PARSER = _Parser("js-default", {"breaks": True, "maxNesting": _MAX_NESTING}).disable(["image", "reference"])
_PARSER.block.ruler.before("table", "size", _check_size)
_PARSER.core.ruler.after("block", "size", _check_size)  # type: ignore[arg-type]


def render_markdown(body: Json) -> Json:
    """Returns the HTML of each block of the body's `text`, with the line at which it starts."""
    text = mend_text(read_text(body, "text"))
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"the text has over {MAX_CHARACTERS:,} characters; show it as it is")
    try:
        tokens = _PARSER.parse(text)
    except _TooManyTokens:
        return {"blocks": [_unformatted(0, text)]}
    blocks: list[list[Token]] = []
    for token in tokens:
        if token.level == 0 and token.nesting >= 0:
            blocks.append([])
        blocks[-1].append(token)
    lines = _LINE_BREAK.split(text)
    return {"blocks": [_render_block(block, lines) for block in blocks]}


def _unformatted(line: int, source: str) -> Json:
    return {"line": line, "html": f"<pre>{escape(source)}</pre>"}


def _drops_text(token: Token, lines: Sequence[str]) -> bool:
    """The parser drops what lies too deep, and cells that have no heading."""
    if token.type == "table_open" and token.map:
        heading, _, *rows = (
            len(_CELL_BORDER.findall(line.strip("> \t").strip("|"))) for line in lines[slice(*token.map)]
        )
        return max(rows, default=0) > heading
    return token.level >= _MAX_NESTING - 1


def _render_block(tokens: Sequence[Token], lines: Sequence[str]) -> Json:
    assert tokens[0].map
    first_line, end_line = tokens[0].map
    if any(_drops_text(token, lines) for token in tokens):
        return _unformatted(first_line, "\n".join(lines[first_line:end_line]))
    if tokens[0].tag in _DIRECTED:
        tokens[0].attrSet("dir", "auto")
    for token in tokens:
        # The renderer would drop whatever follows a fence's opening, so what is not a language's name becomes code.
        if token.type == "fence" and not _LANGUAGE.fullmatch(token.info.strip()):
            token.content = f"{token.info.strip()}\n{token.content}"
            token.info = ""
        # The page's content security policy allows no style attribute.
        if style := token.attrs.pop("style", None):
            token.attrSet("class", str(style).removeprefix("text-align:"))
        for child in token.children or ():
            if child.type == "link_open":
                child.attrs |= {"target": "_blank", "rel": "noopener noreferrer"}
    return {"line": first_line, "html": _PARSER.renderer.render(tokens, _PARSER.options, {})}
