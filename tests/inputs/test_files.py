"""Fuzzes the reader of every kind of file. Whatever the file holds, the reader gives a value or a clear error."""

import hashlib
import io
import json
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w

from edgespec.cli import config, serve
from edgespec.config import catalog, schema
from edgespec.config.toml_file import read_toml
from edgespec.core.errors import UsageError
from edgespec.core.interfaces import Candidates
from edgespec.core.sampling import Sampling
from edgespec.credentials.addresses import read_addresses, remember
from edgespec.credentials.certificate import make_certificate
from edgespec.credentials.folder import Credentials
from edgespec.device.memory.text_store import Entry, TextStore
from edgespec.hub import split
from edgespec.hub.convert import convert
from edgespec.models.recorded import Script
from edgespec.server.head_file import read_head, save_head
from edgespec.sim import traces
from edgespec.sim.prompts import load_prompts
from edgespec.sim.recording import read_recording, save_recording
from edgespec.sim.scenario import load_scenario
from edgespec.verifier.lossy import Head
from edgespec.wisv.questions import read_questions
from tests.hub.mock_hub import encoded, tiny_model
from tests.inputs.damage import NUMBERS, VALUES, check, in_bytes, in_table, in_text

ROOT = Path(__file__).parents[2]


@pytest.fixture
def check_file(tmp_path):
    """Like `damage.check`, but each damaged input is written to the file `name`, and `read` is given its path."""

    def run(read, damage, count=300, name="file"):
        def write_and_read(data):
            (tmp_path / name).write_bytes(data)
            read(tmp_path / name)

        check(write_and_read, damage, count)

    return run


def damaged_toml(table):
    """Returns a function that damages either the TOML's bytes or one of its values."""
    data = tomli_w.dumps(table).encode()

    def damage(rng):
        if rng.random() < 0.3:
            return in_bytes(rng, data)
        return tomli_w.dumps(in_table(rng, table)).encode()

    return damage


def damaged_json(value):
    """Returns a function that damages either the JSON's bytes or one of its values."""
    data = json.dumps(value).encode()
    # TOML can express neither of the last two.
    replacements = [*VALUES, None, "\ud800"]

    def damage(rng):
        if rng.random() < 0.3:
            return in_bytes(rng, data)
        return json.dumps(in_table(rng, value, replacements)).encode()

    return damage


def test_the_daemons_configuration(check_file):
    def read(path):
        arguments = config.resolve(serve.add_arguments, ["--config", str(path)])
        assert isinstance(arguments.listen, str)
        assert "\0" not in f"{arguments.target}{arguments.credentials}{arguments.chat_template}"

    # The sample file, with every setting that it comments out switched on.
    table = tomllib.loads(re.sub(r"(?m)^# (\w+ = )", r"\1", (ROOT / "server/edgespec.toml").read_text()))
    check_file(read, damaged_toml(table | {"set": {"barrier": "5ms"}}), 600)


def test_the_file_of_access_tokens(check_file, tmp_path):
    credentials = Credentials(tmp_path)
    token = credentials.issue("anna")
    credentials.issue("ben.2")

    def read(_):
        assert Credentials(tmp_path).identify("Bearer wrong") is None
        assert credentials.digests() or Credentials(tmp_path).identify(f"Bearer {token}") is None

    check_file(read, damaged_toml(read_toml(tmp_path / "tokens.toml")), name="tokens.toml")


def test_a_certificate(check_file, tmp_path):
    credentials = Credentials(tmp_path)
    make_certificate(credentials, ["localhost"])
    data = credentials.certificate.read_bytes()

    def read(_):
        credentials.check()
        assert len(credentials.fingerprint()) == 32

    # Tools write comments before the certificate.
    check_file(read, lambda rng: in_bytes(rng, b"#" * 200 + b"\n" + data), 150, "certificate.pem")


def test_the_remembered_addresses(check_file, tmp_path):
    credentials = Credentials(tmp_path)
    remember(credentials, address="edge:7450", listen="[::]:7450", http="0.0.0.0:7451")

    def read(_):
        addresses = read_addresses(credentials)
        assert all(addresses.certificate_hosts())
        assert "\x1b" not in (addresses.for_browsers() or "")

    check_file(read, damaged_toml(read_toml(tmp_path / "addresses.toml")), name="addresses.toml")


