import json

import litellm
from tasks import QUESTION, ROUTE, URL, WEATHER_QUESTION, City, report, weather

MODEL, API_BASE = {
    "chat": ("openai/any", f"{URL}/v1"),
    "anthropic": ("anthropic/any", URL),
    "ollama": ("ollama_chat/any", URL),
}[ROUTE]
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Bern", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "weather", "description": weather.__doc__, "parameters": PARAMETERS}}


def complete(prompt, *later_messages, **settings):
    messages = [{"role": "user", "content": prompt}, *later_messages]
    return litellm.completion(MODEL, messages, api_base=API_BASE, **settings)


def ask(prompt):
    response = complete(prompt)
    return response.choices[0].message.content, response.usage.prompt_tokens


def streamed():
    return [chunk.choices[0].delta.content or "" for chunk in complete(QUESTION, stream=True)]


def tool_loop():
    forced = {"type": "function", "function": {"name": "weather"}}
    calling = complete(WEATHER_QUESTION, tools=[TOOL], tool_choice=forced).choices[0].message
    # Ollama's API cannot force a call, so its second turn may need one that is written here.
    if ROUTE == "ollama" and not calling.tool_calls:
        call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Bern"}'}}
        calling = litellm.Message(content="", tool_calls=[call])
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": weather(**json.loads(call.function.arguments))}
        for call in calling.tool_calls
    ]
    settings = {} if ROUTE == "ollama" else {"tools": [TOOL], "tool_choice": "none"}
    return complete(WEATHER_QUESTION, calling, *results, **settings).choices[0].message.content


def structured():
    return City.model_validate_json(complete(QUESTION, response_format=City).choices[0].message.content)


report(ask, streamed, tool_loop, structured)
