"""From a model's name to a file in the cache, against a mock hub."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from edgespec.core.errors import EdgespecError, UsageError
from edgespec.hub.gguf_length import BLOCKS, is_cut_short
from edgespec.hub.pull import DRAFTER_QUANT, TARGET_QUANT, pull
from edgespec.hub.repository import build_from_safetensors, list_files, parse_repository
from edgespec.hub.split import parts
from edgespec.models.llamacpp.llama import Llama
from tests.hub.mock_hub import REPO, encoded, safetensors, serving, tiny_model

READY = b"GGUF" + bytes(range(256)) * 1000


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def hub(monkeypatch, cache):
    with serving(monkeypatch, cache) as hub:
        hub.files = encoded(tiny_model())
        yield hub


@pytest.fixture(params=["ready", "converted"])
def expected_bytes(request, hub, cache):
    """The bytes that a pull gives when nothing goes wrong, for a ready GGUF or a conversion. The cache stays empty."""
    if request.param == "ready":
        hub.files = {"tiny-F16.gguf": READY}
    data = pull(REPO, "F16").read_bytes()
    shutil.rmtree(cache)
    hub.downloads.clear()
    return data


def cached_models(cache):
    return list(cache.glob("models/*/*/*.gguf"))


def download_offsets(hub):
    """Returns the offset at which each download of weights started."""
    return [first for name, first in hub.downloads if not name.endswith(".json")]


def named_files(names):
    """Returns fake GGUFs that each hold their own name, so that a test can tell which was downloaded."""
    return {f"{name}.gguf": f"GGUF {name}".encode() for name in names.split()}


def logits(path):
    with closing(Llama(path, cache_tokens=256, sequences=1, batch_rows=8, threads=1, kernel="stock")) as llama:
        return llama.decode(range(40, 48), range(8), [[0]] * 8, [True] * 8).copy()


@contextmanager
def pulling(prelude=""):
    """Starts a process that runs `prelude`, pulls REPO, and reports an error as the command line does."""
    script = f"""
import os, resource, signal, sys
from edgespec.core.errors import EdgespecError
from edgespec.hub.pull import pull
{prelude}
try:
    print(pull({REPO!r}, "F16"))
except EdgespecError as error:
    sys.exit(str(error))
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-B", "-c", script], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_half_a_download(process, cache):
    while not any(path.stat().st_size > 50_000 for path in cache.rglob("model*.*")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def test_a_path_is_used_as_it_is(hub, tmp_path):
    (tmp_path / "my model.gguf").write_bytes(READY)
    assert pull(str(tmp_path / "my model.gguf"), "Q4_0") == tmp_path / "my model.gguf"


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("", "is not a file"),
        ("tiny", "is not a file"),
        ("gone/tiny.gguf", "is not a file"),
        ("../..", "is a folder"),
        ("owner/tiny:", "is not a file"),
        ("owner/tiny:../Q4_0", "is not a file"),
        ("a\nb", "is not a file"),
        ("here", "is a folder"),
        ("here/tiny", "the folder here has no file tiny"),
        ("x" * 5000, "cannot look for|is not a file"),
    ],
    ids=lambda value: value[:20],
)
def test_a_name_that_is_not_a_model_is_refused_in_one_line(hub, tmp_path, monkeypatch, model, words):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=words) as caught:
        pull(model, "Q4_0")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("suffix", "name"),
    [
        ("", "Tiny-1B-Q4_0.gguf"),
        (":q4_k_m", "tiny.q4_k_m.gguf"),
        (":Q4_K", "tiny-Q4_K.gguf"),
        (":F16", "tiny-f16.gguf"),
        (":BF16", "big/tiny-BF16.gguf"),
        (":chat-Q8_0", "chat-Q8_0.gguf"),
    ],
)
def test_the_ready_gguf_of_the_quantisation_is_taken_and_nothing_else(hub, suffix, name):
    names = "Tiny-1B-Q4_0 tiny-IQ4_NL tiny.q4_k_m tiny-Q4_K tiny-f16 mmproj-f16 big/tiny-BF16 chat-Q8_0 base-Q8_0"
    hub.files |= {f"{each}.gguf": f"GGUF {each}.gguf".encode() for each in names.split()}
    assert pull(REPO + suffix, "Q4_0").read_text() == f"GGUF {name}"
    assert hub.downloads == [(name, 0)]