def test_a_profile(check_file):
    def read(path):
        assert 0 < catalog.read_profile(str(path), "device").curve().seconds(1) <= 600

    check_file(read, damaged_toml(read_toml(ROOT / "device/profiles/zen5-135m.toml")))


def test_a_scenario(check_file):
    def read(path):
        assert load_scenario(path, {}).groups()

    check_file(
        read, damaged_toml(schema.write(load_scenario("mixed-cell", {})) | {"policies": {"fixed": {"length": 2}}})
    )


@pytest.mark.parametrize(
    ("read", "text"),
    [
        (traces.read_link, "0\n5\n5\n12\n"),
        (traces.read_link, "Timestamp,SNR\n2020.02.27_20.35.10,20\n2020.02.27_20.35.11,-\n2020.02.27_20.35.12,1.5\n"),
        (traces.read_link, "SNR (dB)\n20\n-\n1,5\n"),
        (traces.read_arrivals, "TIMESTAMP;ContextTokens;GeneratedTokens\n2023-11-16T18:15:48+01:00;1.045;7\n9,5;1;2\n"),
    ],
    ids=["mahimahi", "snr", "snr-alone", "arrivals"],
)
def test_a_trace(check_file, read, text):
    def finite(path):
        assert np.isfinite(read(path)).all()

    check_file(finite, lambda rng: in_bytes(rng, text.encode()))


def test_a_table_of_block_error_rates(check_file):
    def read(path):
        for curve in traces.read_bler(path).values():
            assert (np.diff(curve.points) >= 0).all()
            assert ((curve.values >= 0) & (curve.values <= 1)).all()

    entry = {"SNR_db": [-5, 0, 5], "CBS": {"24": {"BLER": [1, 0.5, 0]}}}
    table = {"3": entry, "4": entry}

    def damage(rng):
        return b'{"category": {"0": {"index": {"1": {"MCS": %s}}}}}' % damaged_json(table)(rng)

    check_file(read, damage, 1000)


def test_channel_parameters(check_file):
    def read(path):
        load_scenario("mixed-cell", {"cell.parameters": path})

    check_file(read, damaged_json({"sigmaSF": 4, "corrDistSF": 10, "muK": 9, "sigmaK": 5}), 100)


def test_prompts(check_file):
    def read(path):
        assert all(prompt.text.encode() for prompt in load_prompts(path))

    check_file(read, damaged_json({"turns": ["Why?", "And?"], "category": "math"}))


@pytest.mark.filterwarnings("ignore")
def test_a_recording(check_file, tmp_path):
    table = Candidates(np.arange(12, dtype=np.uint32).reshape(3, 4), np.zeros((3, 4), np.float32))
    save_recording(tmp_path / "a.npz", [Script((1, 2), Sampling(seed), table, table) for seed in range(2)], "")
    data = (tmp_path / "a.npz").read_bytes()
    arrays = dict(np.load(tmp_path / "a.npz"))

    def damage(rng):
        if rng.random() < 0.5:
            at = rng.randrange(len(data))
            return rng.choice([in_bytes(rng, data), data[:at] + rng.randbytes(1) + data[at + 1 :]])
        # Or keep the archive valid, and give one array the wrong type, shape or values.
        name = rng.choice([*arrays])
        array = arrays[name]
        odd = [array.astype(rng.choice(["f8", "i1", "?", "U3", "c8"])) if name != "source" else array]
        odd += [array.ravel()[:1], array.ravel()[:0], array[..., None], np.full(array.shape, rng.choice(NUMBERS))]
        out = io.BytesIO()
        np.savez(out, **arrays | {name: rng.choice(odd)})
        return out.getvalue()

    def read(path):
        for script in read_recording(path):
            assert all(type(token) is int and token >= 0 for token in script.prompt)
            assert all(side.logits.dtype.kind == "f" for side in (script.target, script.drafter))

    check_file(read, damage)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"])
def test_a_checkpoint(check_file, tmp_path, name):
    valid = encoded(tiny_model(num_hidden_layers=1))
    for file_name, data in valid.items():
        (tmp_path / file_name).write_bytes(data)

    def damage(rng):
        if name.endswith(".json"):
            return damaged_json(json.loads(valid[name]))(rng)
        # Damage the JSON index of the safetensors, and now and then the length before it.
        end = 8 + int.from_bytes(valid[name][:8], "little")
        header = damaged_json(json.loads(valid[name][8:end]))(rng)
        size = rng.choice([len(header)] * 9 + [0, 2**63])
        return size.to_bytes(8, "little") + header + valid[name][end:]

    check_file(lambda _: convert(tmp_path, "owner/tiny", "F16", tmp_path / "out.gguf"), damage, 50, name)


