"""Simulate many devices on wireless links, with the same verifier, drafting code and policies that run live."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from edgespec.bench.machine import cores
from edgespec.cli import sim_profile
from edgespec.cli.options import (
    POLICY_HELP,
    PROMPTS_HELP,
    SHOW_DEFAULT,
    add_assignments,
    add_draft_model_argument,
    add_subcommand,
    add_target_argument,
    default_threads,
    whole,
)
from edgespec.cli.terminal import align_columns
from edgespec.core.errors import UsageError, needs_extra

_MAX_SEED = 2**32 - 1
# The flags of `sim plot` that go to the function `plot` as they are.
_PLOT_OPTIONS = "y x table along ratio title xlabel ylabel xlim ylim xscale yscale size"
_BUILT_IN_FOLDERS = {"scenarios": "sim", "device profiles": "device/profiles", "server profiles": "server/profiles"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    add_subcommand(commands, "list", _list)

    _add_scenario_arguments(add_subcommand(commands, "run", _run_once), "run")

    compare = add_subcommand(commands, "compare", _compare)
    _add_scenario_arguments(compare, "compare")
    _add_study_arguments(compare)

    sweep = add_subcommand(commands, "sweep", _sweep)
    _add_scenario_arguments(sweep, "sweep")
    add_assignments(sweep, "--vary", "a key and its values; write A;B if they hold commas", "KEY=A,B")
    _add_study_arguments(sweep)

    _add_plot_arguments(add_subcommand(commands, "plot", _plot))
    _add_record_arguments(add_subcommand(commands, "record", _record))
    sim_profile.add_arguments(add_subcommand(commands, "profile", sim_profile.estimate))


def _add_scenario_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    add = parser.add_argument
    add("scenario", metavar="SCENARIO", help="a TOML file, or a built-in scenario from `edgespec sim list`")
    add_assignments(parser, "--set", "override a key of the scenario, as in cell.rtt=20ms; may be repeated")
    add("--policy", action="append", default=[], metavar="NAME|FILE.py", help=f"best-fixed, {POLICY_HELP}")
    add("--seed", type=whole(0, _MAX_SEED), metavar="N", help="the random seed (default: the scenario's)")
    add("--out", type=Path, metavar="DIR", help=f"the folder for the results (default: results/SCENARIO-{command})")
    add("--json", action="store_true", help="print JSON, and write files only if --out is given")


def _add_study_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--seeds", type=whole(1, 10_000), default=5, metavar="N", help=f"the seeds to run each case on {SHOW_DEFAULT}")
    add(
        "--baseline",
        action="append",
        default=[],
        metavar="POLICY|KEY=VALUE",
        help="the case that ratios divide by, at each point; may be repeated (default: the first policy)",
    )
    add("--jobs", type=whole(1, 1024), metavar="N", help="the number of local processes (default: one a core)")
    add("--dask", metavar="ADDRESS", help="run on this Dask scheduler's workers")


def _add_plot_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("results", type=Path, metavar="DIR", help="the folder of a run or a sweep")
    add("--out", type=Path, required=True, metavar="FILE", help="the figure to write: a .pdf, .svg or .png")
    kinds = ("metric", "cdf", "trace", "devices", "scatter")
    add("--kind", choices=kinds, default="metric", help=f"the plot {SHOW_DEFAULT}")
    add("--y", metavar="COLUMN", help="the column to plot (default: goodput, latency, backlog or share, by kind)")
    add("--x", metavar="KEY|COLUMN", help="the swept key or the column on the x axis")
    add("--table", metavar="NAME", help="runs, devices, replies, rounds, servers or timeline (default: by the columns)")
    add("--along", metavar="KEY", help="if x is a column, the swept key that lines follow (default: the last number)")
    add("--ratio", action="store_true", help="draw a metric's ratio to the baseline, paired by seed")
    add_assignments(parser, "--where", "draw only the cases with this value; may be repeated")
    add("--title", metavar="TEXT", help="a title above the figure")
    add_assignments(parser, "--legend", "rename an entry of the legend, or a part of it; may be repeated", "OLD=NEW")
    for axis in "xy":
        add(f"--{axis}label", metavar="TEXT", help=f"the {axis} axis's label, in which $...$ is a formula")
        add(f"--{axis}lim", type=_limit, nargs=2, metavar=("LOW", "HIGH"), help="its ends; either may be auto")
        add(f"--{axis}scale", choices=("linear", "log"), help="its scale")
    add("--size", type=float, nargs=2, default=(3.5, 2.5), metavar=("W", "H"), help="in inches (default: 3.5 2.5)")


def _limit(text: str) -> float | None:
    try:
        return None if text == "auto" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"cannot read {text!r}; give a number in the axis's unit, or auto") from None


def _add_record_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="FILE.npz", help="the recording to write")
    add_target_argument(parser)
    add_draft_model_argument(parser)
    add("--prompts", type=Path, metavar="FILE", help=PROMPTS_HELP)
    add("--count", type=whole(1, 1000), default=12, metavar="N", help=f"the most prompts to use {SHOW_DEFAULT}")
    add("--max-tokens", type=whole(1, 4096), default=128, metavar="N", help=f"the longest reply {SHOW_DEFAULT}")
    add("--temperature", type=float, default=0.7, metavar="T", help=f"0 is greedy decoding {SHOW_DEFAULT}")
    add("--seed", type=whole(0, _MAX_SEED), default=0, metavar="N", help=f"the first reply's seed {SHOW_DEFAULT}")


def run(arguments: argparse.Namespace) -> None:
    arguments.action(arguments)


def _list(_: argparse.Namespace) -> None:
    """List the built-in scenarios and profiles, and the folders that hold them."""
    from edgespec.config.catalog import built_in
    from edgespec.config.toml_file import read_toml

    for title, folder in _BUILT_IN_FOLDERS.items():
        paths = built_in(folder)
        first_path = next(iter(paths.values()))
        print(f"{title}, in {first_path.parent}")
        for name, path in paths.items():
            table = read_toml(path)
            print(f"  {name:14}{table.get('description') or table['source']}")


def _run_once(arguments: argparse.Namespace) -> None:
    """Run a scenario once."""
    from edgespec.sim.studies.overview import device_table, estimate_notes, format_value, row_table
    from edgespec.sim.studies.sweeps import run_as_study
    from edgespec.sim.studies.tables import columns_of

    if len(arguments.policy) > 1:
        raise UsageError("`sim run` takes one policy; use `edgespec sim compare` for several")
    overrides = _overrides(arguments)
    if arguments.policy:
        overrides["policy"] = arguments.policy[0]
    out = _output_folder(arguments, "run")
    study = run_as_study(arguments.scenario, overrides, out)
    result = study.runs[0].result

    setup = {name: result.scenario[name] for name in ("policy", "mode", "seed")}
    if setup["mode"] == "lockstep":
        setup |= {name: result.scenario[name] for name in ("rule", "upload_top_k")}
    setup["parameters"] = result.scenario["policies"].get(Path(setup["policy"]).stem, {})
    if arguments.json:
        tables = {"devices": result.devices, "servers": result.servers, "profiles": study.profile_rows()}
        print(json.dumps({"simulated": True} | setup | result.summary | tables))
        return
    _print_table(device_table(result.devices))
    print()
    if len(result.servers) > 1:
        _print_table(row_table(result.servers, columns_of(result.servers)))
        print()
    for line in align_columns(
        [(name, format_value(each)) for name, each in (setup | result.summary).items()], str.ljust
    ):
        print(line.rstrip())
    print("", *estimate_notes(study), f"Simulated. Tables and report.html are in {out}", sep="\n")


def _compare(arguments: argparse.Namespace) -> None:
    """Compare the policies given with --policy, or else all built-in ones, on the same random draws."""
    from edgespec.sim.studies.sweeps import COMPARISON

    if arguments.policy:
        _run_study(arguments, {"policy": arguments.policy}, "compare")
        return
    mode = dict(arguments.set).get("mode")
    cases = [case for case in COMPARISON if mode in (None, "auto", case["mode"])]
    # An unknown mode matches no case. Passing it on lets the scenario's own check name the mistake.
    _run_study(arguments, cases or [{"mode": mode}], "compare")


def _sweep(arguments: argparse.Namespace) -> None:
    """Run every combination of the varied keys' values, on several seeds. A sweep that was stopped resumes."""
    varied = {"policy": arguments.policy} if arguments.policy else {}
    for key, text in arguments.vary:
        if key in varied:
            raise UsageError("a key is varied twice; give all its values in one --vary")
        separator = ";" if ";" in text else ","
        varied[key] = [value.strip() for value in text.split(separator) if value.strip()]
    _run_study(arguments, varied, "sweep")


