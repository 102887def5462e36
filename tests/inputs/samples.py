"""A valid protobuf message of each kind, for the fuzz tests to damage."""

from edgespec.wire.v1 import edgespec_pb2 as pb

_SCHEMA = '{"type": "object", "properties": {"a": {"type": "integer"}}}'
_CALL = {"id": "1", "name": "f", "arguments": "{}"}
_CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [_CALL]}, {"role": "tool"}]
_REPORT = {"rtt_s": 0.02, "has_model": True, "pass_s": 0.005, "token_bits": 72, "budget_w": 2, "uplink_bps": 1e6}
_WEIGHTS = {"tokens": [5, 6], "weights": [1, 2]}
_COLUMNS = {"offsets": b"\0\1", "parent_keys": [0, 1], "tokens": [5, 6], "probabilities": b"\xff\x80"}
_PLAN = {"draft_length": 4, "probability_floor": 0.1}
_LOGPROBS = {"chosen": {"token": 1}, "top": [{"token": 2}]}


def opening(**fields):
    common = {"version": 1, "max_tokens": 6, "sampling": {"temperature": 1}, "credential": b"a", "report": _REPORT}
    return pb.Up(open=common | fields)


OPENS = [
    opening(prompt=[1, 2, 3], stop=["x"], logprobs=2),
    opening(prompt=[1, 2, 3], mode=pb.MODE_LOCKSTEP),
    opening(prompt=[1, 2, 3], mode=pb.MODE_LOCKSTEP, rule=pb.RULE_BLOCK),
    opening(prompt=[1, 2, 3], resume={"fingerprint": b"target", "tokens": [4, 5]}),
    opening(text="Hello", json_schema=_SCHEMA),
    opening(messages=_CHAT[:1], template_variables='{"enable_thinking": false}'),
    opening(messages=_CHAT, tools=[{"name": "f", "parameters": _SCHEMA}], tool_choice=pb.TOOL_CHOICE_REQUIRED),
]
HINTS = pb.Up(hints=_COLUMNS | {"position": 4})
DRAFT = pb.Up(draft={"position": 4, "tokens": [5, 6], "weights": [_WEIGHTS, _WEIGHTS]})
REPORT = pb.Up(report=_REPORT)
DOWNS = [
    pb.Down(opened={"model": {"vocabulary_size": 16}, "prompt": [1, 2, 3], "end_position": 9, "plan": _PLAN}),
    pb.Down(queued={"place": 1}),
    pb.Down(plan=_PLAN),
    pb.Down(commit={"position": 3, "tokens": [1], "logprobs": [_LOGPROBS], "tool_calls": [_CALL]}),
]
