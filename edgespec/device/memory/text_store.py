"""The user's earlier replies and documents, for lookup to draw on: text in one SQLite file, which suits any target."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgespec.config.files import stamp
from edgespec.core.errors import EdgespecError, UsageError, check_format, suggest
from edgespec.core.ngram import Corpus
from edgespec.device.memory.guess_tokens import TokenGuesser

FORMAT = 1
# Each for the documents and for the replies.
MAX_BYTES = 512_000
MAX_TEXTS = 4096
_APPLICATION = int.from_bytes(b"edsp")
# The faults that are not in the file.
_OUTSIDE = ("SQLITE_BUSY", "SQLITE_CANTOPEN", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY")
_SIZE = "length(CAST(text AS BLOB))"


class Entry(NamedTuple):
    # None for a reply.
    name: str | None
    text: str


class TextStore:
    """Several programs may use one file. What is removed is overwritten in it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._speller: tuple[Sequence[bytes], TokenGuesser] | None = None
        self._tokens: dict[str, NDArray[np.int32]] = {}
        # With the file's stamp from before it was read.
        self._corpus: tuple[object, Corpus] | None = None
        self.entries()

    def entries(self) -> list[Entry]:
        """Oldest first."""
        with self._open() as database:
            entries = [Entry(*row) for row in database.execute("SELECT name, text FROM texts ORDER BY id")]
        if not all(isinstance(name, str | None) and isinstance(text, str) for name, text in entries):
            raise _not_memory(self.path)
        return entries

    def add_documents(self, documents: Sequence[Entry]) -> None:
        """All or none. Each replaces any of its name."""
        with self._open() as database:
            database.executemany("INSERT OR REPLACE INTO texts (name, text) VALUES (?, ?)", documents)
            count, size = database.execute(f"SELECT count(*), total({_SIZE}) FROM texts WHERE name NOT NULL").fetchone()
            if size > MAX_BYTES or count > MAX_TEXTS:
                raise UsageError(
                    f"{count} documents of {size:.0f} bytes would be over the limit of {MAX_TEXTS} and {MAX_BYTES} "
                    "bytes, so none was added; add less, or remove some"
                )

    def add_reply(self, text: str) -> None:
        """The oldest replies make room."""
        with self._open() as database:
            database.execute("DELETE FROM texts WHERE name IS NULL AND text = ?", [text := text[-MAX_BYTES // 4 :]])
            database.execute("INSERT INTO texts (text) VALUES (?)", [text])
            sizes = database.execute(f"SELECT id, {_SIZE} FROM texts WHERE name IS NULL ORDER BY id DESC").fetchall()
            kept = min(MAX_TEXTS, int((np.cumsum([size for _, size in sizes]) <= MAX_BYTES).sum()))
            database.executemany("DELETE FROM texts WHERE id = ?", [(id_,) for id_, _ in sizes[kept:]])
        self._corpus = None  # A file system's clock may be too coarse to show it.

    def remove(self, names: Sequence[str]) -> None:
        """All or none."""
        held = [each.name for each in self.entries() if each.name]
        if missing := [name for name in names if name not in held]:
            advice = suggest(missing[0], held[:20]) if held else "add one first"
            raise UsageError(f"{self.path} has no document {missing[0]!r}; {advice}")
        with self._open() as database:
            database.executemany("DELETE FROM texts WHERE name = ?", [(name,) for name in names])

    def clear(self) -> None:
        with self._open() as database:
            database.execute("DELETE FROM texts")

    def corpus(self, pieces: Sequence[bytes]) -> Corpus:
        """What the file holds now, in the tokens of a vocabulary. It is read and sorted only after a change."""
        if not self._speller or self._speller[0] is not pieces:
            self._speller, self._tokens, self._corpus = (pieces, TokenGuesser(pieces)), {}, None
        if (now := stamp(self.path)) and (kept := self._corpus) and kept[0] == now:
            return kept[1]
        known, spell = self._tokens, self._speller[1]
        self._tokens = {
            text: known[text] if text in known else np.array(spell(text), np.int32) for _, text in self.entries()
        }
        self._corpus = now, (corpus := Corpus(self._tokens.values()))
        return corpus

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        """One transaction. The file is made if need be, for its owner alone to read."""
        try:
            if not self.path.exists():
                os.close(os.open(self.path, os.O_CREAT, 0o600))
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise UsageError(f"cannot make {self.path}: {reason}; give a file in a folder that exists") from None
        try:
            with closing(sqlite3.connect(self.path.absolute())) as database, database:
                database.execute("PRAGMA secure_delete = ON")
                database.execute("BEGIN IMMEDIATE")
                self._check(database)
                yield database
        except (sqlite3.Error, UnicodeDecodeError) as error:
            if self.path.is_dir() or not getattr(error, "sqlite_errorname", "").startswith(_OUTSIDE):
                raise _not_memory(self.path) from None
            raise EdgespecError(f"cannot use {self.path}: {error}; check the file and its disk") from None

    def _check(self, database: sqlite3.Connection) -> None:
        if not self.path.stat().st_size:
            with suppress(OSError):  # A phone's shared storage has no permissions.
                self.path.chmod(0o600)
            database.execute(f"PRAGMA application_id = {_APPLICATION}")
            database.execute(f"PRAGMA user_version = {FORMAT}")
            database.execute("CREATE TABLE texts (id INTEGER PRIMARY KEY, name TEXT UNIQUE, text TEXT NOT NULL)")
        (application,), (version,) = (
            database.execute(f"PRAGMA {name}").fetchone() for name in ("application_id", "user_version")
        )
        if application != _APPLICATION:
            raise _not_memory(self.path)
        check_format(self.path, version, FORMAT)


def _not_memory(path: Path) -> UsageError:
    return UsageError(f"{path} is damaged, or not a memory file; give another name, and one is made")
