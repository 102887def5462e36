"""Simulate many devices over wireless links, with the real verifier, devices and policies."""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from edgespec.cli.options import MODEL_HELP, POLICY_HELP, PROMPTS_HELP, assignment, cores, whole
from edgespec.core.errors import UsageError, needs_extra
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET

_SCENARIO_HELP = "a TOML file, or one that is built in: `edgespec sim list` names them"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Callable[[argparse.Namespace], None]) -> Callable[..., Any]:
        each = commands.add_parser(name, help=action.__doc__, description=action.__doc__, allow_abbrev=False)
        each.set_defaults(action=action)
        return each.add_argument

    command("list", _list)
    for name, action in {"run": _run, "compare": _compare, "sweep": _sweep}.items():
        add = command(name, action)
        add("scenario", metavar="SCENARIO", help=_SCENARIO_HELP)
        add("--set", type=assignment, action="append", default=[], metavar="KEY=VALUE", help="as in cell.rtt=20ms")
        add("--policy", action="append", default=[], metavar="NAME|FILE.py", help=f"best-fixed, {POLICY_HELP}")
        add("--seed", type=whole(0, 2**32 - 1), metavar="N", help="default: the scenario's")
        add("--out", type=Path, metavar="DIR", help=f"for tables and a report (default: results/SCENARIO-{name})")
        add("--json", action="store_true", help="print JSON, and write files only with --out")
        if name == "sweep":
            add(
                "--vary",
                type=assignment,
                action="append",
                default=[],
                metavar="KEY=A,B",
                help="or A;B, if they hold commas",
            )
        if name != "run":
            add("--seeds", type=whole(1, 10_000), default=5, metavar="N", help="how many (default: %(default)s)")
            add("--jobs", type=whole(1, 1024), metavar="N", help="local processes (default: one a core)")
            add("--dask", metavar="ADDRESS", help="run on this Dask scheduler's workers")

    add = command("plot", _plot)
    add("results", type=Path, metavar="DIR", help="the folder of a run or a sweep")
    add("--kind", choices=("metric", "cdf", "trace", "devices"), default="metric", help="default: %(default)s")
    add("--y", metavar="COLUMN", help="what to show (default: goodput, latency, backlog or share, by kind)")
    add("--x", metavar="KEY", help="a swept key; for --kind devices, a column")
    add("--out", type=Path, required=True, metavar="FILE", help="ending in .pdf or .svg")

    add = command("record", _record)
    add("--out", type=Path, required=True, metavar="FILE.npz")
    add("--target", default=DEFAULT_TARGET, metavar="MODEL", help=f"{MODEL_HELP} (default: %(default)s)")
    add("--drafter", default=DEFAULT_DRAFTER, metavar="MODEL", help="default: %(default)s")
    add("--prompts", type=Path, metavar="FILE", help=PROMPTS_HELP)
    add("--count", type=whole(1, 1000), default=12, metavar="N", help="the most prompts (default: %(default)s)")
    add("--max-tokens", type=whole(1, 4096), default=128, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, default=0.7, metavar="T", help="default: %(default)s")
    add("--seed", type=whole(0, 2**32 - 1), default=0, metavar="N", help="of the first reply (default: 0)")


def run(arguments: argparse.Namespace) -> None:
    arguments.action(arguments)


def _list(arguments: argparse.Namespace) -> None:
    """Name the built-in scenarios and profiles, with their files."""
    from edgespec.config.catalog import built_in
    from edgespec.config.toml_file import read_toml

    for title, folder in {
        "scenarios": "sim",
        "device profiles": "device/profiles",
        "server profiles": "server/profiles",
    }.items():
        paths = built_in(folder)
        print(f"{title}, in {next(iter(paths.values())).parent}")
        for name, path in paths.items():
            table = read_toml(path)
            print(f"  {name:14}{table.get('description') or table['source']}")


