"""The checks. Each prints a line as it ends."""

import logging
import time
from contextlib import AsyncExitStack, closing
from importlib.metadata import version
from importlib.util import find_spec
from statistics import fmean
from typing import Any

from edgespec.config.store import cache_dir
from edgespec.core.engine import Totals
from edgespec.core.errors import EdgespecError, needs_extra
from edgespec.core.messages import ModelInfo
from edgespec.device.client import connect_async
from edgespec.device.connection import Connection
from edgespec.device.drafter_process import LoadRequest
from edgespec.device.supervisor import DrafterSupervisor
from edgespec.draft_models.loading import AUTO, parse_drafter, recommended
from edgespec.hub.pull import TARGET_QUANT, pull
from edgespec.wire import codec
from edgespec.wire.address import DEFAULT_ADDRESS, Endpoint, parse_servers
from edgespec.wire.link import parse_link

# By module: what it is for, and the extra that has it.
_BACK_ENDS = {
    "llama_cpp": ("GGUF models", "llama"),
    "onnxruntime": ("onnx: drafters", "onnx"),
    "onnxruntime_qnn": ("qnn: drafters", "qnn"),
}
# By the suffix of an entry in the cache: how its name starts on the command line.
_CACHED = {".gguf": "", ".split": "", ".export": "onnx:"}
_PROMPTS = ("Explain why the sea is salty.", "Write a Python function that reverses a string.")
_TOKENS = 48
# A trial this short cannot tell a smaller gain from none.
_PAYS = 1.1


class Report(logging.Handler):
    faults = 0

    def line(self, topic: str, text: str, mark: str = "ok") -> None:
        self.faults += mark == "FAIL"
        print(f"{mark:5}{topic:12}{text}", flush=True)

    def emit(self, record: logging.LogRecord) -> None:
        self.line("warning", record.getMessage(), "FAIL")


def machine(report: Report) -> None:
    for module, (purpose, extra) in _BACK_ENDS.items():
        if find_spec(module):
            report.line("back end", f"{module}, for {purpose}")
        else:
            report.line("back end", f"no {module}; for {purpose}, install edgespec with its '{extra}' extra", "-")
    if find_spec("llama_cpp"):
        from edgespec.models.llamacpp import gpu, kernel, llama

        llama.quiet()
        native = kernel.load("auto")
        text = native.name if native else "none, for the reason above, so GGUF models are slower"
        report.line("kernel", f"{text}, on llama-cpp-python {version('llama-cpp-python')}", "ok" if native else "-")
        names = [f"{each.name}, {each.free_bytes / 1e9:.1f} GB free" for each in gpu.gpus()]
        report.line("GPU", "; ".join(names) or gpu.install_advice() or "none", "ok" if names else "-")
    folder = cache_dir() / "models"
    entries = [each for each in sorted(folder.glob("*/*/*")) if each.suffix in _CACHED]
    for entry in entries:
        size = sum(each.stat().st_size for each in (entry, *entry.rglob("*")) if each.is_file())
        name = f"{_CACHED[entry.suffix]}{entry.parent.relative_to(folder).as_posix()}:{entry.stem}"
        report.line("model", f"{name}, {size / 1e9:.2f} GB")
    if not entries:
        report.line("model", f"none in {folder}; the first command that needs one fetches it", "-")


def target(report: Report, name: str) -> None:
    with needs_extra("llama"):
        from edgespec.chat.template import ChatTemplate
        from edgespec.models.llamacpp.llama import Llama
        from edgespec.models.llamacpp.tokenizer import read_tokenizer

    with closing(Llama(pull(name, TARGET_QUANT), cache_tokens=256, sequences=1, batch_rows=8, threads=1)) as llama:
        report.line("target", f"{llama.metadata('general.architecture')}; on the CPU, {llama.runs_on}")
        exact = (
            "token for token" if llama.exact else "in distribution only; docs/reference/kernel.md says what is covered"
        )
        report.line("exact", exact, "ok" if llama.exact else "-")
        output_format = ChatTemplate(read_tokenizer(llama)).vocabulary.output_format
        if llama.metadata("tokenizer.chat_template"):
            report.line(
                "template", f"{'no ' * (not output_format.calls)}tools, {'no ' * (not output_format.thinking)}thinking"
            )
        else:
            report.line("template", "none, so it cannot chat; serve it with --chat-template FILE", "-")
    report.line("next", f"edgespec serve --target {name}", "")


