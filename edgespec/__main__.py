"""Runs the command line as `python -m edgespec`."""

from edgespec.cli import main

main()
