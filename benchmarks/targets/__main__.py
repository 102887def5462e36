"""Runs one of the benchmarks of hybrid targets and LoRA adapters."""

import argparse

from benchmarks.targets import hybrid, lora

BENCHMARKS = {"hybrid": hybrid.run, "lora": lora.run}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.targets", description=__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    BENCHMARKS[parser.parse_args().benchmark]()


if __name__ == "__main__":
    main()
