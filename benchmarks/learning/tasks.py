"""The benchmark's prompts, made from Spec-Bench and HumanEval, and recordings of the real models' replies to them."""

import json
import random
from contextlib import ExitStack
from pathlib import Path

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

MAX_TOKENS = 160
_FOLLOW_UPS = (
    "Go into more detail about the most important point.",
    "Give a concrete example.",
    "What do people most often get wrong about this?",
    "How would you explain it to a child?",
    "What should I look into next, and why?",
)


def problems(data: Path) -> list[dict[str, str]]:
    return [json.loads(line) for line in (data / "humaneval.jsonl").read_text().splitlines()]


def prompts(data: Path, sample: int) -> dict[str, list[str]]:
    """Samples share no prompt. `chat` has only first turns."""
    bench, code = load_prompts(data / "spec_bench.jsonl"), problems(data)[sample:40:2]

    def task(name: str) -> list[str]:
        return [each.text for each in bench[120:] if each.task == name][sample::2]

    def misspelt(text: str) -> str:
        words, rng = text.split()[1:101], random.Random(text)
        return " ".join(w[0] + w[2] + w[1] + w[3:] if len(w) > 4 and rng.random() < 0.08 else w for w in words)

    lines = map(json.loads, (data / "spec_bench.jsonl").read_text().splitlines())
    return {
        "edit": [
            *(
                f"Correct the spelling, and give the whole text.\n\n{misspelt(each)}"
                for each in task("summarization")[:3]
            ),
            *(
                f"Rename this function to `solve`, and give all of it.\n\n{each['prompt']}{each['canonical_solution']}"
                for each in code[:3]
            ),
        ],
        "quote": [
            f"{' '.join(each.split()[:130])}\n\nQuote the three most important sentences above, word for word."
            for each in task("rag")[:6]
        ],
        "spec-bench": [each.text for each in bench[60 + 12 * sample :][:12]],
        "maths": task("math_reasoning")[:12],
        "code": [f"Complete this function.\n\n{each['prompt']}" for each in code[10:16]],
        "chat": [each["turns"][0] for each in lines if each["category"] in ("stem", "humanities")][sample::6][:3],
    }


def recordings(data: Path, sample: int, folder: Path, threads: int) -> dict[str, list[Script]]:
    """A chat's turns follow each other. Each task is recorded once, into `folder`."""
    texts = prompts(data, sample)
    paths = {task: folder / f"{task}-{sample}.npz" for task in texts}
    for task in (task for task, path in paths.items() if not path.exists()):
        folder.mkdir(parents=True, exist_ok=True)
        save_recording(paths[task], _record(texts[task], _FOLLOW_UPS if task == "chat" else (), threads), task)
    return {task: read_recording(path) for task, path in paths.items()}


def _record(texts: list[str], follow_ups: tuple[str, ...], threads: int) -> list[Script]:
    chats, turns = [[Message.from_text("user", text)] for text in texts], []
    with ExitStack() as stack:
        pair = ModelPair(stack, DEFAULT_TARGET, DEFAULT_DRAFTER, [], 64, threads)
        pair.target.resize(8192)
        pair.drafter.resize(4096)
        template, pieces = ChatTemplate(read_tokenizer(pair.target)), pair.vocabulary.pieces
        for turn, follow_up in enumerate((*follow_ups, "")):
            requests = [
                (template.encode(Open(ChatPrompt(tuple(chat)))).prompt_token_ids, Sampling(100 * turn + index, 0.7))
                for index, chat in enumerate(chats)
            ]
            turns.append(list(record(pair.target, pair.drafter, requests, MAX_TOKENS, pair.vocabulary.ends)))
            for chat, script in zip(chats, turns[-1], strict=True):
                text = b"".join(pieces[token] for token in script.tokens).decode(errors="ignore")
                chat += [Message.from_text("assistant", text), Message.from_text("user", follow_up)]
    return [script for chat in zip(*turns, strict=True) for script in chat]
