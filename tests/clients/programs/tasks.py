"""What the Python programs in this folder share. Each is run as `PROGRAM ROUTE URL`, and prints its results as JSON.

A program uses its library as that library's own quick start does. Only the tool loop adds settings. A test cannot
rely on a small model's choices, so the first turn must call the tool, and the second may not.
"""

import json
import sys
import traceback
from typing import Literal

from pydantic import BaseModel

ROUTE, URL = sys.argv[1:]
QUESTION = "What is the capital of France?"
WEATHER_QUESTION = "What is the weather in Bern?"
TOO_LONG = "word " * 5000

cities_asked = []


# With no other keys allowed, the grammar leaves the model no way to ramble.
class City(BaseModel, extra="forbid"):
    name: Literal["Paris", "Lyon"]
    is_capital: bool


def weather(city: Literal["Bern", "Oslo"]) -> str:
    """Returns the weather in a city."""
    cities_asked.append(city)
    return f"It is raining in {city}."


def report(ask, streamed, tool_loop, structured):
    """`ask` returns the text of the reply to a prompt, and the number of tokens in that prompt."""

    def too_long():
        try:
            ask(TOO_LONG)
        except Exception as error:
            return {"classes": [each.__name__ for each in type(error).__mro__], "message": str(error)}

    tasks = {
        "plain": lambda: ask(QUESTION),
        "streamed": streamed,
        "tool_loop": lambda: {"answer": tool_loop(), "cities": cities_asked},
        "structured": lambda: structured().model_dump(),
        "too_long": too_long,
    }
    results = {}
    for name, task in tasks.items():
        try:
            results[name] = {"value": task()}
        except Exception:
            results[name] = {"failure": traceback.format_exc()}
    print(json.dumps(results))
