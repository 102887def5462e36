"""How the daemon fits itself to its machine. No GPU is run: these check the arithmetic and the advice."""

import pytest

from edgespec.core.errors import UsageError
from edgespec.hub import known_pairs
from edgespec.models.invariance import batch_gap
from edgespec.models.llamacpp import gpu
from edgespec.server import cache_size
from tests.fakes import Hashing

GB = 1 << 30


@pytest.mark.parametrize(("free_gb", "layers"), [((), 0), ((0.5,), 0), ((5,), 16), ((3, 5), 24), ((80,), 32)])
def test_as_many_layers_go_to_the_gpus_as_fit_beside_a_reserve(free_gb, layers):
    devices = [gpu.Processor("gpu", "card", int(each * GB)) for each in free_gb]
    assert gpu.layers_that_fit(devices, 31, 8 * GB) == layers


def test_llama_cpp_lists_the_cpu_by_name():
    assert [bool(each.name and each.free_bytes) for each in gpu.processors() if each.kind == "cpu"] == [True]


@pytest.mark.parametrize(
    ("vendor", "system", "flag"),
    [("0x10de", "linux", "CUDA"), ("0x1002", "linux", "VULKAN"), ("", "darwin", "METAL"), ("0x1af4", "linux", None)],
)
def test_a_gpu_that_the_build_cannot_use_gets_its_install_command(tmp_path, monkeypatch, vendor, system, flag):
    (folder := tmp_path / "sys/class/drm/renderD128/device").mkdir(parents=True)
    (folder / "vendor").write_text(f"{vendor}\n")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(gpu.sys, "platform", system)
    monkeypatch.setattr(gpu.platform, "machine", lambda: "arm64")
    advice = gpu.install_advice(tmp_path)
    assert f"GGML_{flag}=ON llama-cpp-python==" in advice if flag else advice is None


def test_the_probe_sees_logits_that_depend_on_the_batch():
    class Swaying(Hashing):
        def decode(self, tokens, *rest):
            return super().decode(tokens, *rest) + 0.25 * (len(tokens) > 20)

    assert (batch_gap(Hashing(), None), batch_gap(Swaying(), None)) == (0, pytest.approx(0.25, abs=1e-5))


@pytest.mark.parametrize(
    ("room", "requested", "tokens"),
    [(10**6, None, 32768), (30000, None, 10000), (8000, None, 4096), (2000, None, 1500), (900, 800, 800)],
)
def test_the_kv_cache_follows_free_memory(room, requested, tokens):
    assert cache_size.cache_size(room, 4096, requested, shrink=True) == tokens


@pytest.mark.parametrize(
    ("room", "trained", "requested", "context", "tokens"),
    [
        (10**6, 131072, None, 16384, 32768),
        (10**6, 8192, None, 8192, 32768),
        (10**6, 2048, None, 2048, 16384),
        (30000, 131072, None, 7168, 14336),
        (18000, 131072, None, 4096, 6000),
        (2000, 131072, None, 1500, 1500),
        (10**6, 131072, 20480, 10240, 20480),
        (10**6, 131072, 800, 800, 800),
    ],
)
def test_the_default_context_is_the_models_own_as_far_as_two_fit(room, trained, requested, context, tokens):
    assert cache_size.default_sizes(room, trained, requested) == (context, tokens)


@pytest.mark.parametrize(("requested", "shrink"), [(5000, True), (None, False)])
def test_a_kv_cache_or_context_that_does_not_fit_is_refused(requested, shrink):
    with pytest.raises(UsageError, match=r"has room for 4000; .* q8_0"):
        cache_size.cache_size(4000, 4096, requested, shrink=shrink)


def test_a_containers_limit_bounds_free_memory(tmp_path):
    for name, text in {"max": "9000\n", "current": "7000\n", "stat": "anon 1\ninactive_file 500\n"}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert cache_size.free_bytes(tmp_path) == 2500
    (tmp_path / "memory.max").write_text("max\n")
    assert cache_size.free_bytes(tmp_path) > 1e8


def test_a_drafter_is_recommended_only_for_a_much_larger_target_of_its_family():
    found = [known_pairs.recommend("qwen3", *each) for each in [(151936, 8e9), (151936, 1.7e9), (32000, 8e9)]]
    assert found == ["Qwen/Qwen3-0.6B-GGUF:Q8_0", "", ""]


@pytest.mark.parametrize("name", ["/etc/model.gguf", "models/a.gguf", "../a", "http://127.0.0.1:1/a", "onnx:/a/b", ""])
def test_a_server_cannot_point_a_device_at_a_file_or_an_address(name):
    assert not known_pairs.is_repository(name)