async def device(report: Report, server: str, options: dict[str, Any]) -> None:
    choice, link = parse_drafter(options["drafter"]), options["link"] and parse_link(options["link"])
    async with AsyncExitStack() as stack:
        answers = []
        for address in _servers(report, server, options["broker"]):
            connection = Connection([address], link)
            stack.push_async_callback(connection.aclose)
            if answer := await _server(report, connection):
                answers.append((*answer, connection))
        model, rtt_s, connection = answers[0] if answers else (None, 0.0, connection)
        if len({each.fingerprint for each, _, _ in answers}) > 1 and not options["broker"]:
            report.line("server", "their targets differ, so a reply cannot move between them; serve one file", "FAIL")
        pass_s = 0.0
        if name := (model and recommended(model)) if choice.model == AUTO else choice.model:
            worker = DrafterSupervisor(LoadRequest(name, model.context if model else 512, options["threads"]))
            stack.push_async_callback(worker.close)
            await worker.start(quietly=True)
            if worker.traits:
                pass_s, shape = worker.traits.pass_s, "trees" if worker.traits.trees else "chains"
                report.line(
                    "drafter", f"{name} drafts {shape}, {1e3 * pass_s:.0f} ms a pass, on {worker.traits.runs_on}"
                )
            if model:
                await worker.check(model, connection)
            if not worker.context_for(model):
                return
            report.line("vocabulary", "the drafter's agrees with the target's")
    if model:
        endpoint = connection.addresses[0]
        # A broker could send the two halves of the trial to different servers.
        options = options | {"broker": None}
        await _trial(report, endpoint.url if endpoint.token else endpoint.address, options, model, rtt_s, pass_s)


def _servers(report: Report, server: str, broker: str | None) -> list[Endpoint]:
    listed = parse_servers(server)
    if not broker:
        return listed
    from edgespec.device.discovery import Discovery

    fleet = Discovery(broker, listed)
    with closing(fleet.board) as board:
        board.settled.wait(10)
        announced = fleet.announced(None)
        if board.connected:
            text = f"{board.address} announces {len(board.read('servers'))} servers, {len(announced)} for this device"
            report.line("broker", text, "ok" if announced else "-")
    return announced if announced and server == DEFAULT_ADDRESS else fleet.servers(None)


async def _server(report: Report, connection: Connection) -> tuple[ModelInfo, float] | None:
    times = []
    try:
        for _ in range(4):
            began_at = time.monotonic()
            model = codec.decode_model((await connection.describe()).model)
            times.append(time.monotonic() - began_at)
    except EdgespecError as error:
        report.line("server", str(error), "FAIL")
        return None
    exact = "token for token" if model.exact else "in distribution"
    report.line("server", f"{connection.address} runs {model.name!r}, context {model.context}, exact {exact}")
    report.line("round trip", f"{1e3 * min(times):.0f} ms")
    return model, min(times)


async def _trial(
    report: Report, server: str, options: dict[str, Any], model: ModelInfo, rtt_s: float, pass_s: float
) -> None:
    """Drafting pays if it does in a few short replies. The step, the pass and the round trip say why not."""
    runs: tuple[list[Totals], list[Totals]] = [], []
    async with (
        connect_async(server, drafter="none", link=options["link"]) as plain,
        connect_async(server, **options) as ours,
    ):
        for prompt in _PROMPTS:
            for client, totals in zip((plain, ours), runs, strict=True):
                reply = client.generate(prompt, seed=0, max_tokens=_TOKENS)
                async for _ in reply:
                    pass
                totals.append(reply.totals)
    alone, drafted = (max(1e-9, fmean(each.tokens_per_s for each in totals)) for totals in runs)
    share = sum(each.accepted for each in runs[1]) / sum(len(each.tokens) for each in runs[1])
    pays, step_s = drafted >= _PAYS * alone, 1 / alone
    figures = (
        f"{drafted:.1f} tokens/s, {share:.0%} of them drafted, against {alone:.1f} with none: {drafted / alone:.2f}x"
    )
    report.line("drafting", f"{'pays' if pays else 'does not pay'} here; {figures}", "ok" if pays else "-")
    if pays:
        advice = "run `edgespec app` with the same flags"
    elif not pass_s:
        better = "--drafter auto" if recommended(model) else "a small model of the target's family as --drafter"
        advice = f"ngram helps where a reply quotes its prompt; for other text, try {better}"
    elif 2 * pass_s > step_s:
        advice = (
            f"the server's step takes only {1e3 * step_s:.0f} ms; try a smaller drafter or more --threads, or ngram"
        )
    elif rtt_s > 3 * step_s:
        advice = f"the round trip lasts {rtt_s / step_s:.0f} of the server's steps; find a nearer server, or use ngram"
    else:
        advice = "the server is busy, or the drafter guesses poorly; try again later, or a larger drafter"
    report.line("next", advice, "")
