"""Tensors and a JSON header in one safetensors file, with a format version and a checksum."""

import json
import math
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from isofm.utils.errors import IsofmError
from isofm.utils.files import write_bytes

FORMAT = 2
MAX_VALUES = 5 * 10**10


class CorruptFileError(IsofmError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path} is corrupt, or was not written by isofm ({cause}).")


class TensorFile(NamedTuple):
    tensors: dict[str, Tensor]
    header: dict[str, Any]
    version: int


def write_tensors(path: Path, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    write_bytes(path, serialize_tensors(tensors, header))


def serialize_tensors(tensors: dict[str, Tensor], header: dict[str, Any]) -> bytes:
    # Copying unties shared weights and undoes channels-last, neither of which safetensors stores.
    contiguous = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    # One key only: safetensors writes several in random order, and equal contents should be equal files.
    wrapper = json.dumps(
        {"format": FORMAT, "checksum": compute_checksum(contiguous, header), "header": header}
    )
    return safetensors.torch.save(contiguous, {"isofm": wrapper})


def read_tensors(path: Path, limit: int = MAX_VALUES) -> TensorFile:
    """What `write_tensors` wrote, if that is at most `limit` values. It allocates only the file's size."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header, checksum, version = _parse_metadata(path, file.metadata())
            names = file.keys()
            size = sum(math.prod(file.get_slice(name).get_shape()) for name in names)
            if size > limit:
                raise IsofmError(f"{path} holds {size:,} values, and the limit is {limit:,}.")
            # A copy does not map the file, which can then be replaced.
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except safetensors.SafetensorError as error:
        raise CorruptFileError(path, error) from error
    if compute_checksum(tensors, header) != checksum:
        raise CorruptFileError(path, "its contents do not match their checksum")
    return TensorFile(tensors, header, version)


def read_header(path: Path) -> dict[str, Any]:
    """The header alone. The tensors are not read, so the checksum is not verified."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return _parse_metadata(path, file.metadata())[0]
    except safetensors.SafetensorError as error:
        raise CorruptFileError(path, error) from error


def _parse_metadata(path: Path, metadata: Any) -> tuple[dict[str, Any], int, int]:
    try:
        wrapper = json.loads(metadata["isofm"])
        version = wrapper["format"]
        if version < 1:
            raise ValueError(version)
        if version <= FORMAT:
            return dict(wrapper["header"]), wrapper["checksum"], version
    except (ValueError, KeyError, TypeError) as error:
        raise CorruptFileError(path, "it has no readable header") from error
    raise IsofmError(f"{path} has format {version}, and this isofm reads {FORMAT}. Upgrade isofm.")


def compute_checksum(tensors: dict[str, Tensor], header: dict[str, Any]) -> int:
    layout = [(name, str(tensors[name].dtype), tensors[name].shape) for name in sorted(tensors)]
    total = zlib.crc32(json.dumps([header, layout]).encode())
    for name, _, shape in layout:
        if shape.numel():
            total = zlib.crc32(tensors[name].cpu().flatten().view(torch.uint8).numpy().data, total)
    return total
