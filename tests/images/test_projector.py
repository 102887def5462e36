"""Finding, loading and running a projector."""

import subprocess
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import pytest

from edgespec import UsageError
from edgespec.chat.renderer import Renderer
from edgespec.hub.projectors import has_projector, pull_projector
from edgespec.hub.pull import pull
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.llamacpp.projector import Projector
from tests.conftest import EDGESPEC, serving
from tests.hub import test_pull
from tests.hub.gguf_files import finish
from tests.hub.test_pull import READY, REPO
from tests.images.pictures import SMALL_VLM, quarters, tiny_vision_flags

hub, cache = test_pull.hub, test_pull.cache


@pytest.fixture(scope="module")
def files():
    _, model, _, projector = tiny_vision_flags()
    return Path(model), Path(projector)


def open_llama(model, kernel="auto"):
    return closing(Llama(model, cache_tokens=16, sequences=1, batch_rows=16, threads=1, kernel=kernel))


def test_the_kernel_gives_stocks_embeddings_and_the_same_bits_on_any_number_of_threads(files):
    def encode(kernel, threads):
        with (
            open_llama(files[0], kernel) as llama,
            closing(Projector(files[1], llama, threads=threads, max_tokens=256)) as projector,
        ):
            return np.concatenate(list(projector.encode(np.asarray(quarters()))))

    stock, one_thread, two_threads = encode("stock", 1), encode("auto", 1), encode("auto", 2)
    assert (one_thread == two_threads).all()
    assert 0 < np.abs(one_thread - stock).max() < 0.05 * stock.std()


def test_a_family_that_cannot_run_is_refused_by_name(files, tmp_path):
    reader = gguf.GGUFReader(files[1])
    writer = gguf.GGUFWriter(tmp_path / "gemma.gguf", "clip")
    for name, field in reader.fields.items():
        if name.startswith("clip."):
            value = "gemma3" if name == "clip.projector_type" else field.contents()
            writer.add_key_value(name, value, *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.add_tensor("mm.input_projection.weight", np.ones((64, 128), np.float32))
    writer.add_tensor("mm.soft_emb_norm.weight", np.ones(64, np.float32))
    finish(writer)
    with open_llama(files[0]) as llama, pytest.raises(UsageError, match=r"family gemma3, since .* attend"):
        Projector(tmp_path / "gemma.gguf", llama, threads=1, max_tokens=256)


def test_a_file_that_is_no_projector_for_this_model_is_refused(files, tmp_path):
    whole = files[1].read_bytes()
    (tmp_path / "cut.gguf").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "text.gguf").write_text("Hello")
    with open_llama(files[0]) as llama:
        for name, cause in [("cut.gguf", "cut short"), ("text.gguf", "not a GGUF"), ("gone.gguf", "cannot read")]:
            with pytest.raises(UsageError, match=cause):
                Projector(tmp_path / name, llama, threads=1, max_tokens=256)
    command = [*EDGESPEC, "serve", "--target", files[0], "--mmproj", files[0], "--listen=127.0.0.1:0"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 2
    assert "is not a projector" in ended.stderr


def test_a_repositorys_best_projector_is_fetched_only_when_it_is_wanted_and_only_once(hub):
    hub.files = {
        "tiny-Q4_0.gguf": READY,
        "mmproj-f16.gguf": READY + b"f16",
        "mmproj-tiny-Q8_0.gguf": READY + b"q8",
    }
    pull(REPO, "Q4_0")
    assert has_projector(REPO)
    assert [name for name, _ in hub.downloads] == ["tiny-Q4_0.gguf"]
    assert pull_projector(REPO).read_bytes() == READY + b"q8"
    hub.login_page = True
    assert pull_projector(REPO).exists()


def test_a_repository_for_text_has_no_projector(hub):
    pull(REPO, "F16")
    assert not has_projector(REPO)
    with pytest.raises(UsageError, match="only the projector of Idefics3"):
        pull_projector(REPO)


def test_a_template_that_reads_only_lists_of_parts_gets_them():
    source = "{% for turn in messages %}{% for part in turn.content %}[{{ part['text'] }}]{% endfor %}{% endfor %}"
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert Renderer(source, {}).render_whole(turns, {}) == "[Be brief.][Hi]"


@pytest.mark.long
def test_text_is_served_and_asked_for_without_the_libraries_for_images(tmp_path, monkeypatch):
    for name in ("PIL", "pillow_heif"):
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name='{name}')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("MTMD_CPP_LIB", str(tmp_path))
    with serving(target=SMALL_VLM, stderr=subprocess.PIPE) as daemon:
        assert subprocess.check_output([*EDGESPEC, "generate", "Hi", "--max-tokens=3", "--server", daemon.address])
        daemon.kill()
        assert "takes no images: the package PIL is missing; install edgespec with its 'images'" in daemon.stderr.read()
