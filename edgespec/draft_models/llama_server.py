"""A draft model that a running llama-server hosts.

Each HTTP request scores one path, so it drafts chains and not trees. Every request carries the whole prefix, and
llama-server's own prompt cache takes care of reuse and rollback.
"""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from edgespec.chat import detect_format
from edgespec.chat.output_format import OutputFormat
from edgespec.chat.vocabulary import Vocabulary, common_length
from edgespec.core.errors import EdgespecError, UsageError
from edgespec.core.interfaces import Candidates, DraftBatch
from edgespec.core.messages import Open
from edgespec.core.prompt import ChatPrompt, TextPrompt, TokensPrompt
from edgespec.draft_models.backend import Backend, full_candidates
from edgespec.models.drafter import MASKED_LOGIT

_TIMEOUT_S = 20
_MAX_RESPONSE_BYTES = 64 << 20
_MAX_VOCABULARY = 1 << 20
_PIECES_PER_REQUEST = 1 << 13
# The part of llama-server's context that is kept for the drafted path beyond the prefix.
_PATH_TOKENS = 80
_WORD_JOINER = "\u2060"
_BRACKETED = re.compile(rb"[<\[].*\w.*[>\]]")


def load(url: str, context: int, threads: int, loras: Mapping[str, Path] = {}) -> Backend:
    """Connects to the llama-server at `url`. `threads` is ignored, since that server has its own setting."""
    if loras:
        raise UsageError("a llama-server drafter takes no adapters; draft with a GGUF, onnx: or qnn: model")
    client = _JsonClient(url)
    try:
        properties = client.call("/props")
        vocabulary_size = client.call("/v1/models")["data"][0]["meta"]["n_vocab"]
        vocabulary, controls = _read_vocabulary(client, min(vocabulary_size, _MAX_VOCABULARY))
        thinking = detect_format.find_thinking(properties.get("chat_template", ""))
        vocabulary = replace(vocabulary, output_format=OutputFormat(thinking))
        context = min(context, properties["default_generation_settings"]["n_ctx"] - _PATH_TOKENS)
        start = tuple(client.call("/tokenize", content="", add_special=True)["tokens"][:1])
    except (KeyError, IndexError, TypeError, AttributeError):
        raise EdgespecError(f"{url} does not answer like a llama-server with one model; start one with -m") from None

    any_control = "|".join(map(re.escape, controls)) or "(?!)"
    control_start = re.compile(f"(?={any_control}).", re.DOTALL)
    drafter = _LlamaServerDrafter(client, vocabulary, context)
    encode = partial(_encode, client, control_start)
    return Backend(drafter, vocabulary, "llama-server", client.close, trees=False, encode=encode, start=start)


class _JsonClient:
    """Calls llama-server's JSON routes over one persistent connection."""

    def __init__(self, url: str) -> None:
        self._url = url
        try:
            parts = urlsplit(url)
            connection_class = HTTPSConnection if parts.scheme == "https" else HTTPConnection
            # With no host name, the space makes the constructor refuse the address.
            self._connection = connection_class(parts.hostname or " ", parts.port, timeout=_TIMEOUT_S)
        except (ValueError, HTTPException):
            raise UsageError(f"cannot read the address {url!r}; write it as in http://127.0.0.1:8080") from None
        self._root = parts.path.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if api_key := os.environ.get("LLAMA_API_KEY", "").strip():
            self._headers["Authorization"] = f"Bearer {api_key}"

    def call(self, path: str, **body: Any) -> Any:
        """POSTs `body` to `path`, or GETs it if there is no body. Returns the parsed response."""
        try:
            try:
                status, data = self._request(path, body)
            except ConnectionError:
                # llama-server closes idle connections, so try once more on a new one.
                status, data = self._request(path, body)
            response = json.loads(data)
            if status == 200:
                return response
            cause = f"HTTP {status}: {str(response['error']['message'])[:200]}"
        except (OSError, HTTPException) as error:
            cause = getattr(error, "strerror", None) or str(error)
        except (ValueError, KeyError, TypeError):
            cause = "it does not answer like a llama-server"
        raise EdgespecError(f"{self._url} failed ({cause}); check that llama-server runs there, and LLAMA_API_KEY")

    def close(self) -> None:
        self._connection.close()

    def _request(self, path: str, body: dict[str, Any]) -> tuple[int, bytes]:
        try:
            data = json.dumps(body).encode() if body else None
            self._connection.request("POST" if body else "GET", self._root + path, data, self._headers)
            response = self._connection.getresponse()
            return response.status, response.read(_MAX_RESPONSE_BYTES)
        except (OSError, HTTPException):
            self.close()
            raise


