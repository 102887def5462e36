"""Times a few short replies with and without the drafter, to find out whether drafting is faster here."""

from statistics import fmean
from typing import Any

from edgespec.core.engine import Totals
from edgespec.core.messages import ModelInfo
from edgespec.device.client import AsyncClient, connect_async
from edgespec.doctor.checklist import Checklist
from edgespec.draft_models.loading import recommended

_PROMPTS = ("Explain why the sea is salty.", "Write a Python function that reverses a string.")
_MAX_TOKENS = 48
# A trial this short cannot tell a smaller speedup from none.
_MIN_SPEEDUP = 1.1


async def check_speedup(
    checklist: Checklist, server: str, options: dict[str, Any], target: ModelInfo, rtt_s: float, pass_s: float
) -> None:
    """`pass_s` is the time of the draft model's forward pass, or 0 if the drafter has no model."""
    plain_replies = []
    drafted_replies = []
    async with (
        connect_async(server, drafter="none", link=options["link"]) as plain_client,
        connect_async(server, **options) as drafting_client,
    ):
        for prompt in _PROMPTS:
            plain_replies.append(await _generate(plain_client, prompt))
            drafted_replies.append(await _generate(drafting_client, prompt))

    plain_speed = _mean_speed(plain_replies)
    drafted_speed = _mean_speed(drafted_replies)
    accepted = sum(reply.accepted - reply.sources.count("server_model") for reply in drafted_replies)
    tokens = sum(len(reply.tokens) for reply in drafted_replies)
    figures = (
        f"{drafted_speed:.1f} tokens/s, {accepted / tokens:.0%} of them drafted, "
        f"against {plain_speed:.1f} with none: {drafted_speed / plain_speed:.2f}x"
    )
    if drafted_speed >= _MIN_SPEEDUP * plain_speed:
        checklist.ok("drafting", f"pays here; {figures}")
        checklist.next_step("run `edgespec app` with the same flags")
    else:
        checklist.note("drafting", f"does not pay here; {figures}")
        if any("server_model" in reply.sources for reply in plain_replies):
            checklist.next_step("the server runs a draft model itself; use --drafter none, unless it is often busy")
        else:
            checklist.next_step(_explain_no_speedup(target, step_s=1 / plain_speed, pass_s=pass_s, rtt_s=rtt_s))


async def _generate(client: AsyncClient, prompt: str) -> Totals:
    reply = client.generate(prompt, seed=0, max_tokens=_MAX_TOKENS)
    async for _ in reply:
        pass
    return reply.totals


def _mean_speed(replies: list[Totals]) -> float:
    """Returns tokens per second, kept above zero so that it can be divided by."""
    return max(1e-9, fmean(reply.tokens_per_s for reply in replies))


def _explain_no_speedup(target: ModelInfo, *, step_s: float, pass_s: float, rtt_s: float) -> str:
    """Returns the likeliest cause and what to try, from the server's decode step, the draft pass and the round trip."""
    if not pass_s:
        better = "--drafter auto" if recommended(target) else "a small model of the target's family as --drafter"
        return f"ngram helps where a reply quotes its prompt; for other text, try {better}"
    if 2 * pass_s > step_s:
        return f"the server's step takes only {1e3 * step_s:.0f} ms; try a smaller drafter or more --threads, or ngram"
    if rtt_s > 3 * step_s:
        return f"the round trip lasts {rtt_s / step_s:.0f} of the server's steps; find a nearer server, or use ngram"
    return "the server is busy, or the drafter guesses poorly; try again later, or a larger drafter"
