"""The model file: a model's tensors in safetensors, with its metadata as the header."""

from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from isofm.model.flow_model import FlowModel
from isofm.model.metadata import ModelMetadata
from isofm.model.migration import migrate_model
from isofm.utils.errors import IsofmError
from isofm.utils.files import write_bytes
from isofm.utils.tensorfile import CorruptFileError, read_tensors, serialize_tensors

MAX_PARAMETERS = 10**10


def write_model(path: Path, model: FlowModel) -> None:
    write_bytes(path, serialize_model(model))


def serialize_model(model: FlowModel) -> bytes:
    return serialize_tensors(model.state_dict(), model.metadata.model_dump(mode="json"))


def read_model(path: Path, module: nn.Module | None = None) -> FlowModel:
    """Read a model file of any released format, on the CPU. A user's own network is read into `module`."""
    tensors, metadata = read_contents(path)
    _check_shapes(path, tensors, _build_on_meta_device(path, metadata, module))
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        model = FlowModel(metadata, module)
    try:
        model.load_state_dict(tensors)
    except ValueError as error:  # the processor and the encoders validate their statistics
        raise CorruptFileError(path, error) from error
    return model


def is_model_saved(path: Path, model: FlowModel) -> bool:
    """Whether the file exists, is intact, and holds exactly this model."""
    try:
        saved, metadata = read_contents(path)
    except (CorruptFileError, FileNotFoundError):
        return False
    tensors = model.state_dict()
    return (metadata, saved.keys()) == (model.metadata, tensors.keys()) and all(
        torch.equal(saved[name], tensor.cpu()) for name, tensor in tensors.items()
    )


def read_contents(path: Path) -> tuple[dict[str, Tensor], ModelMetadata]:
    file = read_tensors(path, MAX_PARAMETERS)
    if "architecture" not in file.header:
        raise IsofmError(f"{path} is not an isofm model. Give a run directory, or its model file.")
    try:
        tensors, header = migrate_model(file)
        return tensors, ModelMetadata.model_validate(header)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "metadata"
        raise CorruptFileError(path, f"{field}: {first['msg']}") from error
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise CorruptFileError(path, f"invalid metadata: {error}") from error


def _build_on_meta_device(path: Path, metadata: ModelMetadata, module: nn.Module | None) -> FlowModel:
    """The model without storage, so that a file cannot request more memory than it fills."""
    try:
        with torch.device("meta"), _SkipInitialization():
            return FlowModel(metadata, module)
    except IsofmError:
        raise
    except (ValueError, RuntimeError, ArithmeticError) as error:
        raise CorruptFileError(path, "the network that it describes cannot be built") from error


class _SkipInitialization(TorchFunctionMode):
    """Skips `nn.init`, which on the meta device fills nothing but spends a second importing the compiler."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def _check_shapes(path: Path, tensors: dict[str, Tensor], model: FlowModel) -> None:
    found = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    expected = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    for name in expected | found:
        if expected.get(name) != found.get(name):
            raise IsofmError(
                f"The weights in {path} do not fit the network: {name!r} is "
                f"{found.get(name, 'absent')} in the file and {expected.get(name, 'absent')} in the network."
            )
