"""How a streamed reply is printed."""

from types import SimpleNamespace

from edgespec.cli.terminal import print_reply


def chunk(text, accepted_text):
    return SimpleNamespace(text=text, accepted_text=accepted_text)


def test_only_accepted_draft_tokens_are_green_and_no_color_turns_that_off(monkeypatch, capsys):
    reply = [chunk("The", ""), chunk(" sea is salty", " sea is")]
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("NO_COLOR", "")
    print_reply(reply)
    assert capsys.readouterr().out == "The\x1b[32m sea is\x1b[0m salty\n"

    monkeypatch.setenv("NO_COLOR", "1")
    print_reply(reply)
    assert capsys.readouterr().out == "The sea is salty\n"
