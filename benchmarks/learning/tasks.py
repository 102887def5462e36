"""The benchmark's prompts, which come from Spec-Bench and HumanEval, and recordings of the real models' replies."""

import json
import random
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from edgespec.bench.timing import DEFAULT_TEMPERATURE
from edgespec.chat.template import ChatTemplate
from edgespec.core.messages import Open
from edgespec.core.prompt import ChatPrompt, Message
from edgespec.core.sampling import Sampling
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET
from edgespec.models.llamacpp.tokenizer import read_tokenizer
from edgespec.models.recorded import Script, record
from edgespec.sim.model_pair import ModelPair
from edgespec.sim.prompts import load_prompts
from edgespec.sim.recording import read_recording, save_recording

DATA_HELP = "a folder with spec_bench.jsonl and humaneval.jsonl"
MAX_TOKENS = 160
# There are two samples of prompts, with none in common.
TUNING_SAMPLE = 0
REPORTED_SAMPLE = 1
# The first HumanEval problems become prompts, and the rest become the documents in a device's memory.
_PROMPT_PROBLEMS = 40
_FOLLOW_UPS = (
    "Go into more detail about the most important point.",
    "Give a concrete example.",
    "What do people most often get wrong about this?",
    "How would you explain it to a child?",
    "What should I look into next, and why?",
)


def make_prompts(data: Path, sample: int) -> dict[str, list[str]]:
    """Returns each task's prompts. For `chat`, they are only the first turns."""
    spec_bench = load_prompts(data / "spec_bench.jsonl")
    problems = _read_json_lines(data / "humaneval.jsonl")[sample:_PROMPT_PROBLEMS:2]

    def of_task(task: str) -> list[str]:
        return [prompt.text for prompt in spec_bench[120:] if prompt.task == task][sample::2]

    spelling = [
        f"Correct the spelling, and give the whole text.\n\n{_misspell(article)}"
        for article in of_task("summarization")[:3]
    ]
    renaming = [
        f"Rename this function to `solve`, and give all of it.\n\n{_solved(problem)}" for problem in problems[:3]
    ]
    quoting = [
        f"{' '.join(passage.split()[:130])}\n\nQuote the three most important sentences above, word for word."
        for passage in of_task("rag")[:6]
    ]
    questions = _read_json_lines(data / "spec_bench.jsonl")
    chat_openers = [entry["turns"][0] for entry in questions if entry["category"] in ("stem", "humanities")]
    first_mixed = 60 + 12 * sample
    return {
        "edit": spelling + renaming,
        "quote": quoting,
        "spec-bench": [prompt.text for prompt in spec_bench[first_mixed : first_mixed + 12]],
        "maths": of_task("math_reasoning")[:12],
        "code": [f"Complete this function.\n\n{problem['prompt']}" for problem in problems[10:16]],
        "chat": chat_openers[sample::6][:3],
    }


def memory_documents(data: Path) -> list[str]:
    """Returns solved HumanEval problems that no prompt uses."""
    return [_solved(problem) for problem in _read_json_lines(data / "humaneval.jsonl")[_PROMPT_PROBLEMS:]]


def load_recordings(data: Path, sample: int, folder: Path, threads: int) -> dict[str, list[Script]]:
    """Returns each task's replies. A task that `folder` does not hold yet is recorded first."""
    folder.mkdir(parents=True, exist_ok=True)
    recordings = {}
    for task, prompts in make_prompts(data, sample).items():
        path = folder / f"{task}-{sample}.npz"
        if not path.exists():
            follow_ups = _FOLLOW_UPS if task == "chat" else ()
            save_recording(path, _record_chats(prompts, follow_ups, threads), task)
        recordings[task] = read_recording(path)
    return recordings


def _read_json_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def _solved(problem: dict[str, str]) -> str:
    return problem["prompt"] + problem["canonical_solution"]


def _misspell(article: str) -> str:
    """Returns 100 words of the article, with two letters swapped in about 8% of the longer ones."""
    rng = random.Random(article)
    words = []
    for word in article.split()[1:101]:  # The first word is Spec-Bench's "Summarize:".
        if len(word) > 4 and rng.random() < 0.08:
            word = word[0] + word[2] + word[1] + word[3:]
        words.append(word)
    return " ".join(words)


def _record_chats(openers: list[str], follow_ups: tuple[str, ...], threads: int) -> list[Script]:
    """Holds one chat for each opener, in one batch. Returns all the replies of the first chat, then of the next."""
    chats = [[Message.from_text("user", text)] for text in openers]
    replies: list[list[Script]] = [[] for _ in openers]
    with ExitStack() as stack:
        pair = ModelPair(stack, DEFAULT_TARGET, DEFAULT_DRAFTER, [], 64, threads)
        pair.target.resize(8192)
        pair.drafter.resize(4096)
        template = ChatTemplate(read_tokenizer(pair.target))
        for turn in range(1 + len(follow_ups)):
            requests = []
            for index, chat in enumerate(chats):
                if turn:
                    pieces = (pair.vocabulary.pieces[token] for token in replies[index][-1].tokens)
                    chat.append(Message.from_text("assistant", b"".join(pieces).decode(errors="ignore")))
                    chat.append(Message.from_text("user", follow_ups[turn - 1]))
                prompt = template.encode(Open(ChatPrompt(tuple(chat)))).prompt_token_ids
                requests.append((prompt, Sampling(100 * turn + index, DEFAULT_TEMPERATURE)))
            scripts = record(pair.target, pair.drafter, requests, MAX_TOKENS, pair.vocabulary.ends)
            for chat_replies, script in zip(replies, scripts, strict=True):
                chat_replies.append(script)
    return [script for chat_replies in replies for script in chat_replies]