def _run_study(arguments: argparse.Namespace, vary: Any, command: str) -> None:
    with needs_extra("sim"):
        import scipy  # noqa: F401
    from edgespec import sim
    from edgespec.sim.studies.overview import overview_notes

    out = _output_folder(arguments, command)
    study = sim.sweep(
        arguments.scenario,
        vary,
        _overrides(arguments),
        seeds=arguments.seeds,
        baseline=_baseline(arguments.baseline),
        out=out,
        jobs=arguments.jobs or len(cores()),
        dask=arguments.dask,
    )
    if arguments.json:
        tables = {"runs": study.table("runs"), "summary": study.table("summary"), "profiles": study.profile_rows()}
        print(json.dumps({"simulated": True} | tables))
    else:
        _print_table(study.overview())
        print("", *overview_notes(study), f"Tables and report.html are in {out}", sep="\n")


def _baseline(texts: Sequence[str]) -> dict[str, str]:
    settings = {}
    for text in texts:
        key, value = text.split("=", 1) if "=" in text else ("policy", text)
        if key.strip() in settings:
            raise UsageError(f"--baseline gives {key} twice; name one baseline")
        settings[key.strip()] = value.strip()
    return settings


def _plot(arguments: argparse.Namespace) -> None:
    """Draw one figure from saved results, as wide as a column of a paper."""
    from edgespec import sim

    options = {name: getattr(arguments, name) for name in _PLOT_OPTIONS.split()}
    options |= {"where": dict(arguments.where), "legend": dict(arguments.legend)}
    sim.plot(sim.load(arguments.results), arguments.out, arguments.kind, **options)


