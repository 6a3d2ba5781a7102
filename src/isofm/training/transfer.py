"""Fine-tuning: initializing a model from a parent, whose classes and resolution may differ."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isofm.model.flow_model import FlowModel
from isofm.model.metadata import ModelMetadata
from isofm.nets import Architecture, Network
from isofm.nets.dit import DiT
from isofm.nets.image_conditions import ChannelStack
from isofm.nets.layers import init_zero
from isofm.nets.unet import Block, Level, MidBlock, UNet
from isofm.utils.errors import IsofmError, format_names, format_parameter

ADAPTABLE_ARCHITECTURE_FIELDS = {"name", "shape", "classes", "clusters", "jumps", "condition_images"}
ADAPTABLE_SCHEMA_FIELDS = {
    "shape", "dtype", "channels_first", "display_range", "classes", "class_counts", "numbered_classes",
    "columns", "label_column", "integer_columns", "condition_images",
}  # fmt: skip


def get_parent_network_name(parent: Architecture, shape: tuple[int, ...]) -> str:
    """The parent's network name, with its patch size if the default one for `shape` differs."""
    if len(shape) != len(parent.shape) or Architecture.named(parent.name, shape).patch == parent.patch:
        return parent.name
    return f"{parent.name}/{parent.patch}"


def check_transfer(metadata: ModelMetadata, parent: ModelMetadata, init: str) -> None:
    """Raise unless `parent`, the model of the setting `init`, can initialize a model of `metadata`."""

    def reject(name: str, parent_value: object, value: object, remedy: str) -> IsofmError:
        parameter = format_parameter("init", init)
        return IsofmError(f"{parameter} has the {name} {parent_value}, and this run has {value}. {remedy}")

    net, parent_net, schema = metadata.architecture, parent.architecture, metadata.data
    if parent_net.convention is not None:
        raise IsofmError(
            f"{format_parameter('init', init)} was distilled from a pipeline or a module, which `train` "
            f"cannot continue. Give it to `distill` as the model, with {format_parameter('data')}."
        )
    match_data = f"Match the data to it, or leave {format_parameter('init')} out."
    if schema.has_captions != parent.data.has_captions:
        difference = "without captions, and the data has them"
        if parent.data.has_captions:
            difference = "with captions, and the data has none"
        raise IsofmError(f"{format_parameter('init', init)} was trained {difference}. {match_data}")
    adaptable: Any = dict.fromkeys(ADAPTABLE_SCHEMA_FIELDS, True) | {"recording": {"n_action_steps"}}
    for name, value in schema.model_dump(exclude=adaptable).items():
        if value != (parent_value := parent.data.model_dump(exclude=adaptable)[name]):
            remedy = f"Set {format_parameter('layout')} to match it." if name == "kind" else match_data
            raise reject(name.replace("_", " "), ascii(parent_value), ascii(value), remedy)
    for name in ("vae", "text_encoder"):
        frozen = getattr(parent, name), getattr(metadata, name)
        if frozen[0] != frozen[1]:
            sources = (repr(config.source) if config else "none" for config in frozen)
            raise reject(name, next(sources), next(sources), f"Leave {format_parameter(name)} out.")
    if (parent_images := _describe_images(parent)) != (images := _describe_images(metadata)):
        raise reject("condition images", parent_images or "none", images or "none", match_data)
    if schema.numeric_columns != parent.data.numeric_columns:
        columns = map(format_names, (parent.data.numeric_columns, schema.numeric_columns))
        raise reject("columns", next(columns), next(columns), "Give the same columns in the same order.")
    if net.shape != parent_net.shape and not _is_resizable(parent, net.shape):
        raise reject("shape", parent.data.shape, schema.shape, match_data)
    if len({each.model_dump_json(exclude=ADAPTABLE_ARCHITECTURE_FIELDS) for each in (net, parent_net)}) > 1:
        raise reject("network", parent_net.name, net.name, f"Leave {format_parameter('net')} out.")
    if net.family == "custom" and schema.classes != parent.data.classes:
        classes = (format_names(each.classes) or "none" for each in (parent.data, schema))
        remedy = "A module of your own takes labels by index, so give the same classes in the same order."
        raise reject("classes", next(classes), next(classes), remedy)


def transfer_model(model: FlowModel, parent: FlowModel) -> None:
    """Copy the parent's flow and fitted statistics into `model`. Its `fit` calls then continue from them."""
    _copy_matching(model.processor, parent.processor)
    parent_encoders = dict(parent.conditions.items())
    for name, encoder in model.conditions.items():
        if name in parent_encoders and (name != "label" or _shares_clusters(model.metadata, parent.metadata)):
            _copy_matching(encoder, parent_encoders[name])
    _transfer_network(model.net, parent.net, model.metadata, parent.metadata)


def compute_student_offset(
    model: FlowModel, parent: FlowModel | None, times: Sequence[float]
) -> dict[str, Tensor]:
    """What post-training added to the parent's weights, by the names and in the shapes of `model.net`.

    Added to the fine-tuned flow, it gives a student that has both the new data and the parent's
    post-training. It is zero unless the parent has a student for the time grid `times`.
    """
    if parent is None or parent.student is None or parent.metadata.student_times != tuple(times):
        return {name: torch.zeros_like(weight) for name, weight in model.net.named_parameters()}
    flow, student = copy.deepcopy(model.net), copy.deepcopy(model.net)
    _transfer_network(flow, parent.net, model.metadata, parent.metadata)
    _transfer_network(student, parent.student, model.metadata, parent.metadata)
    return {name: (student.get_parameter(name) - weight).detach() for name, weight in flow.named_parameters()}