def test_a_repositorys_only_gguf_is_its_default_but_does_not_match_another_tag(hub):
    hub.files = {"tiny-q4_k_m.gguf": READY}
    path = pull(REPO, "Q4_0")
    assert path.read_bytes() == READY
    with pytest.raises(UsageError, match="has no Q4_0 file"):
        pull(f"{REPO}:Q4_0", "Q4_0")
    hub.login_page = True
    assert pull(REPO, "Q8_0") == pull(f"{REPO}:Q4_K_M", "Q8_0") == path


def test_a_second_use_needs_no_network(hub, expected_bytes):
    path = pull(REPO, "F16")
    hub.login_page = True
    assert pull(f"{REPO}:f16", "Q4_0") == path


def test_conversion_shows_progress_and_keeps_only_its_result(hub, cache, capsys):
    path = pull(REPO, "Q8_0")
    assert "converting to Q8_0: 100%" in capsys.readouterr().err
    assert [file for file in cache.rglob("*") if file.is_file() and file.stat().st_size] == [path]


@pytest.mark.parametrize("stem", ["model", "model.safetensors"])
def test_shards_give_the_same_model_as_one_file(hub, cache, stem):
    expected = pull(REPO, "Q8_0").read_bytes()
    shutil.rmtree(cache)
    tensors = list(tiny_model()["model.safetensors"].items())
    del hub.files["model.safetensors"]
    for n in (1, 2):
        hub.files[f"{stem}-0000{n}-of-00002.safetensors"] = safetensors(dict(tensors[n - 1 :: 2]))
    assert pull(REPO, "Q8_0").read_bytes() == expected


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a-Q8_0.gguf": READY, "a-Q5_K_S.gguf": READY}, "has no Q3_K file.*one of Q5_K_S, Q8_0$"),
        (
            {"model.safetensors": b""},
            "has no Q3_K file.*one of Q4_0, Q8_0, F16, Q3_K_M, IQ4_XS, IQ4_NL, Q4_1, Q4_K_M, Q5_1, Q5_K_M, Q6_K$",
        ),
        (named_files("a-Q8_0 mmproj-F16 mtp-a-Q3_K a-imatrix UD-Q2_K_XL/a"), "one of Q8_0, UD-Q2_K_XL$"),
        (named_files("a-Q3_K b-Q3_K a-Q8_0"), "has 2 Q3_K files.*one of A-Q3_K, B-Q3_K$"),
        (named_files("q/a-Q3_K-00001-of-00003 q/a-Q3_K-00003-of-00003"), "lacks 'q/a-Q3_K-00002-of-00003.gguf'"),
        (named_files("a-Q3_K-00002-of-99999"), "lacks 'a-Q3_K-00001-of-99999.gguf'"),
        (named_files("mmproj-Q3_K"), "neither a GGUF nor model.safetensors"),
        ({"pytorch_model.bin": b"x"}, "neither a GGUF nor model.safetensors"),
        ({"a-Q3_K.gguf": b"<html>"}, "a-Q3_K.gguf of owner/tiny is not a GGUF"),
    ],
)
def test_a_repository_without_the_model_says_what_it_has(hub, cache, files, words):
    hub.files = files
    with pytest.raises(UsageError, match=words):
        pull(f"{REPO}:Q3_K", TARGET_QUANT)
    assert not cached_models(cache)


@pytest.mark.parametrize("quant", ["Q8_0", "Q4_K_M"])
@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("config.json", {"architectures": ["UnheardOfForCausalLM"]}, "UnheardOfForCausalLM"),
        ("config.json", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "RoPE scaling.*dynamic"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Whitespace"}}, "pre-tokenizer.*Whitespace"),
    ],
)
def test_an_unsupported_model_is_refused_by_name_before_its_weights_are_fetched(hub, file, change, words, quant):
    hub.files |= encoded({file: tiny_model()[file] | change})
    with pytest.raises(UsageError, match=words):
        pull(REPO, quant)
    assert not download_offsets(hub)


def test_weights_that_are_truncated_on_the_hub_are_refused_and_not_kept(hub, cache):
    hub.files["model.safetensors"] = hub.files["model.safetensors"][:-1]
    with pytest.raises(UsageError, match=r"model\.safetensors is truncated"):
        pull(REPO, "Q8_0")
    assert not cached_models(cache)
    assert not list(cache.rglob("*.safetensors"))


def test_space_for_download_and_result_is_checked_first(hub, expected_bytes, monkeypatch):
    needed = max(map(len, hub.files.values())) + (len(expected_bytes) if "config.json" in hub.files else 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000_000 + 0.9 * needed))
    with pytest.raises(EdgespecError, match=r"needs 0.05 GB .* free some space"):
        pull(REPO, "F16")
    assert not download_offsets(hub)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000_000 + needed))
    assert pull(REPO, "F16").read_bytes() == expected_bytes


