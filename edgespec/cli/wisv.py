"""Train a head for the lossy wisv rules, and measure what lossy rules gain and lose."""

import argparse
from pathlib import Path

from edgespec.cli.options import MODEL_HELP, assignment, cores, whole
from edgespec.core.errors import UsageError, needs_extra
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET

_HEAD = "head.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, action, count in ("train", _train, 80), ("test", _test, 120):
        command = commands.add_parser(name, help=action.__doc__, description=action.__doc__, allow_abbrev=False)
        command.set_defaults(action=action)
        add = command.add_argument
        add("questions", type=Path, metavar="FILE", help="JSON lines with `question` and `answer`, as in GSM8K")
        add("--out", type=Path, default="wisv", metavar="DIR", help=f"for {_HEAD}, and to resume from (default: wisv)")
        add(
            "--count",
            type=whole(1, 10_000),
            default=count,
            metavar="N",
            help="the most questions (default: %(default)s)",
        )
        add("--target", default=DEFAULT_TARGET, metavar="MODEL", help=f"{MODEL_HELP} (default: %(default)s)")
        add("--drafter", default=DEFAULT_DRAFTER, metavar="MODEL", help="default: %(default)s")
    add("--scenario", default="wisv", help="gives the policy, the profiles, and a link for each group (default: wisv)")
    add("--set", type=assignment, action="append", default=[], metavar="KEY=VALUE", help="changes the scenario")


def run(arguments: argparse.Namespace) -> None:
    with needs_extra("server"):
        import llama_cpp  # noqa: F401
    with needs_extra("sim"):
        import scipy  # noqa: F401
    if arguments.out.exists() and not arguments.out.is_dir():
        raise UsageError(f"{arguments.out} is a file; give --out a folder")
    arguments.action(arguments, min(16, len(cores())))


def _train(arguments: argparse.Namespace, threads: int) -> None:
    """Label the mismatches in the target's answers to the first questions, and fit a head to them."""
    from edgespec.server.head_file import save_head
    from edgespec.wisv.questions import read_questions
    from edgespec.wisv.training import train

    questions = read_questions(arguments.questions)[: arguments.count]
    fit = train(questions, arguments.target, arguments.drafter, arguments.out, threads)
    save_head(arguments.out / _HEAD, fit.head)
    print(f"{len(questions)} questions gave {fit.examples} model-labelled examples; {fit.changed} changed the answer")
    print(f"cross-validated area under the ROC curve: head {fit.head_auc:.3f}, margin rule {fit.margin_auc:.3f}")
    print(f"serve with --lossy --wisv-head {arguments.out / _HEAD}")


def _test(arguments: argparse.Namespace, threads: int) -> None:
    """Compare lossy and exact rules in virtual time, on questions that the head was not trained on."""
    from edgespec.server.head_file import read_head
    from edgespec.sim.experiment import prepare
    from edgespec.sim.scenario import load_scenario
    from edgespec.wisv.evaluation import evaluate, table
    from edgespec.wisv.questions import read_questions

    if not (arguments.out / _HEAD).exists():
        raise UsageError(f"{arguments.out} has no {_HEAD}; run `edgespec wisv train` with the same --out first")
    head = read_head(arguments.out / _HEAD)
    questions = [each for each in read_questions(arguments.questions) if each.digest not in head.questions]
    if not questions:
        raise UsageError(f"the head was trained on every question in {arguments.questions}; give a file of others")
    models = {"models.target": arguments.target, "models.drafter": arguments.drafter}
    experiment = prepare(load_scenario(arguments.scenario, models | dict(arguments.set)))
    outcomes = evaluate(experiment, head, questions[: arguments.count], arguments.out, threads)
    print(table(outcomes), f"\n{len(outcomes)} questions. Text and accuracy are real; times are simulated.", sep="\n")
