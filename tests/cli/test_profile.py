"""`edgespec profile`, against the signatures of Qualcomm AI Hub's client. The service is never called."""

import os
import subprocess
from functools import partial
from unittest.mock import create_autospec

import onnx
import pytest
import qai_hub
from qai_hub import JobStatus

from edgespec.cli import main
from edgespec.config.catalog import read_profile
from tests.conftest import EDGESPEC
from tests.draft_models.onnx_models import exported
from tests.hub.mock_hub import tiny_model

PHONE = "Samsung Galaxy S24"
MICROSECONDS = {"step": 9_500, "prompt": 21_000}


def mock_job(kind):
    mock = create_autospec(kind, instance=True)
    mock.wait.return_value = JobStatus(JobStatus.State.SUCCESS)
    mock.url = f"https://hub.invalid/{kind.__name__}"
    return mock


def mock_inference_job(model, device, options):
    mock = mock_job(qai_hub.InferenceJob)
    microseconds = MICROSECONDS[options.removeprefix("--qnn_options context_enable_graphs=")]
    mock.download_profile.return_value = {"execution_summary": {"estimated_inference_time": microseconds}}
    return mock


def mock_upload(model, name):
    mock = create_autospec(qai_hub.Model, instance=True)
    mock.model_type = qai_hub.SourceModelType.ONNX
    return mock


@pytest.fixture(scope="module")
def drafter(tmp_path_factory):
    return f"qnn:{exported(tiny_model(), tmp_path_factory.mktemp('tiny'))}"


@pytest.fixture
def client(monkeypatch):
    client = create_autospec(qai_hub.Client, instance=True)
    client.get_devices.return_value = [qai_hub.Device(PHONE, "14"), qai_hub.Device("Snapdragon X Elite CRD")]
    client.upload_model.side_effect = mock_upload
    # The client's own code checks the arguments, and turns them into single jobs.
    client.submit_compile_and_link_jobs.side_effect = partial(qai_hub.Client.submit_compile_and_link_jobs, client)
    client.submit_compile_job.return_value = mock_job(qai_hub.CompileJob)
    client.submit_link_job.return_value = mock_job(qai_hub.LinkJob)
    client.submit_inference_job.side_effect = mock_inference_job
    monkeypatch.setattr(qai_hub, "Client", lambda: client)
    return client


@pytest.fixture
def profile(client, drafter, tmp_path, monkeypatch, capsys):
    def profile(*flags, name=drafter):
        """Returns the exit status, and the last line of standard error."""
        command = ["edgespec", "profile", name, "--phone", PHONE, "--out", str(tmp_path / "phone.toml"), *flags]
        monkeypatch.setattr("sys.argv", command)
        try:
            main()
        except SystemExit as stop:
            return stop.code, capsys.readouterr().err.splitlines()[-1]
        return 0, ""

    return profile


def test_both_graphs_are_linked_and_timed_into_a_profile_that_the_simulator_reads(profile, client, tmp_path):
    assert profile("--phone", PHONE.lower(), "--like=iphone17-npu") == (0, "")
    for call in client.upload_model.call_args_list:
        onnx.checker.check_model(call.args[0])
        assert not any(tensor.external_data for tensor in call.args[0].graph.initializer)
    assert client.submit_compile_job.call_count == 2
    binary = client.submit_link_job.return_value.get_target_model.return_value
    timed = [call.args for call in client.submit_inference_job.call_args_list]
    assert timed == [(binary, qai_hub.Device(PHONE, "14"))] * 2
    written = read_profile(str(tmp_path / "phone.toml"), "device")
    assert [written.curve().seconds(rows) for rows in (1, 5, 8, 9, 64)] == pytest.approx([0.0095] * 3 + [0.021] * 2)
    assert PHONE in written.source
    assert (written.drafting_power_w, written.radio) == (5.7, "lte")


@pytest.mark.parametrize("stage", ["compile", "link"])
def test_a_failed_job_is_named_with_its_page(profile, client, tmp_path, stage):
    failed = getattr(client, f"submit_{stage}_job").return_value
    failed.wait.return_value = JobStatus(JobStatus.State.FAILED, "No such\noperator.")
    words = f"edgespec: Qualcomm AI Hub could not {stage} the graphs: No such operator; see {failed.url}"
    assert profile() == (1, words)
    assert not client.submit_inference_job.called
    assert not list(tmp_path.iterdir())


def test_a_fault_of_the_service_is_one_line(profile, client, monkeypatch):
    monkeypatch.setitem(MICROSECONDS, "prompt", None)
    assert profile() == (1, "edgespec: Qualcomm AI Hub reported no time; see https://hub.invalid/InferenceJob")
    client.get_devices.side_effect = qai_hub.InternalError("It is down.")
    assert profile() == (1, "edgespec: Qualcomm AI Hub failed: It is down; check the network and try again")


def test_mistakes_are_found_before_anything_is_uploaded(profile, client, tmp_path):
    for (status, line), words in [
        (profile("--phone=Galaxy S24"), f"did you mean {PHONE}?"),
        (profile("--out", str(tmp_path / "no" / "phone.toml")), "cannot write"),
        (profile("--like=nokia"), "no device profile 'nokia'"),
        (profile(name="onnx:a/b"), "write qnn:a/b"),
        (profile(name="qnn:missing"), "no model 'missing'"),
    ]:
        assert status == 2
        assert words in line
    assert not client.upload_model.called


def test_without_an_account_the_real_client_says_how_to_set_one_up(drafter, tmp_path):
    environment = os.environ | {"QAIHUB_CLIENT_INI": str(tmp_path / "missing.ini"), "HOME": str(tmp_path)}
    command = [*EDGESPEC, "profile", drafter, "--phone", PHONE, "--out", str(tmp_path / "phone.toml")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "qai-hub configure" in result.stderr
    assert result.stderr.isascii()
