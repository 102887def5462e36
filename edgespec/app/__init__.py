"""The HTTP layer: OpenAI's API and a chat page, in front of an `Engine` (core/engine.py).

Each HTTP API is one package here, which maps its requests to `Open` and the engine's chunks to its responses. The only
one is openai/. Another API needs such a package and a line in routes.py. The other modules serve any API: auth.py,
limits.py, origin_guard.py and streaming.py.
"""