def test_a_kill_during_a_download_leaves_no_model_and_the_next_pull_resumes(hub, cache, expected_bytes):
    hub.faults = ["stall"]
    with pulling() as process:
        wait_for_half_a_download(process, cache)
    assert not cached_models(cache)
    assert pull(REPO, "F16").read_bytes() == expected_bytes
    assert download_offsets(hub)[1] > 50_000


@pytest.mark.parametrize("expected_bytes", ["converted"], indirect=True)
def test_a_kill_during_conversion_leaves_no_model_and_the_next_pull_fetches_nothing(hub, cache, expected_bytes):
    die_at_the_ninth_tensor = """
import gguf
quantize, calls = gguf.quantize, iter(range(8, -1, -1))
gguf.quantize = lambda *args: quantize(*args) if next(calls) else os.kill(os.getpid(), signal.SIGKILL)
"""
    with pulling(die_at_the_ninth_tensor) as process:
        assert process.wait() == -signal.SIGKILL
    assert not cached_models(cache)
    assert pull(REPO, "F16").read_bytes() == expected_bytes
    assert download_offsets(hub) == [0]


# A limit on file size makes the operating system refuse writes, as a full disk does. The converted file is the
# largest, so its last byte fails in the conversion, and its middle in the download.
@pytest.mark.parametrize("share", [0.5, 1])
def test_a_disk_that_fills_gives_one_line_and_no_model(hub, cache, expected_bytes, share):
    limit = int(share * len(expected_bytes)) - 1
    with pulling(f"resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))") as process:
        errors = process.communicate()[1]
    assert process.returncode == 1
    assert "Traceback" not in errors
    assert errors.splitlines()[-1].startswith("cannot write") and "free some space" in errors
    assert not cached_models(cache)
    assert pull(REPO, "F16").read_bytes() == expected_bytes


def test_two_first_starts_at_once_share_one_download(hub, cache, expected_bytes):
    hub.faults = ["stall"]
    with pulling() as first:
        wait_for_half_a_download(first, cache)
        with pulling() as second:
            assert "waiting for another process" in second.stderr.readline()
            hub.released.set()
            printed = {process.communicate()[0].strip() for process in (first, second)}
    (path,) = cached_models(cache)
    assert printed == {str(path)}
    assert path.read_bytes() == expected_bytes
    assert download_offsets(hub) == [0]


def test_a_partial_download_of_an_older_revision_is_not_resumed(hub):
    hub.files = {"tiny-Q4_0.gguf": READY}
    hub.faults = ["cut", 500, 500, 500]
    with pytest.raises(EdgespecError):
        pull(REPO, "Q4_0")
    hub.files = {"tiny-Q4_0.gguf": b"GGUF" + READY}
    hub.revision = "b" * 40
    assert pull(REPO, "Q4_0").read_bytes() == b"GGUF" + READY


def test_only_conversion_needs_the_llama_extra(hub):
    with pulling("sys.modules['gguf'] = None") as process:
        assert "'llama' extra" in process.communicate()[1]
    hub.files = {"tiny-F16.gguf": READY}
    with pulling("sys.modules['gguf'] = None") as process:
        assert process.communicate()[0].strip().endswith("F16.gguf")


def test_the_default_target_format_is_q4_0_with_a_q8_0_head(hub):
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(pull(REPO, "Q4_0")).tensors}
    assert types.pop("output.weight") == types.pop("token_embd.weight") == "Q8_0"
    assert all(kind == ("F32" if "norm" in name else "Q4_0") for name, kind in types.items())


@pytest.fixture
def split(hub, cache, tmp_path):
    """Puts a model on the hub in three parts, written by the gguf package. Gives the path of the unsplit model."""
    source = pull(REPO, "Q8_0").rename(tmp_path / "whole.gguf")
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(tmp_path / "tiny-Q8_0.gguf", "llama", split_max_tensors=7)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    hub.files = {f"Q8_0/{path.name}": path.read_bytes() for path in sorted(tmp_path.glob("tiny-*"))}
    assert len(hub.files) == 3
    hub.downloads.clear()
    return source


