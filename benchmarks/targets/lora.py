"""The speed of replies with LoRA adapters. The adapters are random and weak, so the text stays about the target's."""

import tempfile
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.targets.users import total_tokens_per_s
from edgespec.bench.tables import print_table
from edgespec.bench.testbed import Testbed
from edgespec.hub import DEFAULT_TARGET
from edgespec.hub.lora import write_for_serving
from edgespec.hub.peft import Factors

REPEATS = 3
RANK = 16
# The matrices of SmolLM2-1.7B, with their outputs and inputs.
LAYERS = 24
MATRICES = {
    **dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (2048, 2048)),
    **dict.fromkeys(("ffn_gate", "ffn_up"), (8192, 2048)),
    "ffn_down": (2048, 8192),
}
TOPICS = ("vaccines", "tides", "inflation", "volcanoes", "radios", "bees")
# The adapter of each user.
MIXES = (
    ("",),
    ("a",),
    ("", "", "", ""),
    ("a", "a", "a", "a"),
    ("a", "a", "b", "b"),
)


def write_random_adapter(path: Path, seed: int) -> None:
    rng = np.random.default_rng(seed)
    adapter = {
        f"blk.{layer}.{name}.weight": Factors(
            0.01 * rng.standard_normal((RANK, inputs), np.float32),
            0.01 * rng.standard_normal((outputs, RANK), np.float32),
        )
        for layer in range(LAYERS)
        for name, (outputs, inputs) in MATRICES.items()
    }
    write_for_serving(adapter, "llama", path)


def run() -> None:
    with tempfile.TemporaryDirectory() as folder, Testbed(all_cores=True) as testbed:
        for seed, name in enumerate("ab"):
            write_random_adapter(Path(folder) / name, seed)
        server = testbed.serve(DEFAULT_TARGET, *(f"--lora={name}={folder}/{name}" for name in "ab"))
        client = testbed.connect(server, "none", None)
        speeds: dict[tuple[str, ...], list[float]] = {mix: [] for mix in MIXES}
        for repeat in range(REPEATS):
            for mix in MIXES:
                requests = [
                    {"prompt": f"Explain how {TOPICS[repeat + user]} work.", "lora": lora}
                    for user, lora in enumerate(mix)
                ]
                speeds[mix].append(total_tokens_per_s(client, requests))

    table = []
    for mix, values in speeds.items():
        ratio = median(value / base for value, base in zip(values, speeds[("",) * len(mix)], strict=True))
        table.append([", ".join(lora or "none" for lora in mix), f"{median(values):.1f}", f"{ratio:.2f}x"])
    print_table(("each user's adapter", "tokens/s in all", "against no adapter"), table)
