"""Profiles a draft model's QNN graphs on a real phone, through Qualcomm AI Hub."""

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
from edgespec.draft_models.onnx.layout import DECODE_GRAPH, PREFILL_GRAPH, STATIC_ROWS, WEIGHTS_FILE
from edgespec.draft_models.onnx.runtime import as_usage_error

# A graph is uploaded as one protobuf message, which is limited to 2 GiB.
_MAX_WEIGHTS_BYTES = 2_000_000_000


def profile_on_phone(model: str, phone: str) -> Profile:
    """Uploads the model's two graphs, links them into one context binary, and runs each. Power is not measured."""
    # The client prints its progress, which must stay out of stdout.
    with _translate_errors(), redirect_stdout(sys.stderr):
        client = qai_hub.Client()
        device = _find_phone(phone, client)
        folder = find_static(model)
        files = (DECODE_GRAPH, PREFILL_GRAPH)
        graphs = {Path(name).stem: client.upload_model(_load_graph(folder / name), name) for name in files}
        binary = _compile_and_link(client, device, graphs)
        jobs = [
            client.submit_inference_job(binary, device, options=f"--qnn_options context_enable_graphs={name}")
            for name in graphs
        ]
        decode_s, prefill_s = map(_inference_seconds, jobs)
    source = f"Measured by Qualcomm AI Hub: qnn:{model} on {device.name}"
    return Profile(_seconds_by_rows(decode_s, prefill_s), source=source)


def _compile_and_link(client: qai_hub.Client, device: qai_hub.Device, graphs: dict[str, Any]) -> Any:
    """Returns one context binary that holds all the uploaded `graphs`."""
    submitted: Any = client.submit_compile_and_link_jobs(
        list(graphs.values()), device, name="edgespec", graph_names=list(graphs)
    )
    compile_jobs, link_job = submitted
    for job in compile_jobs:
        _wait(job, "compile")
    _wait(link_job, "link")
    return link_job.get_target_model()


def _seconds_by_rows(decode_s: float, prefill_s: float) -> dict[str, float]:
    """Returns the points of the cost curve. Rows are padded to a graph's static shape, so it is flat up to each."""
    decode_rows = STATIC_ROWS[DECODE_GRAPH]
    prefill_rows = STATIC_ROWS[PREFILL_GRAPH]
    return {"1": decode_s, str(decode_rows): decode_s, str(decode_rows + 1): prefill_s, str(prefill_rows): prefill_s}


def _find_phone(phone: str, client: qai_hub.Client) -> qai_hub.Device:
    devices = {device.name: device for device in client.get_devices(attributes="framework:qnn")}
    for name, device in devices.items():
        if name.casefold() == phone.strip().casefold():
            return device
    raise UsageError(f"Qualcomm AI Hub has no QNN device {phone!r}; {suggest(phone, devices)}")


def _load_graph(graph: Path) -> onnx.ModelProto:
    with as_usage_error(f"cannot upload {graph}", "export it again, or pick a smaller model"):
        if graph.with_name(WEIGHTS_FILE).stat().st_size > _MAX_WEIGHTS_BYTES:
            raise ValueError(f"its weights are over the limit of {_MAX_WEIGHTS_BYTES / 1e9:g} GB")
        return onnx.load(graph)


def _wait(job: Any, verb: str) -> None:
    if job is None:
        raise EdgespecError(f"Qualcomm AI Hub did not start to {verb} the graphs; see the jobs on its site")
    status = job.wait()
    if not status.success:
        cause = _one_line(status.message)
        raise EdgespecError(f"Qualcomm AI Hub could not {verb} the graphs: {cause}; see {job.url}")


def _inference_seconds(job: Any) -> float:
    _wait(job, "profile")
    microseconds = job.download_profile().get("execution_summary", {}).get("estimated_inference_time")
    if not microseconds:
        raise EdgespecError(f"Qualcomm AI Hub reported no time; see {job.url}")
    return float(microseconds / 1e6)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except qai_hub.UserError as error:
        raise UsageError(
            f"cannot use Qualcomm AI Hub: {_one_line(error)}; "
            "check that `qai-hub configure --api_token TOKEN` has been run"
        ) from error
    except (qai_hub.Error, OSError) as error:
        raise EdgespecError(f"Qualcomm AI Hub failed: {_one_line(error)}; check the network and try again") from error


def _one_line(text: object) -> str:
    """Shortens one of the client's messages to a line, without the box of advice that some end in."""
    return " ".join(str(text).partition("┌")[0].split()).rstrip(".")[:300]
