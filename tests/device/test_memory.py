"""The memory file, which holds replies and documents for prompt lookup to draft from."""

import json
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest

import edgespec
from edgespec.device.memory.text_store import MAX_BYTES, Entry, TextStore
from edgespec.draft_models.guess_tokens import TokenGuesser
from edgespec.hub.pull import pull
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.llamacpp.tokenizer import read_tokenizer
from tests.conftest import EDGESPEC, SMALL

ESSAY = "Write a long essay about rivers."
# In lockstep mode the server waits for each draft, so what it accepts does not depend on the CPU.
# test_stream_mode.py has a memory in stream mode.
SETTINGS = {"seed": 1, "max_tokens": 40, "server_lookup": False, "mode": "lockstep", "rule": "coupled"}


def command(*arguments):
    return subprocess.run([*EDGESPEC, *map(str, arguments)], capture_output=True, text=True)


def totals(client):
    reply = client.generate(ESSAY, **SETTINGS)
    list(reply)
    return reply.totals


@pytest.mark.long
def test_an_earlier_reply_drafts_the_same_text_until_the_memory_is_cleared(server, tmp_path):
    path = tmp_path / "memory.db"
    flags = "--seed=1", "--max-tokens=40", "--no-server-lookup", "--mode=lockstep", "--rule=coupled", "--json"
    first = json.loads(command("generate", ESSAY, "--server", server, "--memory", path, *flags).stdout)
    with edgespec.connect(server, memory=path) as client:
        again = totals(client)
        assert first["text"][:30].encode() in path.read_bytes()
        assert "replies: 0" in command("memory", path, "--clear").stdout
        assert first["text"][:30].encode() not in path.read_bytes()
        cleared = totals(client)
    assert first["tokens"] == again.tokens == cleared.tokens
    assert again.accepted > 15 > max(first["accepted"], cleared.accepted)
    assert path.stat().st_mode & 0o077 == 0


def test_a_named_document_drafts_what_the_target_quotes_from_it(server, tmp_path):
    with edgespec.connect(server, drafter="none") as client:
        plain = totals(client)
    document = tmp_path / "notes.txt"
    document.write_text(f"Notes\n\n{plain.text}", "utf-16", newline="\r\n")
    path = tmp_path / "memory.db"
    assert "documents: 1" in command("memory", path, "--add", document, document).stdout
    with edgespec.connect(server, memory=path) as client:
        helped = totals(client)
    assert helped.tokens == plain.tokens
    assert helped.accepted > 15
    assert "documents: 0" in command("memory", path, "--remove", document).stdout


def test_a_memory_that_breaks_is_warned_of_once_and_costs_no_reply(tiny_server, tmp_path, caplog):
    path = tmp_path / "memory.db"
    with edgespec.connect(tiny_server, memory=path) as client:
        path.write_text("something else " * 99)
        assert len(totals(client).tokens) == 40
    assert caplog.text.count("without the memory") == 1


def test_a_reply_does_not_wait_for_an_unchanged_memory_and_counts_its_wait_for_a_changed_one(
    tiny_server, tmp_path, monkeypatch
):
    read_s = 0.5
    entries = TextStore.entries
    read_times = []

    def read_slowly(store):
        time.sleep(read_s)
        read_times.append(time.monotonic())
        return entries(store)

    def reads_before_the_first_chunk(reply):
        began_at = time.monotonic()
        first_at, *_ = [time.monotonic() for _ in reply]
        return sum(began_at < read_at < first_at for read_at in read_times)

    other_program = TextStore(tmp_path / "memory.db")
    with edgespec.connect(tiny_server, memory=other_program.path) as client:
        monkeypatch.setattr(TextStore, "entries", read_slowly)
        first, second, third = (client.generate(ESSAY, seed=1, max_tokens=2) for _ in range(3))
        assert reads_before_the_first_chunk(first) == reads_before_the_first_chunk(second) == 0
        other_program.add_documents([Entry("a", "text")])
        assert reads_before_the_first_chunk(third) == 1
    assert third.totals.ttft_s >= read_s


@pytest.fixture
def lock_waits(monkeypatch):
    """For each connection that this process makes to a database, the milliseconds that SQLite would wait for a lock."""
    waits = []
    connect = sqlite3.connect

    def connect_and_note(*arguments):
        database = connect(*arguments)
        waits.extend(database.execute("PRAGMA busy_timeout").fetchone())
        return database

    monkeypatch.setattr(sqlite3, "connect", connect_and_note)
    return waits