def test_a_split_model_loads_from_the_cache_and_computes_what_the_whole_one_does(hub, split, monkeypatch):
    path = pull(REPO, TARGET_QUANT)
    assert [part.read_bytes() for part in parts(path)] == list(hub.files.values())
    assert np.array_equal(logits(path), logits(split))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert pull(REPO, TARGET_QUANT) == pull(f"{REPO}:q8_0", "") == path


def test_a_split_model_is_cached_whole_or_not_at_all_and_resumes(hub, split, cache):
    hub.faults = [None, "cut", 500, 500, 500]
    with pytest.raises(EdgespecError, match="HTTP 500"):
        pull(REPO, "Q8_0")
    assert all(".partial" in str(path) for path in cache.rglob("*.gguf"))
    hub.downloads.clear()
    expected = list(hub.files.values())
    assert [part.read_bytes() for part in parts(pull(REPO, "Q8_0"))] == expected
    assert download_offsets(hub) == [len(expected[1]) // 2, 0]


def test_space_for_every_part_is_checked_before_the_first(hub, split, monkeypatch):
    free = 50_000_000 + sum(map(len, hub.files.values())) - 1
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    with pytest.raises(EdgespecError, match="free some space"):
        pull(REPO, "Q8_0")
    assert not hub.downloads


@pytest.mark.parametrize("number", [0, 2])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 20_000)], ids=["lost", "cut"])
def test_a_split_model_with_a_part_lost_or_cut_short_is_fetched_again(hub, split, number, damage):
    damage(parts(pull(REPO, "Q8_0"))[number])
    assert [part.read_bytes() for part in parts(pull(REPO, "Q8_0"))] == list(hub.files.values())


