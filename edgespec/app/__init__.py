"""The HTTP layer: several APIs and a chat page, in front of an `Engine` (core/engine.py).

`edgespec serve --http` and `edgespec app` both run it. A request passes through these modules in order:

    http_server.py    the socket, TLS and the drain; connection.py has the deadlines of one connection
    request_log.py    one log line for each request
    origin_guard.py   keeps other websites out
    routes.py         finds the API that has the path
    gateway.py        identifies the user (auth.py), applies the limits (limits.py), and starts the replies
    body_parser.py    parses the body on a worker thread, with the API's parser
    delivery.py       sends the response, whole or as a stream

Each API is one package, which only translates: a body into `Open` requests, and the engine's chunks into its own
objects. exchange.py says what such a package provides.

The chat page's files are in page/, and its routes in chat_page/.
"""
