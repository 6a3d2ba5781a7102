"""The whole sampler, from noise to the data's units, as one ONNX file."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from isofm.conditions import get_image_key
from isofm.data.outputs import check_output, write_output_bytes
from isofm.model.sampler import Sampler
from isofm.utils.errors import IsofmError, import_optional

MAX_BYTES = 2**31  # of one protobuf message, which is what an ONNX file is


class _OnnxGraph(nn.Module):
    def __init__(self, sampler: Sampler) -> None:
        super().__init__()
        self.sampler = sampler
        self.frozen = nn.ModuleList(sampler.model.processor.get_frozen_modules()).cpu()

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        model = self.sampler.model
        return model.decode(self.sampler(inputs["noise"], model.conditions.encode(inputs)), inputs)


def export_onnx(sampler: Sampler, path: Path, overwrite: bool) -> None:
    """Trace a float32 sampler on the CPU, with a dynamic batch size B.

    The inputs are `noise`, float32 (B, *model_shape), and, where the model has them, `label`, int64 (B,),
    `condition`, float32 (B, C), `text`, float32 (B, size), and `image_0` on, (B, H, W, C) as in the data.
    The output is `samples`, (B, *shape) in the data's units and dtype.
    """
    if path.suffix.lower() != ".onnx":
        raise IsofmError(f"The export is an ONNX file, but its name is {str(path)!r}. End it with .onnx.")
    check_output(path, overwrite)
    import_optional("onnxscript", "export")
    graph = _OnnxGraph(sampler).eval()
    size = sum(weight.nbytes for module in (sampler.net, graph.frozen) for weight in module.parameters())
    if size >= MAX_BYTES:
        raise IsofmError(
            f"The weights take {size / 2**30:.1f} GiB, and an ONNX file holds 2. Use a smaller net."
        )
    schema = sampler.model.metadata.data

    rows = 3  # tracing would take a batch of one for a constant
    inputs = {"noise": torch.zeros(rows, *sampler.model.processor.model_shape)}
    if schema.classes:
        inputs["label"] = torch.zeros(rows, dtype=torch.int64)
    if schema.condition_size:
        inputs["vector"] = torch.zeros(rows, schema.condition_size)
    if text := sampler.model.metadata.text_encoder:
        inputs["text"] = torch.zeros(rows, text.size)
    for index, image in enumerate(schema.condition_images):
        inputs[get_image_key(index)] = torch.zeros(rows, *image.shape, dtype=getattr(torch, image.dtype))
    with _suppress_exporter_warnings():
        program = torch.onnx.export(
            graph,
            kwargs={"inputs": inputs},
            input_names=["condition" if name == "vector" else name for name in inputs],
            output_names=["samples"],
            dynamic_shapes={"inputs": {name: {0: "batch"} for name in inputs}},
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the machine that exported
    program.model.metadata_props["isofm"] = json.dumps(
        {
            "steps": sampler.steps,
            "guidance": sampler.guidance,
            "solver": sampler.solver,
            "data": schema.model_dump(mode="json"),
        }
    )
    write_output_bytes(path, program.model_proto.SerializeToString(), overwrite)


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """They concern the exporter's internals, and a user can act on none of them."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
