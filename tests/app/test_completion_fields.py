"""What the fields of a chat or text completion mean to the engine, and how its output comes back. No model runs."""

import json

import openai
import pytest

from edgespec.core import prompt
from edgespec.core.messages import Commit
from edgespec.core.prompt import TextPrompt, TokensPrompt, ToolCall
from tests.app.test_app import CITY, FRANCE, chat

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def client(scripted_client, engine):
    return scripted_client


@pytest.fixture
def request_for(client, engine):
    """Sends a chat with the given fields, and returns the request that reached the engine."""

    def request_for(**fields):
        client.post("/chat/completions", body={"messages": FRANCE} | fields, cast_to=object)
        return engine.replies[-1].request

    return request_for


def test_a_seed_of_minus_one_is_random_and_any_other_is_kept(request_for):
    assert len({request_for(seed=-1).sampling.seed for _ in range(3)}) == 3
    assert [request_for(seed=seed).sampling.seed for seed in (0, 7.0, -2)] == [0, 7, 2**64 - 2]


@pytest.mark.parametrize(
    ("as_sent", "as_meant"),
    [
        ({"max_tokens": -1}, {}),
        ({"max_tokens": 6.0, "top_k": 4.0, "n": 1.0}, {"max_tokens": 6, "top_k": 4}),
        ({"max_completion_tokens": 6, "max_tokens": 9}, {"max_tokens": 6}),
        ({"n_predict": 6}, {"max_tokens": 6}),
        ({"logprobs": True, "top_logprobs": 2.0}, {"logprobs": True, "top_logprobs": 2}),
        ({"stop": ""}, {}),
        ({"stop": ["", "END", None]}, {"stop": "END"}),
        ({"repeat_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"verbosity": "low", "store": True, "model": "gpt-5", "response_format": {}}, {"model": "gpt-5"}),
        ({"reasoning": {"effort": "low"}}, {"reasoning_effort": "low"}),
        ({"reasoning": {"enabled": False}}, {"chat_template_kwargs": {"enable_thinking": False}}),
        ({"messages": [{"role": "user", "content": "Hi \ud83d"}]}, {"messages": [{"role": "user", "content": "Hi �"}]}),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_field_is_taken_as_its_sender_means_it(client, engine, as_sent, as_meant):
    for fields in (as_sent, as_meant):
        # The client itself cannot encode half an emoji.
        client.post("/chat/completions", content=json.dumps({"messages": FRANCE, "seed": 1} | fields), cast_to=object)
    sent, meant = (reply.request for reply in engine.replies)
    assert repr(sent) == repr(meant)


def test_limits_stops_and_penalties_reach_the_engine(request_for):
    stops = [f"stop {index}" for index in range(17)]
    request = request_for(max_completion_tokens=6, stop=stops, repeat_penalty=1.1)
    assert (request.max_tokens, list(request.stop), request.sampling.repetition_penalty) == (6, stops, 1.1)


@pytest.mark.parametrize(("effort", "thinks"), [("none", False), ("medium", True)])
def test_the_reasoning_effort_reaches_the_chat_template(request_for, effort, thinks):
    variables = json.loads(request_for(reasoning_effort=effort).prompt.template_variables)
    assert variables == {"enable_thinking": thinks, "reasoning_effort": effort}


@pytest.mark.parametrize("strictness", [{}, {"strict": None}, {"strict": False}, {"strict": True}])
def test_schemas_and_tools_are_strict_only_if_they_say_so(request_for, strictness):
    request = request_for(
        response_format={"type": "json_schema", "json_schema": {"name": "city", "schema": CITY, **strictness}},
        tools=[{"type": "function", "function": {"name": "f", "parameters": CITY, **strictness}}],
    )
    assert request.strict_schema == request.tools[0].strict == (strictness == {"strict": True})


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_past_thinking_is_read_under_either_name(request_for, name):
    messages = [*FRANCE, {"role": "assistant", "content": "Paris", name: "Hmm"}, *FRANCE]
    assert request_for(messages=messages).prompt.messages[1].reasoning == "Hmm"


def test_a_last_message_of_the_assistant_is_continued_only_on_request(request_for):
    messages = [*FRANCE, {"role": "assistant", "content": "It is"}]
    assert not request_for(messages=messages).prompt.continue_final_message
    assert request_for(messages=messages, continue_final_message=True).prompt.continue_final_message


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": 6.5}, "max_tokens is 6.5"),
        ({"max_tokens": -2}, "max_tokens is -2"),
        ({"seed": "a"}, "seed is 'a'"),
        ({"stop": [5]}, "stop string"),
        ({"reasoning_effort": "lots"}, "reasoning_effort is 'lots'"),
        ({"add_generation_prompt": False}, "add_generation_prompt is not supported"),
        ({"continue_final_message": True}, "no text to continue"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_value_with_no_meaning_is_refused_by_name(request_for, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        request_for(**fields)


def test_each_of_a_list_of_prompts_gets_its_choices_in_order(client, engine):
    answer = client.completions.create(model="any", prompt=["a", [5, 6]], n=2, seed=9)
    requests = [reply.request for reply in engine.replies]
    assert [request.prompt for request in requests] == [TextPrompt("a")] * 2 + [TokensPrompt((5, 6))] * 2
    seeds = [request.sampling.seed for request in requests]
    assert seeds[0] == 9 != seeds[1]
    assert seeds[:2] == seeds[2:]
    assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
    with pytest.raises(openai.BadRequestError, match="limit of 16 choices"):
        client.completions.create(model="any", prompt=["a"] * 9, n=2)


@pytest.mark.parametrize(("fields", "limit"), [({}, 16), ({"n_predict": -1}, 16), ({"max_tokens": -1}, None)])
def test_a_text_completion_has_16_tokens_unless_it_asks_for_no_limit(client, engine, fields, limit):
    client.completions.create(model="any", prompt="a", extra_body=fields)
    assert engine.replies[0].request.max_tokens == limit


def test_many_choices_check_their_prompt_once(client, engine, monkeypatch):
    checked = []
    monkeypatch.setattr(prompt, "_check_tools", checked.append)
    chat(client, n=16, tools=[{"type": "function", "function": {"name": f"f{index}"}} for index in range(128)])
    assert len({reply.request.sampling.seed for reply in engine.replies}) == 16
    assert len(checked) == 1


def test_thinking_calls_and_cached_tokens_come_back_whole_and_streamed(client, engine):
    calls = [ToolCall("a", "f", '{"x": 1}'), ToolCall("b", "g", "{}")]
    engine.steps = [
        Commit(9, (0,), "", reasoning="Hmm", cached_tokens=7),
        Commit(10, (0,), "", tool_calls=(calls[0],)),
        Commit(11, (0,), "", tool_calls=(calls[1],), finish_reason="tool_calls"),
    ]
    with client.chat.completions.stream(model="any", messages=FRANCE, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for answer in (chat(client), streamed):
        message = answer.choices[0].message
        assert message.reasoning == message.reasoning_content == "Hmm"
        assert [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls] == calls
        assert answer.usage.prompt_tokens_details.cached_tokens == 7


def test_any_name_means_the_one_model_whose_context_is_listed(client):
    (listed,) = client.models.list()
    assert (listed.id, listed.max_model_len, listed.context_length) == ("scripted", 4096, 4096)
    assert client.models.retrieve("openai/gpt-5") == listed
    assert client.chat.completions.create(model="gpt-5", messages=FRANCE).model == "scripted"
