"""Show or change a device's memory: the documents and earlier replies that `--memory FILE` lets lookup draw on."""

import argparse
import os
from pathlib import Path

from edgespec.core.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="the memory, which --add makes if need be")
    # One change at a time, so that one which is refused leaves the file as it was.
    add = parser.add_mutually_exclusive_group().add_argument
    add("--add", type=Path, nargs="+", action="extend", default=[], metavar="DOCUMENT", help="text files to copy in")
    add("--remove", type=Path, nargs="+", action="extend", default=[], metavar="DOCUMENT")
    add("--clear", action="store_true", help="remove every document and reply")


def run(arguments: argparse.Namespace) -> None:
    from edgespec.config.files import read_text
    from edgespec.config.paths import user_path
    from edgespec.device.memory.text_store import MAX_BYTES, Entry, TextStore

    path = user_path(arguments.file)
    if not (arguments.add or path.exists()):
        raise UsageError(f"there is no {path}; make it with --add, or by giving it to `generate` or `app` as --memory")
    documents = [Entry(_name(each), read_text(each)) for each in arguments.add]
    memory = TextStore(path)
    if arguments.clear:
        memory.clear()
    elif arguments.remove:
        memory.remove([_name(each) for each in arguments.remove])
    elif documents:
        memory.add_documents(documents)
    entries = memory.entries()
    for name, text in entries:
        if name:
            print(f"{len(text.encode()):7}  {name}")
    for kind, named in ("documents", True), ("replies", False):
        sizes = [len(text.encode()) for name, text in entries if bool(name) == named]
        print(f"{kind}: {len(sizes)}, with {sum(sizes)} of {MAX_BYTES} bytes")


def _name(path: Path) -> str:
    return os.path.realpath(path).encode(errors="replace").decode()