def _record(arguments: argparse.Namespace) -> None:
    """Record the logits of a real target and draft model over some replies, for scenarios to replay."""
    from tqdm import tqdm

    from edgespec.core.sampling import Sampling
    from edgespec.sim.prompts import load_prompts
    from edgespec.sim.recording import make_scripts, save_recording

    out = arguments.out
    if out.suffix != ".npz" or not out.parent.is_dir():
        raise UsageError(f"cannot save a recording as {out}; give a name that ends in .npz, in a folder that exists")
    texts = [prompt.text for prompt in load_prompts(arguments.prompts)[: arguments.count]]
    sampling = Sampling(arguments.seed, arguments.temperature)
    source = f"{Path(arguments.drafter).name} drafting for {Path(arguments.target).name}"
    replies = make_scripts(
        arguments.target, arguments.drafter, texts, sampling, arguments.max_tokens, default_threads()
    )
    scripts = []
    for script in tqdm(replies, total=len(texts), unit="reply", disable=None):
        scripts.append(script)
        # Saving after every reply leaves a usable file if the command is interrupted.
        save_recording(out, scripts, source)
    print(f"{out}: {len(scripts)} replies, {sum(script.length for script in scripts)} tokens")


def _overrides(arguments: argparse.Namespace) -> dict[str, Any]:
    overrides = dict(arguments.set)
    if arguments.seed is not None:
        overrides["seed"] = arguments.seed
    return overrides


def _output_folder(arguments: argparse.Namespace, command: str) -> Path | None:
    if arguments.out:
        return Path(arguments.out)
    if arguments.json:
        return None
    return Path("results", f"{Path(arguments.scenario).stem}-{command}")


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    for line in align_columns(rows, str.rjust):
        print(line)
