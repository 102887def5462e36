"""Checks the conversion of SmolVLM against transformers. It needs torch, torchvision, transformers and scikit-image.

Both get the same picture and question. transformers does its own resizing, tiling and encoding, in float32.
"""

import argparse
import io

import numpy as np
from PIL import Image

from benchmarks.images.drafters import prefill
from benchmarks.images.pictures import TARGET, load_cases
from edgespec.bench.tables import print_table
from edgespec.core.reply_settings import make_request
from edgespec.core.sampling import softmax
from edgespec.hub.pull import pull
from edgespec.server.startup import TargetSettings, load_target
from edgespec.server.vision import VisionSettings

PICTURES = 3
REPLY_TOKENS = 24
# With this limit, a square picture is cut into two tiles by two, as transformers does with the size below.
IMAGE_TOKENS = 256
LONGEST_EDGE = 1024


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.images.reference", description=__doc__).parse_args()
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(TARGET, size={"longest_edge": LONGEST_EDGE})
    reference = AutoModelForImageTextToText.from_pretrained(TARGET, dtype=torch.float32)
    settings = TargetSettings(2, 1024, 1024, vision=VisionSettings(TARGET, IMAGE_TOKENS, is_required=True))
    target = load_target(pull(f"{TARGET}:F16", ""), TARGET, settings)

    rows = []
    for case, file in list(load_cases().items())[:PICTURES]:
        request = target.encode(make_request(case.text, {"images": [file]}))
        logits = [prefill(target, request).copy()]
        tokens = list(request.prompt_token_ids)
        for _ in range(REPLY_TOKENS - 1):
            tokens.append(int(logits[-1].argmax()))
            logits.append(target.llama.decode(tokens[-1:], [len(tokens) - 1], [[0]], [True])[0].copy())

        (placed,) = request.placed_images
        held = request.held_images[placed.digest]
        for offset in held.layout.placeholders:
            tokens[placed.start + offset] = reference.config.image_token_id
        inputs = processor(text="<image>", images=[Image.open(io.BytesIO(file)).convert("RGB")], return_tensors="pt")
        with torch.no_grad():
            output = reference(input_ids=torch.tensor([tokens]), pixel_values=inputs.pixel_values)
        expected = output.logits[0, -REPLY_TOKENS:].numpy()
        embeddings = output.image_hidden_states.reshape(held.embeddings.shape).numpy()

        has_same_tokens = inputs.input_ids[0].tolist() == tokens[placed.start : placed.end]
        norms = np.linalg.norm(embeddings, axis=1) * np.linalg.norm(held.embeddings, axis=1)
        cosines = (embeddings * held.embeddings).sum(axis=1) / norms
        theirs, ours = (np.array([softmax(row) for row in each]) for each in (expected, logits))
        divergence = (theirs * np.log(theirs.clip(1e-30) / ours.clip(1e-30))).sum(axis=1).mean()
        same_top = (theirs.argmax(axis=1) == ours.argmax(axis=1)).sum()
        rows.append(
            [str(has_same_tokens), f"{cosines.mean():.4f}", f"{divergence:.4f}", f"{same_top} of {REPLY_TOKENS}"]
        )
    print_table(("the image's tokens are the same", "its embeddings' cosine", "KL (nats)", "the same top token"), rows)


if __name__ == "__main__":
    main()
