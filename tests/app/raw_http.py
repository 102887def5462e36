"""HTTP requests with full control of their headers and their timing."""

import http.client
import json
import socket
import ssl
import time
from urllib.parse import urlsplit

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


def request(app, path=CHAT, body=HELLO, headers=None, method="POST", certificate=None):
    """Returns the response as soon as its headers have come. `certificate` is the file of the one to trust."""
    authority = urlsplit(app.address).netloc
    if certificate:
        context = ssl.create_default_context(cafile=certificate)
        connection = http.client.HTTPSConnection(authority, timeout=60, context=context)
    else:
        connection = http.client.HTTPConnection(authority, timeout=60)
    connection.request(method, path, json.dumps(body) if method == "POST" else None, headers or {})
    return connection.getresponse()


def get(app, path, headers=None):
    return request(app, path, headers=headers, method="GET")


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def start_post(app, sent, length=None, token=""):
    """Sends `sent` as the start of a body of `length` bytes, and returns the socket. It has little room to receive."""
    parts = urlsplit(app.address)
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect((parts.hostname, parts.port))
    headers = f"Host: localhost\r\nAuthorization: Bearer {token}\r\nContent-Length: {length or len(sent)}"
    connection.sendall(f"POST {CHAT} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + sent)
    return connection


def status_on(connection):
    return int(connection.recv(12).split()[1])


def events(response):
    """Reads a stream of server-sent events to its end, and returns the data of each."""
    lines = response.read().decode().splitlines()
    return [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]


def wait_until(condition):
    """The test's timeout ends this if the condition never holds."""
    while not condition():
        time.sleep(0.02)