@pytest.mark.parametrize("lock", ["IMMEDIATE", "EXCLUSIVE"])
def test_no_reply_waits_for_a_locked_memory_and_each_is_saved_once_it_is_free(tiny_server, tmp_path, lock_waits, lock):
    memory = TextStore(tmp_path / "memory.db")
    with closing(sqlite3.connect(memory.path)) as other_program:
        other_program.execute(f"BEGIN {lock}")
        lock_waits.clear()
        with edgespec.connect(tiny_server, memory=memory.path) as client:
            texts = ["".join(chunk.text for chunk in client.generate(ESSAY, seed=n, max_tokens=8)) for n in range(2)]
            assert set(lock_waits) == {0}
            other_program.rollback()
    assert [entry.text for entry in memory.entries()] == [text.replace("\0", "") for text in texts]


def test_a_locked_memory_drafts_from_what_was_last_read_and_says_what_it_could_not_save(tiny_server, tmp_path, caplog):
    memory = TextStore(tmp_path / "memory.db", lock_wait_s=0)
    pieces = [b"a"]
    last_read = memory.corpus(pieces)
    memory.add_reply("aaa")
    with closing(sqlite3.connect(memory.path)) as other_program:
        other_program.execute("BEGIN EXCLUSIVE")
        assert memory.corpus(pieces) is last_read
        with edgespec.connect(tiny_server, memory=memory.path) as client:
            totals(client)
    assert caplog.messages == [f"another program has locked {memory.path}; replies not saved: 1"]
    assert memory.corpus(pieces) is not last_read


def test_old_replies_make_room_and_documents_do_not(tmp_path):
    memory = TextStore(tmp_path / "memory.db")
    memory.add_documents([kept := Entry("a", "é" * (MAX_BYTES // 2))])
    for letter in "abcdefg":
        memory.add_reply(letter * 100_000)
    with pytest.raises(edgespec.UsageError, match="none was added"):
        memory.add_documents([Entry("b", "x")])
    assert memory.entries() == [kept, *(Entry(None, letter * 100_000) for letter in "cdefg")]


def test_a_wrong_name_removes_nothing(tmp_path):
    memory = TextStore(tmp_path / "memory.db")
    memory.add_documents([kept := Entry(str(tmp_path / "a"), "text")])
    (loop := tmp_path / "loop").symlink_to(loop)
    assert "has no document" in command("memory", memory.path, "--remove", kept.name, loop).stderr
    assert memory.entries() == [kept]


def test_other_files_are_refused_and_left_alone(tmp_path):
    (text := tmp_path / "notes.txt").write_text("my notes")
    with closing(sqlite3.connect(other := tmp_path / "other.db")) as database:
        database.execute("CREATE TABLE texts (a)")
    TextStore(newer := tmp_path / "newer.db")
    with closing(sqlite3.connect(newer)) as database:
        database.execute("PRAGMA user_version = 2")
    for path, words in (text, "not a memory"), (other, "not a memory"), (newer, "upgrade"):
        before, result = path.read_bytes(), command("memory", path, "--clear")
        assert (result.returncode, path.read_bytes()) == (2, before)
        assert words in result.stderr
    for path, words in (tmp_path, "not a memory"), (tmp_path / "no" / "folder", "cannot make"):
        with pytest.raises(edgespec.UsageError, match=words):
            TextStore(path)


def test_a_memory_needs_lookup_and_one_user(tmp_path):
    assert "MODEL+ngram" in command("generate", "Hi", "--drafter=none", "--memory", tmp_path / "m").stderr
    assert "leave out --memory" in command("app", "--insecure", "--memory", tmp_path / "m").stderr


def test_guessed_tokens_nearly_agree_with_the_real_tokenizer():
    with closing(Llama(pull(SMALL, ""), cache_tokens=16, sequences=1, batch_rows=1, threads=1)) as llama:
        tokenizer, text = read_tokenizer(llama), (Path(__file__).parents[2] / "LICENSE").read_text()
        real, guessed = tokenizer.encode(text), TokenGuesser(tokenizer.vocabulary.ordinary)(text)
    triples = [set(zip(ids, ids[1:], ids[2:], strict=False)) for ids in (real, guessed)]
    assert len(triples[0] & triples[1]) > 0.97 * len(triples[0])
