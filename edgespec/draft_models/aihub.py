"""Times the QNN graphs on a real phone, through Qualcomm AI Hub."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from edgespec.config.profile import Profile
from edgespec.core.errors import EdgespecError, UsageError, needs_extra, suggest

with needs_extra("aihub"):
    import onnx
    import qai_hub

from edgespec.draft_models.onnx.find import find_static
from edgespec.draft_models.onnx.layout import PROMPT, STATIC_ROWS, STEP, WEIGHTS
from edgespec.draft_models.onnx.runtime import failing

# A graph is uploaded as one protobuf message, which holds 2 GiB.
_MAX_WEIGHTS_BYTES = 2_000_000_000


def profile_on_phone(model: str, phone: str) -> Profile:
    """Uploads the model's two graphs, links them into one context binary, and runs each. Power is not measured."""
    # The client prints its progress.
    with _translating(), redirect_stdout(sys.stderr):
        client = qai_hub.Client()
        device = _find_phone(phone, client)
        folder = find_static(model)
        graphs = {Path(name).stem: client.upload_model(_load(folder / name), name) for name in (STEP, PROMPT)}
        submitted: Any = client.submit_compile_and_link_jobs(
            list(graphs.values()), device, name="edgespec", graph_names=list(graphs)
        )
        compile_jobs, link_job = submitted
        for job in compile_jobs:
            _wait(job, "compile")
        _wait(link_job, "link")
        binary = link_job.get_target_model()
        jobs = [
            client.submit_inference_job(binary, device, options=f"--qnn_options context_enable_graphs={name}")
            for name in graphs
        ]
        step_s, prompt_s = map(_seconds, jobs)
    return Profile(_steps_s(step_s, prompt_s), source=f"Measured by Qualcomm AI Hub: qnn:{model} on {device.name}")


def _steps_s(step_s: float, prompt_s: float) -> dict[str, float]:
    """Rows are padded to a fixed shape, so the cost is flat up to each."""
    step, prompt = STATIC_ROWS[STEP], STATIC_ROWS[PROMPT]
    return {"1": step_s, str(step): step_s, str(step + 1): prompt_s, str(prompt): prompt_s}


def _find_phone(phone: str, client: qai_hub.Client) -> qai_hub.Device:
    devices = {device.name: device for device in client.get_devices(attributes="framework:qnn")}
    for name, device in devices.items():
        if name.casefold() == phone.strip().casefold():
            return device
    raise UsageError(f"Qualcomm AI Hub has no QNN device {phone!r}; {suggest(phone, devices)}")


def _load(graph: Path) -> onnx.ModelProto:
    with failing(f"cannot upload {graph}", "export it again, or pick a smaller model"):
        if graph.with_name(WEIGHTS).stat().st_size > _MAX_WEIGHTS_BYTES:
            raise ValueError(f"its weights are over the limit of {_MAX_WEIGHTS_BYTES / 1e9:g} GB")
        return onnx.load(graph)


def _wait(job: Any, verb: str) -> None:
    if job is None:
        raise EdgespecError(f"Qualcomm AI Hub did not start to {verb} the graphs; see the jobs on its site")
    if not (status := job.wait()).success:
        raise EdgespecError(f"Qualcomm AI Hub could not {verb} the graphs: {_line(status.message)}; see {job.url}")


def _seconds(job: Any) -> float:
    _wait(job, "profile")
    microseconds = job.download_profile().get("execution_summary", {}).get("estimated_inference_time")
    if not microseconds:
        raise EdgespecError(f"Qualcomm AI Hub reported no time; see {job.url}")
    return float(microseconds / 1e6)


@contextmanager
def _translating() -> Iterator[None]:
    try:
        yield
    except qai_hub.UserError as error:
        raise UsageError(
            f"cannot use Qualcomm AI Hub: {_line(error)}; check that `qai-hub configure --api_token TOKEN` has been run"
        ) from error
    except (qai_hub.Error, OSError) as error:
        raise EdgespecError(f"Qualcomm AI Hub failed: {_line(error)}; check the network and try again") from error


def _line(text: object) -> str:
    """Some of the client's errors end in a drawn box of advice."""
    return " ".join(str(text).partition("┌")[0].split()).rstrip(".")[:300]