@pytest.mark.parametrize("is_ready", [True, False])
def test_a_cached_model_that_is_cut_short_is_fetched_again(hub, cache, capsys, is_ready):
    whole = pull(REPO, "Q8_0").read_bytes()
    if is_ready:
        hub.files = {"tiny-Q8_0.gguf": whole}
        shutil.rmtree(cache)
    os.truncate(pull(REPO, "Q8_0"), len(whole) // 2)
    assert pull(REPO, "Q8_0").read_bytes() == whole
    assert "Q8_0.gguf is cut short" in capsys.readouterr().err


def test_a_cached_model_that_is_cut_short_is_an_error_offline(hub, monkeypatch):
    os.truncate(pull(REPO, "Q8_0"), 0)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(EdgespecError, match=r"HF_HUB_OFFLINE.*the cache has nothing of it"):
        pull(REPO, "Q8_0")


def test_a_model_that_is_cut_short_on_the_hub_is_refused(hub, cache):
    hub.files = {"tiny-Q6_K.gguf": pull(REPO, "Q8_0").read_bytes()[:-100]}
    with pytest.raises(UsageError, match="not a whole one"):
        pull(REPO, "Q6_K")


@pytest.mark.parametrize("tensor_type", BLOCKS)
def test_a_file_is_cut_short_if_it_lacks_even_one_byte_of_a_tensor(tmp_path, tensor_type):
    path = tmp_path / "model.gguf"
    tensor_type = gguf.GGMLQuantizationType(tensor_type)
    with closing(gguf.GGUFWriter(path, "llama")) as writer:
        writer.add_custom_alignment(64)
        writer.add_token_list(["a", "bc"])
        writer.add_token_scores([0.5, 1.5])
        # A multiple of 64 blocks leaves no padding at the end.
        blocks = np.zeros((64, gguf.GGML_QUANT_SIZES[tensor_type][1]), np.uint8)
        writer.add_tensor("weights", blocks, raw_dtype=tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    assert not is_cut_short(path)
    for length in [path.stat().st_size - 1, *range(300, 4, -7), 0]:
        os.truncate(path, length)
        assert is_cut_short(path)


def test_a_damaged_header_never_raises(hub, tmp_path):
    whole = pull(REPO, "Q8_0").read_bytes()
    rng = np.random.default_rng(0)
    answers = set()
    for offset in rng.integers(0, 8000, 200):
        (tmp_path / "damaged").write_bytes(whole[:offset] + rng.bytes(8) + whole[offset + 8 :])
        answers.add(is_cut_short(tmp_path / "damaged"))
    assert answers == {False, True}


def test_a_local_split_model_is_given_by_its_first_part_and_needs_them_all(split, tmp_path):
    paths = sorted(tmp_path.glob("tiny-*"))
    assert parts(pull(str(paths[0]), "")) == paths
    assert parts(split) == [split]
    with pytest.raises(UsageError, match=r"give its first part, tiny-Q8_0-00001-of-00003\.gguf"):
        pull(str(paths[1]), "")
    paths[1].unlink()
    with pytest.raises(UsageError, match=r"lacks .*tiny-Q8_0-00002-of-00003\.gguf"):
        pull(str(paths[0]), "")


@pytest.mark.parametrize(
    ("names", "target", "drafter"),
    [
        ("Qwen3-8B-Q4_K_M Qwen3-8B-Q5_0 Qwen3-8B-Q6_K Qwen3-8B-Q8_0", "Qwen3-8B-Q4_K_M", "Qwen3-8B-Q8_0"),
        ("L-3.2-IQ3_M L-3.2-Q4_0_4_4 L-3.2-Q4_K_L L-3.2-Q4_K_M L-3.2-Q6_K L-3.2-f16", "L-3.2-Q4_K_M", "L-3.2-Q6_K"),
        ("g-Q4_K_M g-f16 mmproj-g-Q8_0 g-mmproj-Q4_0 mtp-g-Q4_0 MTP/g-Q8_0 g-draft-Q8_0", "g-Q4_K_M", "g-Q4_K_M"),
        ("g-UD-IQ1_S g-UD-Q4_K_XL g-UD-Q6_K", "g-UD-Q4_K_XL", "g-UD-Q6_K"),
        ("q-MTP-Q4_0 q-MTP-Q4_K_M q-MTP-Q8_0 mtp-q-MTP-Q8_0", "q-MTP-Q4_0", "q-MTP-Q8_0"),
        ("q-q4_0 q-q4_0-00001-of-00002 Q4_0/q-q4_0-00001-of-00002 q-fp16", "q-q4_0", "q-q4_0"),
        ("Phi-3-mini-4k-instruct-fp16 Phi-3-mini-4k-instruct-q4", *["Phi-3-mini-4k-instruct-q4"] * 2),
        ("m-f16 m-q4 m-q8", "m-q4", "m-q8"),
        ("model imatrix_unsloth model-mmproj-f16", "model", "model"),
    ],
)
def test_target_and_drafter_each_get_their_best_file_and_find_it_offline(hub, monkeypatch, names, target, drafter):
    hub.files = named_files(names)
    for offline in "01":
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        assert pull(REPO, TARGET_QUANT).read_text() == f"GGUF {target}"
        assert pull(REPO, DRAFTER_QUANT).read_text() == f"GGUF {drafter}"
    assert len(hub.downloads) == len({target, drafter})


def test_each_way_to_write_a_quantisation_finds_its_file_also_offline(hub, monkeypatch):
    hub.files = named_files("g-UD-Q4_K_XL g-UD-Q4_K_M g-Q4_K_M g-IQ4_NL Q5_K_M/g Q6_K/g g-MXFP4_MOE g.i1-IQ3_M")
    meanings = {
        "UD-Q4_K_XL": "g-UD-Q4_K_XL",
        "q4_k_xl": "g-UD-Q4_K_XL",
        "UD-Q4_K_M": "g-UD-Q4_K_M",
        "Q4_K_M": "g-Q4_K_M",
        "g-Q4_K_M.gguf": "g-Q4_K_M",
        "IQ4_NL": "g-IQ4_NL",
        "Q5_K_M": "Q5_K_M/g",
        "MXFP4_MOE": "g-MXFP4_MOE",
        "i1-IQ3_M": "g.i1-IQ3_M",
    }
    for offline in "01":
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        assert {tag: pull(f"{REPO}:{tag}", "").read_text()[5:] for tag in meanings} == meanings
    assert len(hub.downloads) == len(set(meanings.values()))


def test_a_fallback_is_announced_and_chosen_anew_once_its_file_is_deleted(hub, capsys):
    hub.files = named_files("a-Q4_K_M a-Q8_0")
    pull(REPO, TARGET_QUANT).unlink()
    assert "taking owner/tiny:Q4_K_M for Q4_0" in capsys.readouterr().err
    hub.files |= named_files("a-Q4_0")
    assert pull(REPO, TARGET_QUANT).read_text() == "GGUF a-Q4_0"
    pull(f"{REPO}:Q4_K_M", "")
    assert pull(REPO, TARGET_QUANT).read_text() == "GGUF a-Q4_0"


@pytest.mark.parametrize("name", ["/up/there", "C:\\up", "..", "nul", "x" * 300], ids=lambda name: name[:9])
def test_a_hubs_file_name_does_not_decide_where_the_file_lands(hub, cache, name):
    hub.files = named_files(name)
    path = pull(REPO, TARGET_QUANT)
    assert path.parent == cache / "models" / REPO
    assert path.name[0] != "." and path.stem != "NUL"
    assert pull(f"{REPO}:{path.stem}", "") == path


@pytest.mark.parametrize("cause", ["HF_HUB_OFFLINE", "did not answer"])
def test_without_the_hub_the_error_lists_what_is_cached(hub, monkeypatch, cause):
    hub.files = named_files("a-Q4_0 a-Q8_0 a-Q6_K-00001-of-00002 a-Q6_K-00002-of-00002")
    pull(REPO, DRAFTER_QUANT)
    pull(f"{REPO}:Q6_K", "")
    hub.requests.clear()
    hub.login_page = True
    monkeypatch.setenv("HF_HUB_OFFLINE", str(cause == "HF_HUB_OFFLINE"))
    with pytest.raises(EdgespecError, match=f"{cause}.*only at Q6_K, Q8_0, so you can also write owner/tiny:Q6_K$"):
        pull(REPO, TARGET_QUANT)
    with pytest.raises(EdgespecError, match=f"{cause}.*the cache has nothing of it"):
        pull("owner/other", TARGET_QUANT)
    assert bool(hub.requests) == (cause != "HF_HUB_OFFLINE")


@pytest.mark.parametrize(
    ("shards", "words"),
    [
        (["00001-of-00003", "00003-of-00003"], r"lacks model-00002-of-00003\.safetensors"),
        (["00001-of-00001", "00002-of-00002"], "mixes shards"),
    ],
)
def test_an_incomplete_set_of_shards_is_refused_before_any_download(hub, shards, words):
    hub.files = {f"model-{shard}.safetensors": b"x" for shard in shards}
    with pytest.raises(UsageError, match=words):
        pull(REPO, "Q8_0")
    assert not hub.downloads


@pytest.mark.parametrize(
    ("quant", "error"),
    [
        ("Q3_K_M", 0.8),
        ("IQ4_XS", 0.5),
        pytest.param("IQ4_NL", 0.5, marks=pytest.mark.long),
        ("Q4_1", 0.5),
        ("Q4_K_M", 0.5),
        pytest.param("Q5_1", 0.3, marks=pytest.mark.long),
        ("Q5_K_M", 0.3),
        ("Q6_K", 0.15),
    ],
)
def test_a_mix_is_made_from_safetensors_and_stays_close_to_f16(hub, cache, quant, error):
    # K types need rows of 256 weights.
    hub.files = encoded(tiny_model(hidden_size=256, intermediate_size=256, num_hidden_layers=1))
    path = pull(f"{REPO}:{quant}", "")
    assert [file for file in cache.rglob("*") if file.is_file() and file.stat().st_size] == [path]
    assert quant.removesuffix("_M") in {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    exact = logits(pull(REPO, "F16"))
    # Unrelated logits would give an error near 1.4.
    assert np.linalg.norm(logits(path) - exact) / np.linalg.norm(exact) < error


def test_space_for_a_mix_includes_the_f16_and_the_result(hub, cache, monkeypatch):
    sizes = [pull(REPO, quant).stat().st_size for quant in ("F16", "Q6_K")]
    free = 50_000_000 + len(hub.files["model.safetensors"]) + sizes[0] + 0.8 * sizes[1]
    shutil.rmtree(cache)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    with pytest.raises(EdgespecError, match="free some space"):
        pull(REPO, "Q6_K")


def test_a_builder_gets_the_config_files_before_the_weights_and_may_return_a_folder(hub, cache):
    seen = []
    repo = parse_repository(f"{REPO}:int8")
    assert (repo.name, repo.tag, repo.folder) == (REPO, "INT8", cache / "models" / REPO)

    def check(folder):
        seen.append({path.name for path in folder.iterdir()})
        return 0

    def build(folder):
        (folder / "out").mkdir()
        shutil.copy(folder / "model.safetensors", folder / "out/weights")
        if len(seen) == 1:
            raise EdgespecError("interrupted")
        return folder / "out"

    arguments = REPO, list_files(REPO, []), repo.folder / "INT8.other", check, build
    with pytest.raises(EdgespecError, match="interrupted"):
        build_from_safetensors(*arguments)
    entry = build_from_safetensors(*arguments)
    assert seen == [set(hub.files) - {"model.safetensors"}, set(hub.files)]
    assert {path.name: path.read_bytes() for path in entry.glob("[!.]*")} == {"weights": hub.files["model.safetensors"]}
    assert download_offsets(hub) == [0]
