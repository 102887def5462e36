import asyncio

from agents import Agent, ModelSettings, Runner, function_tool, set_default_openai_api, set_tracing_disabled
from tasks import QUESTION, ROUTE, WEATHER_QUESTION, City, cities_asked, report, weather

# The address is in OPENAI_BASE_URL.
set_tracing_disabled(True)
if ROUTE == "chat":
    set_default_openai_api("chat_completions")
run = asyncio.Runner().run


def ask(prompt):
    result = run(Runner.run(Agent(name="assistant"), prompt))
    return result.final_output, result.context_wrapper.usage.input_tokens


async def streamed():
    events = Runner.run_streamed(Agent(name="assistant"), QUESTION).stream_events()
    raw = [event.data async for event in events if event.type == "raw_response_event"]
    return [event.delta for event in raw if event.type == "response.output_text.delta"]


def tool_loop():
    tool = function_tool(weather, is_enabled=lambda context, agent: not cities_asked)
    agent = Agent(name="assistant", tools=[tool], model_settings=ModelSettings(tool_choice="weather"))
    return run(Runner.run(agent, WEATHER_QUESTION)).final_output


def structured():
    return run(Runner.run(Agent(name="assistant", output_type=City), QUESTION)).final_output


report(ask, lambda: run(streamed()), tool_loop, structured)
