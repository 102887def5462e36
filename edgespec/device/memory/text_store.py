"""The memory file: an SQLite database of the user's earlier replies and documents, which prompt lookup drafts from.

It holds text and not tokens, so one file works with any target model.
"""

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
from edgespec.draft_models.guess_tokens import TokenGuesser

FORMAT = 1
# These limits apply to the documents and to the replies separately.
MAX_BYTES = 512_000
MAX_TEXTS = 4096
# A character takes up to 4 bytes, so a reply of this length always fits.
_MAX_REPLY_CHARACTERS = MAX_BYTES // 4
_APPLICATION_ID = int.from_bytes(b"edsp")
# These errors come from the file's surroundings. Any other means that its content is wrong.
_ENVIRONMENT_ERRORS = ("SQLITE_CANTOPEN", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY")
_TEXT_BYTES = "length(CAST(text AS BLOB))"


class MemoryLocked(EdgespecError):
    """Another program holds the file's lock."""


class Entry(NamedTuple):
    """A document, or a reply if `name` is None."""

    name: str | None
    text: str


class _CachedCorpus(NamedTuple):
    corpus: Corpus
    # The file's stamp from just before it was read, so that a change during the read is noticed.
    file_stamp: object


class TextStore:
    """Several programs may use one file at once. Text that is removed is overwritten in the file.

    Each method waits up to `lock_wait_s` for another program's lock, and then raises `MemoryLocked`.
    """

    def __init__(self, path: Path, lock_wait_s: float = 5.0) -> None:
        self.path = path
        self.lock_wait_s = lock_wait_s
        self._pieces: Sequence[bytes] | None = None
        self._guess_tokens = TokenGuesser(())
        self._tokens_by_text: dict[str, NDArray[np.int32]] = {}
        self._cached: _CachedCorpus | None = None
        # This creates the file, or fails now if it is unusable.
        with suppress(MemoryLocked):
            self.entries()

    def entries(self) -> list[Entry]:
        """Returns every document and reply, oldest first."""
        with self._transaction(read_only=True) as database:
            entries = [Entry(*row) for row in database.execute("SELECT name, text FROM texts ORDER BY id")]
        if not all(isinstance(name, str | None) and isinstance(text, str) for name, text in entries):
            raise _damaged_file_error(self.path)
        return entries

    def add_documents(self, documents: Sequence[Entry]) -> None:
        """Adds all of the documents, or none if they are over a limit. Each replaces any document of the same name."""
        with self._transaction() as database:
            database.executemany("INSERT OR REPLACE INTO texts (name, text) VALUES (?, ?)", documents)
            query = f"SELECT count(*), total({_TEXT_BYTES}) FROM texts WHERE name NOT NULL"
            count, size = database.execute(query).fetchone()
            if size > MAX_BYTES or count > MAX_TEXTS:
                raise UsageError(
                    f"{count} documents of {size:.0f} bytes would be over the limit of {MAX_TEXTS} and {MAX_BYTES} "
                    "bytes, so none was added; add less, or remove some"
                )

    def add_reply(self, text: str) -> None:
        """Adds a reply, or the end of a very long one. The oldest replies are evicted to stay within the limits."""
        text = text[-_MAX_REPLY_CHARACTERS:]
        with self._transaction() as database:
            database.execute("DELETE FROM texts WHERE name IS NULL AND text = ?", [text])
            database.execute("INSERT INTO texts (text) VALUES (?)", [text])
            query = f"SELECT id, {_TEXT_BYTES} FROM texts WHERE name IS NULL ORDER BY id DESC"
            newest_first = database.execute(query).fetchall()
            running_bytes = np.cumsum([size for _, size in newest_first])
            kept = min(MAX_TEXTS, int((running_bytes <= MAX_BYTES).sum()))
            database.executemany("DELETE FROM texts WHERE id = ?", [(row_id,) for row_id, _ in newest_first[kept:]])
        # The file system's clock may be too coarse for the stamp to show this change.
        if self._cached:
            self._cached = self._cached._replace(file_stamp=None)

    def remove(self, names: Sequence[str]) -> None:
        """Removes all of the named documents, or none if one of them is missing."""
        stored = [entry.name for entry in self.entries() if entry.name]
        if missing := [name for name in names if name not in stored]:
            advice = suggest(missing[0], stored[:20]) if stored else "add one first"
            raise UsageError(f"{self.path} has no document {missing[0]!r}; {advice}")
        with self._transaction() as database:
            database.executemany("DELETE FROM texts WHERE name = ?", [(name,) for name in names])

    def clear(self) -> None:
        with self._transaction() as database:
            database.execute("DELETE FROM texts")

    def corpus(self, pieces: Sequence[bytes]) -> Corpus:
        """Returns the file's texts in the tokens of the vocabulary `pieces`, indexed for lookup.

        The file is read and indexed again only after it has changed, and only its new texts are tokenized. While it
        is locked, the texts are those that were last read.
        """
        if pieces is not self._pieces:
            self._guess_tokens = TokenGuesser(pieces)
            self._pieces = pieces
            self._tokens_by_text = {}
            self._cached = None
        file_stamp = stamp(self.path)
        cached = self._cached
        if cached and file_stamp and cached.file_stamp == file_stamp:
            return cached.corpus
        try:
            entries = self.entries()
        except MemoryLocked:
            return cached.corpus if cached else Corpus([])
        self._tokens_by_text = {text: self._tokenize(text) for _, text in entries}
        corpus = Corpus(self._tokens_by_text.values())
        self._cached = _CachedCorpus(corpus, file_stamp)
        return corpus

    def _tokenize(self, text: str) -> NDArray[np.int32]:
        tokens = self._tokens_by_text.get(text)
        return np.array(self._guess_tokens(text), np.int32) if tokens is None else tokens

    @contextmanager
    def _transaction(self, *, read_only: bool = False) -> Iterator[sqlite3.Connection]:
        self._create_if_missing()
        try:
            with closing(sqlite3.connect(self.path.absolute(), self.lock_wait_s)) as database, database:
                database.execute("PRAGMA secure_delete = ON")
                # A reader takes no write lock, so it can read while another program prepares a change.
                needs_write_lock = not read_only or not self.path.stat().st_size
                database.execute("BEGIN IMMEDIATE" if needs_write_lock else "BEGIN")
                if not self.path.stat().st_size:
                    self._initialize(database)
                self._check_format(database)
                yield database
        except (sqlite3.Error, UnicodeDecodeError) as error:
            error_name = getattr(error, "sqlite_errorname", "")
            if error_name.startswith("SQLITE_BUSY"):
                raise MemoryLocked(f"another program has locked {self.path}; close that, and try again") from None
            if self.path.is_dir() or not error_name.startswith(_ENVIRONMENT_ERRORS):
                raise _damaged_file_error(self.path) from None
            raise EdgespecError(f"cannot use {self.path}: {error}; check the file and its disk") from None

    def _create_if_missing(self) -> None:
        """Creates an empty file that only its owner can read."""
        try:
            if not self.path.exists():
                os.close(os.open(self.path, os.O_CREAT, 0o600))
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise UsageError(f"cannot make {self.path}: {reason}; give a file in a folder that exists") from None

    def _initialize(self, database: sqlite3.Connection) -> None:
        with suppress(OSError):  # A phone's shared storage has no permissions.
            self.path.chmod(0o600)
        database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        database.execute(f"PRAGMA user_version = {FORMAT}")
        database.execute("CREATE TABLE texts (id INTEGER PRIMARY KEY, name TEXT UNIQUE, text TEXT NOT NULL)")

    def _check_format(self, database: sqlite3.Connection) -> None:
        (application_id,) = database.execute("PRAGMA application_id").fetchone()
        if application_id != _APPLICATION_ID:
            raise _damaged_file_error(self.path)
        (version,) = database.execute("PRAGMA user_version").fetchone()
        check_format(self.path, version, FORMAT)


def _damaged_file_error(path: Path) -> UsageError:
    return UsageError(f"{path} is damaged, or not a memory file; give another name, and one is made")
