"""Train the head for WISV's lossy acceptance rules, and measure the speed and accuracy of the lossy rules."""

import argparse
from pathlib import Path

from edgespec.cli.options import (
    SHOW_DEFAULT,
    add_assignments,
    add_draft_model_argument,
    add_subcommand,
    add_target_argument,
    default_threads,
    whole,
)
from edgespec.core.errors import UsageError, needs_extra

_HEAD_FILE = "head.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_shared_arguments(add_subcommand(commands, "train", _train), default_count=80)

    test = add_subcommand(commands, "test", _test)
    _add_shared_arguments(test, default_count=120)
    test.add_argument(
        "--scenario",
        default="wisv",
        help=f"the scenario that gives the policy, the profiles and each group's link {SHOW_DEFAULT}",
    )
    add_assignments(test, "--set", "override a key of the scenario; may be repeated")


def _add_shared_arguments(parser: argparse.ArgumentParser, default_count: int) -> None:
    add = parser.add_argument
    add("questions", type=Path, metavar="FILE", help="JSON lines with `question` and `answer`, as in GSM8K")
    add(
        "--out",
        type=Path,
        default="wisv",
        metavar="DIR",
        help=f"the folder for {_HEAD_FILE}, and for the progress from which a run resumes {SHOW_DEFAULT}",
    )
    add("--count", type=whole(1, 10_000), default=default_count, metavar="N", help=f"the most questions {SHOW_DEFAULT}")
    add_target_argument(parser)
    add_draft_model_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    with needs_extra("server"):
        import llama_cpp  # noqa: F401
    with needs_extra("sim"):
        import scipy  # noqa: F401
    if arguments.out.exists() and not arguments.out.is_dir():
        raise UsageError(f"{arguments.out} is a file; give --out a folder")
    arguments.action(arguments)


def _train(arguments: argparse.Namespace) -> None:
    """Label each rejected draft token by whether accepting it changes the target's answer, and fit a head to that."""
    from edgespec.server.head_file import save_head
    from edgespec.wisv.questions import read_questions
    from edgespec.wisv.training import train

    questions = read_questions(arguments.questions)[: arguments.count]
    fit = train(questions, arguments.target, arguments.drafter, arguments.out, default_threads())
    head_path = arguments.out / _HEAD_FILE
    save_head(head_path, fit.head)
    print(f"{len(questions)} questions gave {fit.examples} model-labelled examples; {fit.changed} changed the answer")
    print(f"cross-validated area under the ROC curve: head {fit.head_auc:.3f}, margin rule {fit.margin_auc:.3f}")
    print(f"serve with --lossy --wisv-head {head_path}")


def _test(arguments: argparse.Namespace) -> None:
    """Compare the lossy and the exact rules in simulated time, on questions that the head was not trained on."""
    from edgespec.server.head_file import read_head
    from edgespec.sim.experiment import prepare
    from edgespec.sim.scenario import load_scenario
    from edgespec.wisv.evaluation import evaluate, table
    from edgespec.wisv.questions import read_questions

    head_path = arguments.out / _HEAD_FILE
    if not head_path.exists():
        raise UsageError(f"{arguments.out} has no {_HEAD_FILE}; run `edgespec wisv train` with the same --out first")
    head = read_head(head_path)
    held_out = [question for question in read_questions(arguments.questions) if question.digest not in head.questions]
    if not held_out:
        raise UsageError(f"the head was trained on every question in {arguments.questions}; give a file of others")
    models = {"models.target": arguments.target, "models.drafter": arguments.drafter}
    experiment = prepare(load_scenario(arguments.scenario, models | dict(arguments.set)))
    outcomes = evaluate(experiment, head, held_out[: arguments.count], arguments.out, default_threads())
    print(table(outcomes))
    print(f"\n{len(outcomes)} questions. Text and accuracy are real; times are simulated.")
