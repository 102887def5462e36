from pydantic_ai import Agent
from tasks import QUESTION, ROUTE, WEATHER_QUESTION, City, cities_asked, report, weather

# The address is in OPENAI_BASE_URL or ANTHROPIC_BASE_URL.
MODEL = {"responses": "openai:any", "chat": "openai-chat:any", "anthropic": "anthropic:any"}[ROUTE]


def ask(prompt):
    result = Agent(MODEL).run_sync(prompt)
    return result.output, result.usage.input_tokens


def streamed():
    return list(Agent(MODEL).run_stream_sync(QUESTION).stream_text(delta=True, debounce_by=None))


def tool_loop():
    def settings(context):
        return {"tool_choice": "none" if cities_asked else ["weather"]}

    return Agent(MODEL, tools=[weather], model_settings=settings).run_sync(WEATHER_QUESTION).output


def structured():
    return Agent(MODEL, output_type=City).run_sync(QUESTION).output


report(ask, streamed, tool_loop, structured)
