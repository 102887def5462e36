"""Show or change a device's memory: the documents and past replies that n-gram lookup drafts from with --memory."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from edgespec.core.errors import UsageError

if TYPE_CHECKING:
    from edgespec.device.memory.text_store import Entry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="the memory file, which --add creates if need be")
    # Only one change at a time, so that a change which is refused leaves the file as it was.
    add = parser.add_mutually_exclusive_group().add_argument
    add("--add", type=Path, nargs="+", action="extend", default=[], metavar="DOCUMENT", help="text files to copy in")
    add("--remove", type=Path, nargs="+", action="extend", default=[], metavar="DOCUMENT", help="documents to remove")
    add("--clear", action="store_true", help="remove every document and reply")


def run(arguments: argparse.Namespace) -> None:
    from edgespec.config.files import read_text
    from edgespec.config.paths import user_path
    from edgespec.device.memory.text_store import Entry, TextStore

    path = user_path(arguments.file)
    if not (arguments.add or path.exists()):
        raise UsageError(f"there is no {path}; make it with --add, or by giving it to `generate` or `app` as --memory")
    documents = [Entry(_document_name(document), read_text(document)) for document in arguments.add]
    store = TextStore(path)
    if arguments.clear:
        store.clear()
    elif arguments.remove:
        store.remove([_document_name(document) for document in arguments.remove])
    elif documents:
        store.add_documents(documents)
    _print_contents(store.entries())


def _document_name(path: Path) -> str:
    """A document is stored under its real path, with `?` for any byte that is not valid UTF-8."""
    return os.path.realpath(path).encode(errors="replace").decode()


def _print_contents(entries: Sequence["Entry"]) -> None:
    from edgespec.device.memory.text_store import MAX_BYTES

    document_sizes = []
    reply_sizes = []
    for name, text in entries:
        size = len(text.encode())
        if name:
            print(f"{size:7}  {name}")
            document_sizes.append(size)
        else:
            reply_sizes.append(size)
    print(f"documents: {len(document_sizes)}, with {sum(document_sizes)} of {MAX_BYTES} bytes")
    print(f"replies: {len(reply_sizes)}, with {sum(reply_sizes)} of {MAX_BYTES} bytes")
