from langchain.chat_models import init_chat_model
from langchain.messages import AIMessage, HumanMessage
from langchain.tools import tool
from tasks import QUESTION, ROUTE, URL, WEATHER_QUESTION, City, report, weather

# The other two addresses are in OPENAI_BASE_URL and ANTHROPIC_BASE_URL.
if ROUTE == "ollama":
    model = init_chat_model("ollama:any", base_url=URL)
else:
    model = init_chat_model({"chat": "openai:any", "anthropic": "anthropic:any"}[ROUTE])


def ask(prompt):
    reply = model.invoke(prompt)
    return reply.text, reply.usage_metadata["input_tokens"]


def streamed():
    return [chunk.text for chunk in model.stream(QUESTION)]


def tool_loop():
    weather_tool = tool(weather)
    question = HumanMessage(WEATHER_QUESTION)
    calling = model.bind_tools([weather_tool], tool_choice="weather").invoke([question])
    # Ollama's API cannot force a call, so its second turn may need one that is written here.
    if ROUTE == "ollama" and not calling.tool_calls:
        calling = AIMessage("", tool_calls=[{"id": "1", "name": "weather", "args": {"city": "Bern"}}])
    results = [weather_tool.invoke(call) for call in calling.tool_calls]
    return model.invoke([question, calling, *results]).text


def structured():
    return model.with_structured_output(City).invoke(QUESTION)


report(ask, streamed, tool_loop, structured)
