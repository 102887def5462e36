"""In Ollama's and Anthropic's APIs, a chat that ends with the assistant's text asks for that text to be continued."""

from edgespec.app.exchange import Json
from edgespec.core.messages import Open
from edgespec.core.reply_settings import make_request


def make_chat_request(messages: list[Json], settings: Json) -> Open:
    """`messages` have OpenAI's shape, and there is at least one."""
    last = messages[-1]
    if last["role"] != "assistant" or last["tool_calls"]:
        return make_request(messages, settings)
    # Some apps send the empty message that they are about to fill.
    if not last["content"]:
        return make_request(messages[:-1], settings)
    return make_request(messages, settings | {"continue_final_message": True})
