"""The operator's name for the model, system prompt and cap on replies."""

import json
import ssl
from datetime import date
from types import SimpleNamespace

import openai
import pytest

import edgespec
from edgespec.cli import config, serve
from edgespec.core.messages import Open
from edgespec.core.prompt import ChatPrompt, Message, TextPrompt
from edgespec.server import operator_rules
from edgespec.server.operator_rules import OperatorRules
from edgespec.server.startup import TargetSettings, load_target
from edgespec.wire.address import parse_servers
from tests.server.fleet import at, daemon, pair, target, until, whole

HANDBOOK = "The office opens at nine, and the café on the roof closes at four. " * 5


def encode_as_bytes(request, header=""):
    prompt = request.prompt
    text = header + "".join(f"<{m.role}>{m.text}" for m in prompt.messages) if prompt.is_chat else prompt.text
    return request.with_token_ids(tuple(text.encode()))


@pytest.mark.parametrize(
    ("prompt", "text", "shared"),
    [
        (ChatPrompt.from_text("a"), "<system>Be kind.<user>a", "<system>Be kind."),
        (
            ChatPrompt((Message.from_text("system", "Be brief."), Message.from_text("user", "Hi"))),
            "<system>Be kind.\n\nBe brief.<user>Hi",
            "<system>Be kind.",
        ),
        (TextPrompt("Once"), "Once", ""),
    ],
)
def test_the_system_prompt_starts_each_chat_and_only_it_is_shared(prompt, text, shared):
    encoded = OperatorRules(encode_as_bytes, "Be kind.", None).encode(Open(prompt))
    assert (bytes(encoded.prompt_token_ids).decode(), encoded.shared_tokens) == (text, len(shared))


def test_the_shared_prefix_follows_a_template_that_writes_the_date(monkeypatch):
    calendar = SimpleNamespace()
    monkeypatch.setattr(operator_rules, "date", calendar)
    rules = OperatorRules(lambda request: encode_as_bytes(request, str(calendar.today())), "Be kind.", None)
    for day in (1, 2):
        calendar.today = lambda day=day: date(2030, 1, day)
        assert bytes(rules.shared_prefix).decode() == f"2030-01-0{day}<system>Be kind."


@pytest.mark.parametrize(("asked", "cap", "given"), [(None, 8, 8), (3, 8, 3), (9, 8, 8), (None, None, None)])
def test_the_cap_lowers_max_tokens_and_never_raises_it(asked, cap, given):
    encoded = OperatorRules(encode_as_bytes, "", cap).encode(Open(ChatPrompt.from_text("a"), max_tokens=asked))
    assert (encoded.max_tokens, encoded.shared_tokens) == (given, 0)


def system_prompt_of(folder, settings):
    (folder / "e.toml").write_text(settings)
    return serve._read_system_prompt(config.resolve(serve.add_arguments, ["--config", str(folder / "e.toml")]))


def test_only_a_setting_that_can_name_a_file_is_taken_for_one(tmp_path):
    (tmp_path / "notes").write_text("Be brief.\n")
    assert system_prompt_of(tmp_path, 'system_prompt_file = "notes"') == "Be brief."
    for text in ("Answer from the file README.md", str(tmp_path / "notes")):
        assert system_prompt_of(tmp_path, f"system_prompt = '{text}'") == text
    (tmp_path / "e.toml").write_text('alias = "m.gguf"')
    assert config.resolve(serve.add_arguments, ["--config", str(tmp_path / "e.toml")]).alias == "m.gguf"


def test_a_system_prompt_that_is_missing_empty_doubled_or_too_long_is_refused_at_the_start(tmp_path):
    (tmp_path / "empty").write_text("\n")
    for settings, words in [
        ('system_prompt_file = "missing"', "cannot read"),
        ('system_prompt_file = "empty"', "is empty"),
        ('system_prompt_file = "empty"\nsystem_prompt = "Be brief."', "keep one"),
    ]:
        with pytest.raises(edgespec.UsageError, match=words):
            system_prompt_of(tmp_path, settings)
    with pytest.raises(edgespec.UsageError, match=r"system prompt .* context .* 32"):
        load_target(target(), "tiny", TargetSettings(threads=1, context=32, system_prompt=HANDBOOK))


def test_an_office_has_its_name_its_cap_and_one_cached_system_prompt_and_logs_its_users(tmp_path, capfd):
    urls = {name: pair(tmp_path / "keys", name) for name in ("ann", "bob", "eve")}
    (tmp_path / "handbook.md").write_text(HANDBOOK, "utf-16")
    settings = 'alias = "office"\nmax_tokens = 5\nsystem_prompt_file = "handbook.md"\ncredentials = "keys"'
    (tmp_path / "e.toml").write_text(settings)
    trust = ssl.create_default_context(cafile=tmp_path / "keys" / "certificate.pem")
    question = "What is the combination of the safe?"

    def ask(name):
        http = openai.DefaultHttpxClient(verify=trust, trust_env=False)
        key = parse_servers(urls[name])[0].token
        with openai.OpenAI(base_url=f"{process.http.address}/v1", api_key=key, http_client=http) as client:
            assert [model.id for model in client.models.list()] == ["office"]
            messages = [{"role": "user", "content": question}]
            schema = {"type": "json_schema", "json_schema": {"name": "long", "schema": {"const": HANDBOOK}}}
            reply = client.chat.completions.create(model="office", messages=messages, response_format=schema)
        assert (reply.model, reply.usage.completion_tokens, reply.choices[0].finish_reason) == ("office", 5, "length")
        return reply.usage.prompt_tokens

    with daemon("--config", tmp_path / "e.toml", "--http=127.0.0.1:0") as process:
        prompt_tokens = ask("ann")
        ask("bob")
        with edgespec.connect(at(urls["eve"], process.address)) as client:
            first, again = (whole(client, question, max_tokens=1) for _ in range(2))
        process.terminate()
        until(lambda: process.poll() is not None)

    printed = capfd.readouterr().err
    assert f"system prompt: {first.cached_tokens} tokens" in printed
    assert len(HANDBOOK.split()) <= first.cached_tokens <= prompt_tokens - len(question.split())
    assert (first.model, again.cached_tokens) == ("office", prompt_tokens - 1)
    names = [json.loads(line)["device"] for line in printed.splitlines() if "reply ended" in line]
    assert names == ["ann", "bob", "eve", "eve"]
