"""Popular client libraries, at their default settings, against `edgespec serve --http` with a real model.

Each library runs in a program of its own, in programs/, once for each API that it can use.
"""

import json
import os
import shutil
import subprocess

import pytest

from tests.clients.environment import node_command, python_command
from tests.conftest import serving

pytestmark = pytest.mark.long

# For each program and route, the class of error that the library makes of a prompt that is too long.
CONTEXT_ERRORS = {
    ("use_agents.py", "responses"): "BadRequestError",
    ("use_agents.py", "chat"): "BadRequestError",
    ("use_pydantic_ai.py", "responses"): "ModelContextWindowExceededError",
    ("use_pydantic_ai.py", "chat"): "ModelContextWindowExceededError",
    ("use_pydantic_ai.py", "anthropic"): "ModelContextWindowExceededError",
    ("use_langchain.py", "chat"): "OpenAIContextOverflowError",
    ("use_langchain.py", "anthropic"): "AnthropicContextOverflowError",
    ("use_langchain.py", "ollama"): "ResponseError",
    ("use_litellm.py", "chat"): "ContextWindowExceededError",
    ("use_litellm.py", "anthropic"): "ContextWindowExceededError",
    # litellm has no class for this error from Ollama, whatever its words.
    ("use_litellm.py", "ollama"): "BadRequestError",
    ("use_ai.mjs", "responses"): "AI_APICallError",
    ("use_ai.mjs", "chat"): "AI_APICallError",
    ("use_ai.mjs", "anthropic"): "AI_APICallError",
}
# These keep the libraries from sending traces, and from downloading price lists.
NO_OTHER_TRAFFIC = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
}


@pytest.fixture(scope="module")
def url():
    with serving("--http=127.0.0.1:0", "--context=2048") as daemon:
        yield daemon.http.address


@pytest.fixture(scope="module", params=CONTEXT_ERRORS, ids="-".join)
def client(request):
    return request.param


@pytest.fixture(scope="module")
def result_of(client, url, tmp_path_factory):
    """Runs the program, and returns a function that gives the result of one of its tasks."""
    program, route = client
    if program.endswith(".mjs") and not shutil.which("npm"):
        pytest.skip("there is no npm; install Node.js")
    command = node_command(program) if program.endswith(".mjs") else python_command(program)
    # None of the user's own keys, proxies or configuration files reaches the program.
    home = tmp_path_factory.mktemp("home")
    environment = NO_OTHER_TRAFFIC | {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": "unused",
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "unused",
        "OLLAMA_API_BASE": url,
    }
    output = subprocess.check_output([*command, route, url], env=environment, cwd=home, text=True)
    results = json.loads(output.splitlines()[-1])

    def result_of(task):
        if "failure" in results[task]:
            pytest.fail(results[task]["failure"], pytrace=False)
        return results[task]["value"]

    return result_of


def test_a_plain_reply_has_text_and_usage(result_of):
    text, prompt_tokens = result_of("plain")
    assert text
    # The template's 30 tokens, and the question's 7.
    assert prompt_tokens == 37


def test_a_streamed_reply_has_text(result_of):
    assert "".join(result_of("streamed"))


def test_a_tool_is_run_and_its_result_is_answered(result_of):
    result = result_of("tool_loop")
    assert result["cities"]
    assert set(result["cities"]) <= {"Bern", "Oslo"}
    assert result["answer"]


def test_structured_output_follows_its_schema(result_of):
    city = result_of("structured")
    assert (city["name"] in ("Paris", "Lyon"), type(city["is_capital"])) == (True, bool)


def test_a_prompt_that_is_too_long_raises_the_librarys_own_error(result_of, client):
    error = result_of("too_long")
    assert CONTEXT_ERRORS[client] in error["classes"]
    assert "shorten the prompt" in error["message"]