def _describe_images(metadata: ModelMetadata) -> str:
    """What the weights depend on: the condition images' order, channels, dtype and relative size."""
    net = metadata.architecture
    if not net.condition_images:
        return ""
    sizes = ChannelStack(net).factors if net.stacks_images else [shape[1:] for shape in net.condition_images]
    return ", ".join(
        f"{image.shape[2]}-channel {image.dtype} at scale {size}"
        for image, size in zip(metadata.data.condition_images, sizes, strict=True)
    )


def _is_resizable(parent: ModelMetadata, shape: tuple[int, ...]) -> bool:
    """Whether the parent's weights apply to model-space examples of `shape`."""
    net = parent.architecture
    if net.family in ("mlp", "seq") or len(shape) != len(net.shape) or len(shape) == 1:
        return False
    channel_axis = 0 if len(shape) == 3 else -1
    has_plain_stem = parent.data.is_image and net.family != "custom" and not net.condition_images
    converts_color = has_plain_stem and {shape[0], net.shape[0]} == {1, 3}
    return shape[channel_axis] == net.shape[channel_axis] or converts_color


def _shares_clusters(metadata: ModelMetadata, parent: ModelMetadata) -> bool:
    return len({(each.architecture.clusters, each.data.shape[-1]) for each in (metadata, parent)}) == 1


def _copy_matching(module: nn.Module, parent: nn.Module) -> None:
    """Copy the tensors that have the same name and shape in both. The others keep their values."""
    parent_tensors = parent.state_dict()
    for name, tensor in module.state_dict().items():
        if name in parent_tensors and parent_tensors[name].shape == tensor.shape:
            tensor.copy_(parent_tensors[name])


@torch.no_grad()
def _transfer_network(
    net: Network, parent: Network, metadata: ModelMetadata, parent_metadata: ModelMetadata
) -> None:
    if not net.has_condition_embedding:
        net.load_state_dict(parent.state_dict())
        return
    table, parent_table = (each.get_parameter("embedding.label.weight") for each in (net, parent))
    labels = _match_labels(table, parent_table.to(table), metadata, parent_metadata)
    _copy_matching(net, parent)
    table.copy_(labels)
    if isinstance(net, UNet) and isinstance(parent, UNet):
        _transfer_level(net.body, parent.body)
    if isinstance(net, UNet | DiT) and isinstance(parent, UNet | DiT) and metadata.data.is_image:
        _transfer_color(net, parent)


def _match_labels(
    initial: Tensor, parent_table: Tensor, metadata: ModelMetadata, parent: ModelMetadata
) -> Tensor:
    """Label embeddings: the parent's row for a class of the same name, else one near its null row."""
    net, parent_net = metadata.architecture, parent.architecture
    has_same_clusters = _shares_clusters(metadata, parent) or not (net.clusters or parent_net.clusters)
    if has_same_clusters and (net.clusters or metadata.data.classes == parent.data.classes):
        return parent_table
    count, parent_count = net.clusters or net.classes, parent_net.clusters or parent_net.classes
    has_null_row = parent.supports_guidance or not parent_count
    null = parent_table[parent_count] if has_null_row else parent_table[:parent_count].mean(0)
    table = null + initial  # the random part lets the network tell new labels apart from the start
    table[count] = null
    if not (net.clusters or parent_net.clusters):
        counts = parent.data.class_counts
        trained = {name: index for index, name in enumerate(parent.data.classes) if counts[index]}
        for index, name in enumerate(metadata.data.classes):
            if name in trained:
                table[index] = parent_table[trained[name]]
    return table


def _transfer_level(level: Level | MidBlock, parent: Level | MidBlock) -> None:
    """A resolution sets the number of levels, so the blocks are matched from the outermost level inwards."""
    for block, parent_block in zip(_list_blocks(level), _list_blocks(parent), strict=False):
        _copy_matching(block, parent_block)
        if block.attention is not None and parent_block.attention is None:
            init_zero(block.attention.out)
    if isinstance(level, Level) and isinstance(parent, Level):
        _transfer_level(level.inner, parent.inner)
    elif isinstance(level, Level):
        init_zero(level.upsample)  # the new inner levels contribute nothing at first
    elif isinstance(parent, MidBlock):
        grid = parent.position.permute(2, 0, 1)[None]
        resized = F.interpolate(grid, level.position.shape[:2], mode="bilinear")
        level.position.copy_(resized[0].permute(1, 2, 0))


def _list_blocks(level: Level | MidBlock) -> list[Block]:
    blocks = level.blocks if isinstance(level, MidBlock) else [*level.down_blocks, *level.up_blocks]
    return [block for block in blocks if isinstance(block, Block)]


def _transfer_color(net: UNet | DiT, parent: UNet | DiT) -> None:
    """Between grayscale and color, the first and last layers treat all channels as their mean."""
    for name, axis in {"stem.weight": 1, "head.weight": 0, "head.bias": 0}.items():
        weight, parent_weight = net.get_parameter(name), parent.get_parameter(name)
        if weight.shape != parent_weight.shape:
            channels = weight.shape[axis] // net.patch**2
            mean = parent_weight.unflatten(axis, (net.patch**2, -1)).mean(axis + 1)
            # Noise is independent across channels, so this gain keeps its variance after the stem.
            gain = (parent_weight.shape[axis] / weight.shape[axis]) ** 0.5 if axis else 1
            weight.copy_(gain * mean.repeat_interleave(channels, axis))
