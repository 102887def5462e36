"""Requests pick adapters by name, share steps, and never share a cache."""

import json
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import ollama
import openai
import pytest

import edgespec
from edgespec.models.llamacpp import kernel
from tests.conftest import EDGESPEC, app_on, listening
from tests.fakes import Hashing, Recurrent, World, guesser, plain, request
from tests.hub.mock_hub import save
from tests.lora.adapters import MODEL, base_gguf, merged, peft_adapter
from tests.models.reference import reference_logits

PROMPT = "Once upon a time"
CHAT = [{"role": "user", "content": PROMPT}]
ADAPTERS = {"legal": peft_adapter(1), "Poet": peft_adapter(2)}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loras")
    base_gguf(folder)
    for name, adapter in ADAPTERS.items():
        save(adapter, folder / name)
    # One adapter comes from the file, by a path that is relative to it, and one from a flag.
    (folder / "edgespec.toml").write_text('target = "base.gguf"\n[lora]\nlegal = "legal"\n')
    flags = "--listen=127.0.0.1:0", "--http=127.0.0.1:0", "--threads=1", f"--lora=Poet={folder / 'Poet'}"
    with listening("serve", f"--config={folder / 'edgespec.toml'}", *flags) as process:
        process.base = str(folder / "base.gguf")
        yield process


def ask(client, lora, **settings):
    reply = client.generate(PROMPT, lora=lora, **{"temperature": 0, "max_tokens": 12} | settings)
    list(reply)
    return reply.totals


@pytest.mark.parametrize("lora", [None, *ADAPTERS])
def test_a_reply_is_that_of_the_merged_weights(daemon, lora):
    prompt = list(PROMPT.encode())
    with edgespec.connect(daemon.address) as client:
        reply = client.generate(prompt, lora=lora, temperature=0, max_tokens=12)
        tokens = [token for chunk in reply for token in chunk.tokens]
    logits = reference_logits(merged(ADAPTERS[lora]) if lora else MODEL, prompt + tokens)[len(prompt) - 1 :]
    # Quantisation may swap two tokens that nearly tie.
    assert max(row.max() - row[token] for row, token in zip(logits, tokens, strict=False)) < 0.2
    assert reply.totals.model == (lora or "base.gguf")


@pytest.mark.skipif(not kernel.runnable(), reason="only the kernel is exact")
def test_replies_with_different_adapters_are_the_same_together_and_with_drafts_as_alone(daemon):
    loras = [None, *ADAPTERS] * 2
    settings = {"max_tokens": 60, "temperature": 0.5, "seed": 1}
    with edgespec.connect(daemon.address) as client:
        alone = [ask(client, lora, server_lookup=False, **settings).tokens for lora in loras]
        with ThreadPoolExecutor(len(loras)) as pool:
            assert [each.tokens for each in pool.map(lambda lora: ask(client, lora, **settings), loras)] == alone
    with edgespec.connect(daemon.address, drafter=daemon.base) as client:
        drafted = ask(client, "legal", mode="lockstep", rule="coupled", **settings)
    assert drafted.tokens == alone[1] != alone[0]
    assert drafted.accepted


def test_every_api_lists_the_adapters_and_picks_one_by_its_model(daemon):
    with edgespec.connect(daemon.address) as client:
        expected = {lora: ask(client, lora).text for lora in (None, "Poet")}
    assert expected[None] != expected["Poet"]
    url = daemon.http.address
    gpt = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    assert [model.id for model in gpt.models.list()] == ["base.gguf", "legal", "Poet"]
    assert gpt.models.retrieve("Poet").id == "Poet"
    for model, lora in ("Poet", "Poet"), ("poet", "Poet"), ("gpt-4o", None):
        completion = gpt.chat.completions.create(model=model, messages=CHAT, temperature=0, max_tokens=12)
        assert (completion.model, completion.choices[0].message.content) == (lora or "base.gguf", expected[lora])
    response = gpt.responses.create(model="Poet", input=PROMPT, temperature=0, max_output_tokens=12)
    assert response.output_text == expected["Poet"]
    message = anthropic.Anthropic(base_url=url, api_key="none").messages.create(
        model="Poet", messages=CHAT, max_tokens=12, extra_body={"temperature": 0}
    )
    assert message.content[0].text == expected["Poet"]
    name = ollama.Client(url).list().models[2].model
    answer = ollama.Client(url).chat(name, CHAT, options={"temperature": 0, "num_predict": 12})
    assert (name, answer.message.content) == ("Poet:latest", expected["Poet"])


