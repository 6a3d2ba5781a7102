"""Resolving a new run's config: the user's settings over the defaults that suit the data and the device."""

import math
import shutil
from typing import Any

import torch

from isofm.conditions.state import get_vector_size
from isofm.data import Dataset, Schema
from isofm.flow.penalty import check_penalty_settings
from isofm.model.metadata import ModelMetadata
from isofm.nets import Architecture, get_network_class
from isofm.nets.backbones import MODEL_ID, load_backbone
from isofm.objectives.feature_matching import supports_pretrained_features
from isofm.processors import DataProcessor, create_processor
from isofm.training.config import DISTILLATION_SETTINGS, Config, load_config, merge_configs, reject_settings
from isofm.training.frozen import FrozenModels
from isofm.training.policy_defaults import check_policy_network, get_policy_defaults
from isofm.training.recipes import PRESETS, RECIPES
from isofm.training.transfer import get_parent_network_name
from isofm.utils.devices import select_device, supports_bfloat16
from isofm.utils.errors import IsofmError, format_parameter, log

DEFAULT_MINUTES = 10
IMAGE_KINDS = ("image", "field")
IMAGE_POST_TRAINING, TABLE_POST_TRAINING = 0.6, 0.75
# From a barely trained flow, the pretrained features collapse the student's samples; random ones do not.
MIN_PRETRAINED_FEATURES_MINUTES = 4
MIN_MOMENT_ROWS, MAX_MOMENT_WIDTH = 5000, 512
MAX_CLUSTERS, ROWS_PER_CLUSTER, MIN_ROWS_PER_CLUSTER = 64, 200, 10