def _run(arguments: argparse.Namespace) -> None:
    """Run a scenario once."""
    from edgespec import sim
    from edgespec.sim.studies.report import device_table, format_value

    if len(arguments.policy) > 1:
        raise UsageError("`sim run` takes one policy; use `edgespec sim compare` for several")
    out = _out(arguments, "run")
    result = sim.run(
        arguments.scenario, _changes(arguments) | dict(zip(["policy"], arguments.policy, strict=False)), out=out
    )
    setup = {name: result.scenario[name] for name in ("policy", "mode", "seed")}
    setup["parameters"] = result.scenario["policies"].get(Path(setup["policy"]).stem, {})
    if arguments.json:
        print(json.dumps({"simulated": True} | setup | result.summary | {"devices": result.devices}))
        return
    _print(device_table(result.devices))
    print("", *(f"{name:26}{format_value(value)}" for name, value in (setup | result.summary).items()), sep="\n")
    print(f"\nSimulated. Tables and report.html are in {out}")


def _compare(arguments: argparse.Namespace) -> None:
    """Run the policies given with --policy, or else every built-in one, on the same draws."""
    from edgespec.sim.studies.sweeps import COMPARISON

    mode = dict(arguments.set).get("mode")
    cases = [case for case in COMPARISON if mode in (None, "auto", case["mode"])]
    _study(arguments, {"policy": arguments.policy} if arguments.policy else cases or [{"mode": mode}], "compare")


def _sweep(arguments: argparse.Namespace) -> None:
    """Run every combination of some keys' values, on several seeds. It resumes where it was stopped."""
    vary = {
        key: [each.strip() for each in text.split(";" if ";" in text else ",") if each.strip()]
        for key, text in arguments.vary
    }
    if len(vary) < len(arguments.vary) or ("policy" in vary and arguments.policy):
        raise UsageError("a key is varied twice; give all its values in one --vary")
    _study(arguments, ({"policy": arguments.policy} if arguments.policy else {}) | vary, "sweep")


def _study(arguments: argparse.Namespace, vary: Any, command: str) -> None:
    with needs_extra("sim"):
        import scipy  # noqa: F401
    from edgespec import sim

    out, jobs = _out(arguments, command), arguments.jobs or len(cores())
    study = sim.sweep(
        arguments.scenario, vary, _changes(arguments), seeds=arguments.seeds, out=out, jobs=jobs, dask=arguments.dask
    )
    if arguments.json:
        print(json.dumps({"simulated": True, "runs": study.table("runs")}))
    else:
        _print(study.overview())
        print(f"\nSimulated, with 95% intervals over {arguments.seeds} seeds. Tables and report.html are in {out}")


def _plot(arguments: argparse.Namespace) -> None:
    """Draw one figure, as wide as a paper's column."""
    from edgespec import sim

    sim.plot(sim.load(arguments.results), arguments.out, arguments.kind, y=arguments.y, x=arguments.x)


def _record(arguments: argparse.Namespace) -> None:
    """Record a real target's replies and a drafter's guesses, for scenarios to replay."""
    from tqdm import tqdm

    from edgespec.core.sampling import Sampling
    from edgespec.sim.prompts import load_prompts
    from edgespec.sim.recording import make_scripts, save_recording

    if arguments.out.suffix != ".npz" or not arguments.out.parent.is_dir():
        raise UsageError(
            f"cannot save a recording as {arguments.out}; give a name that ends in .npz, in a folder that exists"
        )
    texts = [prompt.text for prompt in load_prompts(arguments.prompts)[: arguments.count]]
    settings, scripts = Sampling(arguments.seed, arguments.temperature), []
    made = make_scripts(
        arguments.target, arguments.drafter, texts, settings, arguments.max_tokens, min(16, len(cores()))
    )
    for script in tqdm(made, total=len(texts), unit="reply", disable=None):
        scripts.append(script)
        save_recording(
            arguments.out, scripts, f"{Path(arguments.drafter).name} drafting for {Path(arguments.target).name}"
        )
    print(f"{arguments.out}: {len(scripts)} replies, {sum(script.length for script in scripts)} tokens")


def _changes(arguments: argparse.Namespace) -> dict[str, Any]:
    return dict(arguments.set) | ({} if arguments.seed is None else {"seed": arguments.seed})


def _out(arguments: argparse.Namespace, command: str) -> Path | None:
    default = None if arguments.json else Path("results", f"{Path(arguments.scenario).stem}-{command}")
    return Path(arguments.out) if arguments.out else default


def _print(lines: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(text.rjust(width) for text, width in zip(line, widths, strict=True)))
