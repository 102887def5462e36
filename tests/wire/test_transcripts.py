"""Version 1 on the wire. The files in v1/ give each message as bytes and as text, and are never edited."""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format

from edgespec.schedulers.baselines import Fixed
from edgespec.wire import codec
from edgespec.wire.v1 import edgespec_pb2 as pb
from tests.fakes import FLAT_CURVE, Hashing, World, key_of

ROOT = Path(__file__).parents[2]
SPELLING = [15, *(letter - ord("a") for letter in b"helpall")]


@dataclass
class Spelling(Hashing):
    def logits(self, key):
        following = [token for end, token in enumerate(SPELLING) if key_of(SPELLING[:end]) == key]
        return 40.0 * np.isin(np.arange(16), following) - np.arange(16)


class Conversation:
    def __init__(self):
        self.world = World(Spelling(), curve=FLAT_CURVE, policy=Fixed())
        self.outgoing = []

    def send(self, up):
        self.outgoing += self.world.verifier.receive(0, codec.decode_up(up), 0)

    def answers(self):
        while batch := self.world.verifier.begin(0):
            self.outgoing += self.world.verifier.finish(self.world.run(batch), 0)
        answers = [codec.encode_down(message) for _, message in self.outgoing]
        self.outgoing = []
        return answers


def assert_has(message, recorded):
    """A later server may add fields, and choose its plans."""
    for field, value in recorded.ListFields():
        if field.name == "plan":
            assert message.HasField("plan")
        elif field.message_type:
            ours = getattr(message, field.name)
            for pair in zip(ours, value, strict=True) if field.is_repeated else [(ours, value)]:
                assert_has(*pair)
        else:
            assert getattr(message, field.name) == (pytest.approx(value, abs=1e-5) if type(value) is float else value)


@pytest.mark.parametrize("name", ["stream", "sampled", "lockstep", "resume"])
def test_a_recorded_conversation_means_the_same_and_gets_the_same_answers(name):
    transcript = re.findall(r"(up|down) (\w+)\n +(.*)", (Path(__file__).parent / "v1" / f"{name}.txt").read_text())
    conversation, answers = Conversation(), []
    assert len(transcript) > 2
    for direction, data, text in transcript:
        kind = pb.Up if direction == "up" else pb.Down
        message = kind.FromString(bytes.fromhex(data))
        assert message == text_format.Parse(text, kind())
        if direction == "up":
            conversation.send(message)
            assert_has(codec.encode_up(codec.decode_up(message)), message)
        else:
            answers = answers or conversation.answers()
            assert_has(answers.pop(0), message)
            assert_has(codec.encode_down(codec.decode_down(message)), message)
    assert answers + conversation.answers() == []


def test_the_generated_code_is_not_stale(tmp_path):
    flags = ["-Iedgespec/wire/v1=protos/edgespec/v1", f"--python_out={tmp_path}", f"--pyi_out={tmp_path}"]
    subprocess.check_call(
        [sys.executable, "-m", "grpc_tools.protoc", *flags, "edgespec/wire/v1/edgespec.proto"], cwd=ROOT
    )
    for name in ("edgespec/wire/v1/edgespec_pb2.py", "edgespec/wire/v1/edgespec_pb2.pyi"):
        assert (tmp_path / name).read_text() == (ROOT / name).read_text(), "run `make protos`"


def test_a_device_skips_a_kind_of_message_from_a_later_version():
    assert codec.decode_down(pb.Down.FromString(bytes.fromhex("7a020801"))) is None