def resolve_config(
    requested: Config, data: Dataset, source: str | None, parent: ModelMetadata | None, frozen: FrozenModels
) -> Config:
    """Merge the data's defaults, the recipe, the preset and `requested`. `parent` is the model of `init`."""
    explicit = merge_configs(
        {"minutes": DEFAULT_MINUTES},
        RECIPES[requested.recipe],
        PRESETS[requested.preset],
        requested.get_explicit(),
    )
    draft, schema, device = load_config(**explicit), data.schema, select_device(requested.device)
    processor = create_processor(schema, frozen.vae)
    defaults: dict[str, Any] = {
        "batch_size": choose_batch_size(processor, device),
        "flips": source == "cifar10" and processor.is_pixel_space,
    }
    if schema.recording:
        defaults |= get_policy_defaults(schema)
    minutes = _estimate_minutes(
        draft, len(data), draft.batch_size or defaults["batch_size"], processor, device
    )
    net = _choose_network(processor, device, minutes)
    net = get_parent_network_name(parent.architecture, processor.model_shape) if parent else net
    net = net if draft.net == "auto" else draft.net
    network = get_network_class(net)

    defaults["compile"] = not network.is_stochastic and _should_compile(device, minutes)
    if draft.optimizer == "adamw":
        defaults["learning_rate"] = 1e-3
    is_short = minutes * _get_device_speed(device) < MIN_PRETRAINED_FEATURES_MINUTES
    if parent and not set(schema.classes) <= set(parent.data.classes):
        # New classes need the full learning rate and, in a short run, more updates.
        defaults["batch_size"] //= 2 if is_short and processor.is_pixel_space else 1
    elif parent or network.is_pretrained:
        defaults["learning_rate"] = 2e-4 if draft.optimizer == "adamw" else 3e-3
    if not network.has_condition_embedding:
        defaults["label_dropout"] = 0
    if schema.kind in IMAGE_KINDS:
        defaults["post_training"] = IMAGE_POST_TRAINING
    elif network.supports_imputation:  # its likelihood term assumes independent noise
        defaults |= {"coupling": "independent", "post_training": TABLE_POST_TRAINING}
    elif draft.post_training:
        defaults["times"] = "wide"
    if _supports_clusters(net, schema) and len(data) >= 2 * ROWS_PER_CLUSTER:
        defaults["clusters"] = min(MAX_CLUSTERS, len(data) // ROWS_PER_CLUSTER)

    resolved: dict[str, Any] = {"net": net}
    if parent and "clusters" not in requested.get_explicit():
        clusters = parent.architecture.clusters
        has_enough_rows = len(data) >= MIN_ROWS_PER_CLUSTER * clusters
        resolved["clusters"] = clusters if _supports_clusters(net, schema) and has_enough_rows else 0
    elif draft.clusters > len(data) / MIN_ROWS_PER_CLUSTER:
        raise IsofmError(
            f"{format_parameter('clusters', draft.clusters)} is too many for {len(data):,} examples: the "
            f"model would memorize them. Allow at least {MIN_ROWS_PER_CLUSTER} examples for each."
        )
    if draft.precision == "auto":
        prefers_bfloat16 = network.prefers_bfloat16 and schema.kind != "field"
        resolved["precision"] = "bfloat16" if supports_bfloat16(device) and prefers_bfloat16 else "float32"
    if draft.post_training:
        has_weak_flow = is_short and not (parent or network.is_pretrained)
        resolved["post_training_loss"] = resolve_post_training_loss(
            draft.post_training_loss, processor, prefer_offline=has_weak_flow
        )
        # A small table's moments are mostly sampling noise, and their cost is quadratic in the width.
        suits_moments = len(data) >= MIN_MOMENT_ROWS and processor.model_shape[0] <= MAX_MOMENT_WIDTH
        if draft.post_training_loss == "auto" and network.supports_imputation and suits_moments:
            resolved["post_training_loss"] = "moments"
    config = load_config(**merge_configs(defaults, explicit, resolved))
    _check_config(config, processor)
    return config


def make_architecture(config: Config, schema: Schema, frozen: FrozenModels) -> Architecture:
    processor = create_processor(schema, frozen.vae)
    architecture = Architecture.named(
        config.net, processor.model_shape, len(schema.classes), get_vector_size(schema), config.flow_map
    )
    images = tuple((image.shape[2] + 1, *image.shape[:2]) for image in schema.condition_images)
    text_size = frozen.text_encoder.size if frozen.text_encoder else 0
    return architecture.model_copy(
        update={"clusters": config.clusters, "text_size": text_size, "condition_images": images}
        | {"category_sizes": processor.category_sizes}
    )


def supports_guidance(config: Config, schema: Schema) -> bool:
    """Whether the model learns the unconditional velocity beside the conditional one."""
    return config.label_dropout > 0 and bool(
        schema.classes or schema.has_continuous_condition or config.clusters
    )


def _check_config(config: Config, processor: DataProcessor) -> None:
    schema = processor.schema
    network = get_network_class(config.net)
    check_policy_network(schema, network)
    check_penalty_settings(config.strength, config.alpha, config.p_iso, config.squared, config.share)
    if config.clusters and not _supports_clusters(config.net, schema):
        raise IsofmError(
            f"{format_parameter('clusters')} needs a built-in network, and images without labels or a "
            f"condition. Leave it out, or pass {format_parameter('unconditional', True)}."
        )
    reject_settings(config, DISTILLATION_SETTINGS, "distill")
    if config.post_training == 1 and not (config.init or network.is_pretrained):
        raise IsofmError(
            f"{format_parameter('post_training', 1)} leaves no budget to learn the flow. Lower it."
        )
    if config.steps != 1 and not config.post_training:
        raise IsofmError(
            f"{format_parameter('steps', config.steps)} is the step count to post-train for, and this run "
            "has no post-training. Use the recipe fast, or leave it out."
        )
    if config.flips and (config.vae or not schema.is_spatial):
        received = "latents" if config.vae else f"{schema.kind} data"
        raise IsofmError(f"{format_parameter('flips')} needs images, got {received}. Leave it out.")
    if config.learned_guidance > 1 and not supports_guidance(config, schema):
        raise IsofmError(
            f"{format_parameter('learned_guidance')} needs labels, clusters or a condition, and "
            f"{format_parameter('label_dropout')} above 0."
        )
    if config.share < 1 and network.is_stochastic:
        raise IsofmError(
            f"{format_parameter('share')} below 1 needs a built-in network, which has no dropout."
        )
    if config.flow_map and not network.has_condition_embedding:
        raise IsofmError(
            "A flow map needs a built-in network. For your own module, use the recipe fast or iso."
        )


def _supports_clusters(net: str, schema: Schema) -> bool:
    is_unconditional = len(schema.classes) < 2 and not schema.has_continuous_condition
    return get_network_class(net).has_condition_embedding and schema.kind in IMAGE_KINDS and is_unconditional


def resolve_post_training_loss(
    requested: str, processor: DataProcessor, *, prefer_offline: bool = False
) -> str:
    """The loss to use. The pretrained network is loaded now, so that a failure precedes any training."""
    supports_frechet = processor.schema.kind in IMAGE_KINDS
    if requested.startswith("frechet") and not supports_frechet:
        raise IsofmError(
            f"{format_parameter('post_training_loss', requested)} needs images or fields. "
            f"Use {format_parameter('post_training_loss', 'endpoint')}."
        )
    if requested == "moments" and not processor.schema.table:
        raise IsofmError(f"{format_parameter('post_training_loss', requested)} needs a table. Leave it out.")
    if requested == "auto" and not supports_frechet:
        return "endpoint"
    supports_pretrained = supports_pretrained_features(processor)
    if requested == "auto" and (prefer_offline or not supports_pretrained):
        return "frechet-offline"
    if requested not in ("auto", "frechet") or not supports_pretrained:
        return requested
    try:
        load_backbone(pretrained=True)
    except OSError as error:
        cause = f"Could not download {MODEL_ID} from the Hugging Face Hub"
        offline = format_parameter("post_training_loss", "frechet-offline")
        if requested == "frechet":
            raise IsofmError(f"{cause}. Check the connection, or start a run with {offline}.") from error
        log.warning("%s, so this run uses %s, which gives less realistic images.", cause, offline)
        return "frechet-offline"
    return "frechet"


def choose_batch_size(processor: DataProcessor, device: torch.device) -> int:
    values = math.prod(processor.model_shape)
    if processor.schema.table:
        return 512
    if values <= 256 and processor.schema.kind not in IMAGE_KINDS:
        return 256
    limit = min(256, 2**22 // values) if device.type == "cuda" else min(64, 2**19 // values)
    return 1 << max(3, limit.bit_length() - 1)  # a power of two divides among processes and microbatches


def _estimate_minutes(
    config: Config, example_count: int, batch_size: int, processor: DataProcessor, device: torch.device
) -> float:
    """From the settings alone, without timing, so that one command always makes the same choices."""
    if config.minutes is not None:
        return config.minutes
    updates = config.count_updates(example_count, batch_size) or 0
    shape = processor.model_shape
    positions = math.prod(shape[1:] if processor.space == "grid" else shape)
    return updates * batch_size * positions / (7e8 if device.type == "cuda" else 6e7)


def _get_device_speed(device: torch.device) -> int:
    """Approximately, relative to a small CPU."""
    return {"cpu": 1, "cuda": 50}.get(device.type, 5)


def _choose_network(processor: DataProcessor, device: torch.device, minutes: float) -> str:
    cpu_minutes = minutes * _get_device_speed(device)
    values = math.prod(processor.model_shape)
    if processor.schema.table:
        return "tabular-s" if cpu_minutes < 1 else "tabular-m" if cpu_minutes < 30 else "tabular-l"
    if processor.space == "grid":
        limits = {"unet-xs": 1.5, "unet-s": 30, "unet-m": 250}
        return next((name for name, limit in limits.items() if cpu_minutes < limit), "unet-l")
    if processor.space == "sequence" and (values <= 256 or processor.schema.recording):
        return "seq-s" if cpu_minutes < 30 else "seq-m"
    if processor.space == "sequence":
        patch = next((size for size in (1, 2, 4, 8) if processor.model_shape[0] <= 64 * size), 16)
        return f"dit-{'tiny' if cpu_minutes < 30 else 'xs' if cpu_minutes < 500 else 's'}/{patch}"
    return "mlp-s" if values <= 4 else "mlp-m" if values <= 256 else "mlp-l"


def _should_compile(device: torch.device, minutes: float) -> bool:
    has_compiler = any(map(shutil.which, ("g++", "clang++", "cl")))
    # On a CPU it takes about a minute and saves a few percent: the convolutions are the same either way.
    return has_compiler and minutes >= {"cpu": 60, "cuda": 15}.get(device.type, math.inf)
