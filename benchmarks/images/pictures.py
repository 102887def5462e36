"""Pictures from scikit-image and Matplotlib that are in the public domain or under CC0, and questions about them."""

from importlib.util import find_spec
from pathlib import Path

from edgespec.bench.runs import Case
from edgespec.bench.timing import TEMPERATURES

TARGET = "HuggingFaceTB/SmolVLM-500M-Instruct"
SEEING_DRAFTER = "HuggingFaceTB/SmolVLM-256M-Instruct"
MAX_TOKENS = 64
QUESTIONS = ("Describe this image in detail.", "What is shown here, and what do you notice about it? Explain.")
SECOND_QUESTION = "Which colours does it have?"
_FILES = (
    *(f"skimage/data/{name}.png" for name in ("astronaut", "brick", "camera", "cell", "chelsea", "clock_motion")),
    *(f"skimage/data/{name}.png" for name in ("coffee", "coins", "grass", "gravel", "horse", "ihc", "text")),
    *(f"skimage/data/{name}.png" for name in ("microaneurysms", "phantom", "chessboard_RGB")),
    *(f"skimage/data/{name}.jpg" for name in ("hubble_deep_field", "retina", "rocket")),
    "matplotlib/mpl-data/sample_data/grace_hopper.jpg",
)


def load_cases() -> dict[Case, bytes]:
    """Returns a request for each picture, and its file. Half of them are greedy."""
    return {
        Case(QUESTIONS[seed // 2 % 2], seed, TEMPERATURES[seed % 2], MAX_TOKENS): _read(name)
        for seed, name in enumerate(_FILES)
    }


def _read(name: str) -> bytes:
    package, _, inside = name.partition("/")
    return (Path(find_spec(package).origin).parent / inside).read_bytes()
