"""Print one of the sample files for a server: its configuration, its systemd unit, or a proxy's configuration."""

import argparse

_FILES = ("edgespec.toml", "edgespec.service", "haproxy-https.cfg")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", choices=_FILES, metavar="FILE", help=f"one of {', '.join(_FILES)}")


def run(arguments: argparse.Namespace) -> None:
    from edgespec.config.catalog import built_in_file

    print(built_in_file(f"server/{arguments.file}").read_text(), end="")
