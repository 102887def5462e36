"""A real model with one NaN scale fails the replies that meet it, and no others."""

from contextlib import closing

import numpy as np
import openai
import pytest

import edgespec
from edgespec.models.llamacpp.llama import Llama
from tests.conftest import listening
from tests.server.fleet import whole
from tests.tiny import tiny_model

# This is " the" in Llama's vocabulary.
NAN_TOKEN = 278
DOOMED = "In the end " * 30
SOUND = "One two three four " * 35


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    return tiny_model(
        tmp_path_factory.mktemp("damaged") / "a.gguf", template="google-gemma-2-2b-it", nan_token=NAN_TOKEN
    )


@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.parametrize("kernel", ["auto", "stock"])
def test_a_nan_fails_its_own_reply_once_and_leaves_the_kv_cache_sound(damaged, kernel, capfd):
    flags = "--listen=127.0.0.1:0", "--http=127.0.0.1:0", "--threads=1", "--context=256", f"--kernel={kernel}"
    with listening("serve", "--target", str(damaged), *flags) as daemon:
        with edgespec.connect(daemon.address) as client, pytest.raises(edgespec.EdgespecError, match="not finite"):
            whole(client, DOOMED, top_k=40)
        http = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=f"{daemon.http.address}/v1", api_key="none", http_client=http) as client:
            # Each sound prompt ends among the entries that the failed replies have left.
            for repeats in (1, 2):
                with pytest.raises(openai.InternalServerError, match="not finite"):
                    client.completions.create(model="any", prompt=DOOMED * 2)
                sound = client.completions.create(
                    model="any", prompt=f"{repeats} {SOUND[: 350 * repeats]}", max_tokens=1
                )
                assert sound.usage.completion_tokens == 1
    assert capfd.readouterr().err.count("a reply failed") == 3


# In a large step, stock llama.cpp does let a NaN reach other rows. The manual says so.
@pytest.mark.parametrize(("kernel", "rows"), [("auto", 2), ("auto", 64), ("stock", 2)])
def test_a_sequence_whose_rows_alternate_with_nan_rows_in_one_step_is_not_harmed(damaged, kernel, rows):
    text = list(range(1000, 1000 + rows))
    outputs = [False] * (rows - 1) + [True]
    with closing(Llama(damaged, cache_tokens=256, sequences=3, batch_rows=128, threads=1, kernel=kernel)) as llama:
        (alone,) = llama.decode(text, range(rows), [[0]] * rows, outputs).copy()
        tokens = [token for sound_token in text for token in (NAN_TOKEN, sound_token)]
        spoiled, sound = llama.decode(
            tokens, np.repeat(range(rows), 2).tolist(), [[1], [2]] * rows, np.repeat(outputs, 2).tolist()
        )
        assert np.isnan(spoiled).all()
        np.testing.assert_allclose(sound, alone, atol=0.2, equal_nan=False)
