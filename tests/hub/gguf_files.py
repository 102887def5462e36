"""What the tests that write GGUF files share."""

from edgespec.hub.convert import convert
from tests.hub.mock_hub import REPO, save


def converted(model, folder, quant="F16"):
    """Saves a checkpoint in `folder`, and returns the path of its conversion."""
    convert(save(model, folder), REPO, quant, folder / "out.gguf")
    return folder / "out.gguf"


def finish(writer):
    """Writes all that a `gguf.GGUFWriter` has been given."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