@pytest.mark.long
def test_the_command_and_the_app_pick_one_too(daemon):
    flags = "--server", daemon.address, "--temperature=0", "--max-tokens=12", "--json", "--lora=legal"
    printed = json.loads(subprocess.check_output([*EDGESPEC, "generate", PROMPT, *flags]))
    with app_on(daemon.address) as app:
        gpt = openai.OpenAI(base_url=f"{app.address}/v1", api_key="none")
        completion = gpt.chat.completions.create(model="legal", messages=CHAT, temperature=0, max_tokens=12)
    assert (completion.model, completion.choices[0].message.content) == (printed["model"], printed["text"])
    assert printed["model"] == "legal"


@pytest.mark.long
def test_an_app_gets_an_adapter_that_its_daemon_did_not_have_when_the_app_started(daemon):
    def start(address, *flags):
        return listening("serve", "--target", daemon.base, "--listen", address, "--threads=1", *flags)

    with edgespec.connect(daemon.address) as client:
        expected = ask(client, "legal").text
    with start("127.0.0.1:0") as before, app_on(before.address) as app:
        before.kill()
        before.wait()
        with start(before.address, f"--lora=legal={Path(daemon.base).with_name('legal')}"):
            gpt = openai.OpenAI(base_url=f"{app.address}/v1", api_key="none")
            completion = gpt.chat.completions.create(model="legal", messages=CHAT, temperature=0, max_tokens=12)
    assert (completion.model, completion.choices[0].message.content) == ("legal", expected)


@pytest.mark.long
def test_two_adapters_of_one_name_are_refused(daemon):
    flags = [f"--lora=a={Path(daemon.base).with_name(name)}" for name in ADAPTERS]
    done = subprocess.run([*EDGESPEC, "serve", "--target", daemon.base, *flags], capture_output=True, text=True)
    assert (done.returncode, "of another adapter" in done.stderr) == (2, True)


def test_an_unknown_adapter_is_refused_with_the_known_ones(daemon):
    with edgespec.connect(daemon.address) as client, pytest.raises(edgespec.UsageError, match="one of legal, Poet"):
        ask(client, "medical")


@pytest.mark.parametrize("seed", range(8))
def test_adapters_in_one_tight_cache_never_mix_and_each_gets_a_token_from_every_step(seed):
    rng = random.Random(seed)
    sizes = {"cache_tokens": 500, "sequences": 8}
    decoder, rollback = (Recurrent(**sizes), 2) if seed % 2 else (Hashing(**sizes), None)
    world = World(decoder, max_rollback_tokens=rollback, loras=("a", "bb"))
    asked = []
    records = []
    for index in range(14):
        prompt = [1, 2, 3] * rng.randint(10, 14)
        settings = {"credential": b"ann", "shared_tokens": 20, "lora": rng.choice(["", "a", "bb"])}
        asked.append(request(index, prompt, rng.randint(5, 40), **settings))
        records.append(world.phone(guesser()).ask(asked[-1]))
        if rng.random() < 0.2:
            world.clock.run()
    world.clock.run()
    for each, record in zip(asked, records, strict=True):
        alone = Hashing()
        alone.use_lora(each.lora)
        assert record.tokens == plain(alone, each)
    assert world.verifier.counts.reused
    assert any(len({tree.lora for tree in batch.trees if tree.sampled}) > 1 for batch in world.batches)