def test_the_name_of_a_split_models_part(tmp_path):
    for number in (1, 2):
        (tmp_path / f"m-0000{number}-of-00002.gguf").touch()

    def read(name):
        assert split.parts(tmp_path / name)[0] == tmp_path / name

    check(read, lambda rng: in_text(rng, rng.choice(["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"])), 1000)


@pytest.mark.parametrize("text", ["a." * 600 + "a = 1", "seed = 0x" + "f" * 5000], ids=["deep", "long"])
def test_toml_that_python_could_not_walk_or_print_is_refused(tmp_path, text):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(UsageError, match="too deep, or a number"):
        load_scenario(tmp_path / "a.toml", {})


def test_a_tilde_that_names_no_user_is_part_of_the_path(tmp_path):
    (tmp_path / "a.toml").write_text('target = "~old.gguf"')
    arguments = config.resolve(serve.add_arguments, ["--config", str(tmp_path / "a.toml")])
    assert arguments.target == str(tmp_path / "~old.gguf")


def test_a_choice_may_be_in_capitals(tmp_path):
    (tmp_path / "a.toml").write_text('log_level = "INFO"\ncache_type = "Q8_0"')
    arguments = config.resolve(serve.add_arguments, ["--config", str(tmp_path / "a.toml")])
    assert (arguments.log_level, arguments.cache_type) == ("info", "q8_0")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("queue =\xa01", r"in place of '\xa0'"),
        ("drain = \u201c5s\u201d", r"in place of '\u201c'"),
        ("drain = 5s", 'as in "20ms"'),
        (r'target = "C:\models\a.gguf"', "single quotes"),
        (r'target = "C:\temp\new.gguf"', "single quotes"),
    ],
)
def test_a_typo_in_toml_gets_the_advice_that_fits_it(tmp_path, text, words):
    (tmp_path / "a.toml").write_text(text, "utf-8")
    with pytest.raises(UsageError, match=re.escape(words)):
        config.resolve(serve.add_arguments, ["--config", str(tmp_path / "a.toml")])


@pytest.mark.parametrize("edit", ['[tokens]\nanna = ""', 'anna = "{anna}"\n[tokens]'])
def test_a_blank_or_misplaced_digest_revokes_only_its_own_token_with_a_warning(tmp_path, caplog, edit):
    credentials = Credentials(tmp_path)
    tokens = {name: credentials.issue(name) for name in ("anna", "ben")}
    assert credentials.identify(f"Bearer {tokens['anna']}") == "anna"
    # Some tools print digests in capitals, and those must work too.
    digests = {name: hashlib.sha256(token.encode()).hexdigest().upper() for name, token in tokens.items()}
    (tmp_path / "tokens.toml").write_text((edit + '\nben = "{ben}"').format(**digests))
    assert [credentials.identify(f"Bearer {token}") for token in tokens.values()] == [None, "ben"]
    assert "'anna'" in caplog.text


def test_a_wisv_head(check_file, tmp_path):
    save_head(tmp_path / "valid", Head(np.ones(4), np.ones(2), np.arange(3.0), b"ours", ("a",)))

    def read(path):
        head = read_head(path)
        assert head.passes(np.zeros_like(head.target_weights), np.zeros_like(head.drafter_weights), 0.5) in (0, 1)

    check_file(read, damaged_json(json.loads((tmp_path / "valid").read_text())))


def test_questions(check_file):
    def read(path):
        assert all(each.prompt.encode() and each.digest for each in read_questions(path))

    check_file(read, damaged_json({"question": "What is 2 + 3?", "answer": "#### 5"}))


def test_a_text_store(check_file, tmp_path):
    valid = TextStore(tmp_path / "valid")
    valid.add_documents([Entry("a", "one two " * 99)])
    data = valid.path.read_bytes()

    def damage(rng):
        # Aim at SQLite's header and its first two pages.
        at = rng.choice([rng.randrange(200), 4096 + rng.randrange(20), rng.randrange(7380, 7420), rng.randrange(4096)])
        return rng.choice([data[:at], data[:at] + rng.randbytes(1) + data[at + 1 :]])

    check_file(lambda path: TextStore(path).corpus([b"one"]), damage)
