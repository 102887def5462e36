"""No message from a device can crash a real daemon. llama.cpp aborts on a bad argument, so none may reach it."""

import json
import queue
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import grpc
import pytest

from edgespec.core.noise import PROMPT_KEY, child_key
from edgespec.wire.v1 import edgespec_pb2 as pb
from tests.inputs.damage import SCALE, in_bytes, in_fields
from tests.inputs.samples import DRAFT, HINTS, OPENS, REPORT, opening
from tests.server.fleet import daemon
from tests.server.test_daemon import call
from tests.tiny import template_path

CONTEXT = 512
DOCUMENTED_STATUSES = {
    "OK",
    "INVALID_ARGUMENT",
    "UNIMPLEMENTED",
    "FAILED_PRECONDITION",
    "RESOURCE_EXHAUSTED",
    "ABORTED",
}


def converse(channel, first, answer=lambda position: []):
    """Returns the call's status and its tokens. After each commit, `answer(next_position)` gives what to send."""
    ups = queue.Queue()
    ups.put(first)
    tokens = []
    lockstep = not isinstance(first, bytes) and first.open.mode
    try:
        downs = call(channel, iter(ups.get, None))
        for down in downs:
            tokens += down.commit.tokens
            if down.HasField("commit"):
                position = down.commit.position + len(down.commit.tokens)
                # An empty draft is refused if another has come, and otherwise keeps the reply going.
                for each in answer(position) or [pb.Up(draft={"position": position})] * bool(lockstep):
                    ups.put(each)
        return downs.code().name, tokens
    except grpc.RpcError as error:
        assert error.code().name in DOCUMENTED_STATUSES and "; " in error.details(), f"{error} after {first!r:.500}"
        return error.code().name, tokens
    finally:
        ups.put(None)


def damaged(seed, fingerprint):
    rng = random.Random(seed)
    first = pb.Up.FromString(rng.choice(OPENS).SerializeToString())
    if first.open.HasField("resume"):
        first.open.resume.fingerprint = fingerprint
    if seed % 2:
        first = in_fields(rng, first)
        first.open.max_tokens = min(first.open.max_tokens or 6, 20)
        return (first,)

    # Long enough for hints to arrive in time.
    first.open.max_tokens = 20

    def answer(position):
        valid = pb.Up.FromString((DRAFT if first.open.mode else HINTS).SerializeToString())
        getattr(valid, valid.WhichOneof("kind")).position = position
        broken = in_fields(rng, valid), in_bytes(rng, valid.SerializeToString()), in_fields(rng, REPORT)
        # In lockstep, the second is the round's draft if the first was not.
        return [rng.choice([*broken, broken[0]]), valid]

    return first, answer


def wide_tree(position):
    """Returns 512 hints of probability 1, in a tree with more leaves than llama.cpp has sequences."""
    nodes = [(0, PROMPT_KEY, token) for token in range(16)]
    nodes += [(1, child_key(PROMPT_KEY, parent), token) for parent in range(16) for token in range(31)]
    offsets, keys, tokens = zip(*nodes, strict=True)
    columns = {"offsets": bytes(offsets), "parent_keys": keys, "tokens": tokens, "probabilities": b"\xff" * 512}
    return pb.Up(hints=columns | {"position": position})


def longest_draft(position):
    weights = {"tokens": range(1024), "weights": [65535] * 1024}
    return [pb.Up(draft={"position": position, "tokens": [5] * 32, "weights": [weights] * 32})]


def schema(value):
    return (opening(text="Hi", json_schema=json.dumps(value, separators=",:")),)


def chained(link, count):
    definitions = {f"{index}": link({"$ref": f"#/$defs/{index + 1}"}) for index in range(count)}
    return schema({"$ref": "#/$defs/0", "$defs": definitions | {f"{count}": {}}})


EXTREMES = [
    # Together, these want more rows than a batch has, and more tokens than the KV cache holds.
    *[(opening(prompt=[7] * (CONTEXT - 1), max_tokens=2**32 - 1),)] * 3,
    *[(opening(prompt=[1], max_tokens=8, mode=pb.MODE_LOCKSTEP), longest_draft)] * 8,
    (opening(prompt=[1] * (CONTEXT - 3), mode=pb.MODE_LOCKSTEP), longest_draft),
    (opening(prompt=[31999, 0], logprobs=20, sampling={"temperature": 100, "top_p": 0, "min_p": 1}),),
    (opening(prompt=[2**32 - 1]),),
    (opening(prompt=[1] * 1_000_000),),
    (opening(text="\0\U0010ffff\ufffe"),),
    schema({"$ref": "#"}),
    schema({"enum": []}),
    schema({"type": "string", "pattern": "(" * 2000 + ")" * 2000}),
    schema({"type": "string", "pattern": "^" + "a?" * 30_000 + "$"}),
    chained(lambda ref: {"allOf": [ref]}, 1500),
    chained(lambda ref: {"items": ref}, 1500),
    chained(lambda ref: reduce(lambda inner, _: {"anyOf": [inner]}, range(29), ref), 172),
]


@pytest.mark.long
def test_no_message_aborts_the_daemon_or_changes_what_it_says_next():
    template = template_path("Qwen-Qwen3-0.6B")
    flags = f"--context={CONTEXT}", "--cache-tokens=1024", "--device-replies=200", "--policy=fixed", "--set=length=32"
    with (
        daemon(*flags, "--chat-template", template, "--log-level=warning") as process,
        grpc.insecure_channel(process.address) as channel,
        ThreadPoolExecutor(16) as pool,
    ):
        valid = opening(prompt=[1, 2, 3], max_tokens=20)
        before = converse(channel, valid)
        fingerprint = next(call(channel, [valid])).opened.model.fingerprint
        # More replies than sequences, each with hints that arrive while it waits for its first step.
        crowd = [call(channel, [opening(prompt=[1], max_tokens=2), wide_tree(1)]) for _ in range(100)]
        assert all(list(each)[-1].commit.finish_reason for each in crowd)
        assert [converse(channel, each)[0] for each in OPENS if not each.open.resume.tokens] == ["OK"] * 6
        talks = [*EXTREMES, *(damaged(seed, fingerprint) for seed in range(150 * SCALE))]
        statuses = Counter(status for status, _ in pool.map(lambda talk: converse(channel, *talk), talks))
        assert min(statuses["OK"], statuses["INVALID_ARGUMENT"]) > 20
        assert converse(channel, valid) == before
        assert process.poll() is None