class _LlamaServerDrafter:
    """Implements `Drafter` with completions of one token, of which it reads only the top logprobs."""

    def __init__(self, client: _JsonClient, vocabulary: Vocabulary, context: int) -> None:
        self.context = context
        self._client = client
        self._vocabulary_size = len(vocabulary.pieces)
        self._padding = {token for token, piece in enumerate(vocabulary.pieces) if not piece} - vocabulary.ends
        # llama-server withholds the logprobs if the token that it samples ends the text, or is part of a character.
        # That token is of no use here, so a bias forces it to be a plain one. The logprobs are from before the bias.
        plain_token = next(token for token, piece in enumerate(vocabulary.pieces) if piece.isalpha())
        self._settings = {
            "n_predict": 1,
            "temperature": 0,
            "logit_bias": [[plain_token, 1e4]],
            "samplers": ["temperature"],
            "response_fields": ["completion_probabilities"],
        }
        # The last prompt that was sent, which llama-server's prompt cache holds.
        self._cached: tuple[int, ...] = ()

    def run(self, batch: DraftBatch) -> list[Candidates]:
        prefilled = batch.prefilled_after(common_length(self._cached, batch.prefix))
        if prefilled < len(batch.prefix):
            self._complete(batch.prefix[:prefilled], 0)
            return []
        width = min(batch.width, batch.vocabulary_size, self._vocabulary_size)
        return [self._candidates(batch.prefix + path, width, batch.vocabulary_size) for path in batch.paths]

    def _candidates(self, tokens: tuple[int, ...], width: int, id_limit: int) -> Candidates:
        logprobs = {}
        for entry in self._complete(tokens, width)["completion_probabilities"][0]["top_logprobs"]:
            token = entry["id"]
            if token < id_limit and token not in self._padding:
                # JSON has null for minus infinity.
                logprobs[token] = MASKED_LOGIT if entry["logprob"] is None else max(MASKED_LOGIT, entry["logprob"])
        return full_candidates(logprobs, width)

    def _complete(self, tokens: tuple[int, ...], width: int) -> Any:
        self._cached = tokens
        # Token 0 stands in for the target's added tokens, which the draft model lacks.
        prompt = [token if token < self._vocabulary_size else 0 for token in tokens]
        return self._client.call("/completion", prompt=prompt, n_probs=width, **self._settings)


def _encode(client: _JsonClient, control_start: re.Pattern[str], request: Open) -> Open:
    """Renders and tokenizes the prompt on llama-server. `control_start` matches a control token's first character."""
    prompt = request.prompt
    if isinstance(prompt, TokensPrompt):
        return request
    text = prompt.text if isinstance(prompt, TextPrompt) else ""
    if isinstance(prompt, ChatPrompt):
        # If a user spells out a control token, a word joiner inside it keeps it from being parsed as one.
        messages = [
            {"role": message.role, "content": control_start.sub(rf"\g<0>{_WORD_JOINER}", message.text)}
            for message in prompt.messages
        ]
        variables = json.loads(prompt.template_variables or "{}")
        text = client.call("/apply-template", messages=messages, chat_template_kwargs=variables)["prompt"]
    parse_special = isinstance(prompt, ChatPrompt) or prompt.special_tokens
    response = client.call("/tokenize", content=text, add_special=True, parse_special=parse_special)
    return request.with_token_ids(tuple(response["tokens"]))


def _read_vocabulary(client: _JsonClient, size: int) -> tuple[Vocabulary, list[str]]:
    """Returns the vocabulary, and the spellings of its control tokens.

    llama-server does not say which tokens those are. A token is taken to be one if it is in brackets, and its spelling
    does not tokenize to it as plain text. Any control token ends a reply.
    """
    pieces = _read_pieces(client, size)
    bracketed = {token: piece.decode() for token, piece in enumerate(pieces) if _BRACKETED.fullmatch(piece)}
    plain_tokens = client.call("/tokenize", content=["", *bracketed.values()], parse_special=False)["tokens"]
    controls = frozenset(bracketed.keys() - set(plain_tokens))
    pieces = [b"" if token in controls else piece for token, piece in enumerate(pieces)]
    return Vocabulary(pieces, pieces, controls), [bracketed[token] for token in controls]


def _read_pieces(client: _JsonClient, size: int) -> list[bytes]:
    pieces = []
    for start in range(0, size, _PIECES_PER_REQUEST):
        ids = list(range(start, min(start + _PIECES_PER_REQUEST, size)))
        for entry in client.call("/tokenize", content=ids, with_pieces=True)["tokens"]:
            # A piece that is not valid UTF-8 comes as a list of bytes.
            piece = entry["piece"]
            pieces.append(piece.encode() if isinstance(piece, str) else bytes(piece))
    return pieces
