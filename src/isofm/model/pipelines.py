"""Reading a diffusers pipeline as a model."""

import inspect
import json
from pathlib import Path
from typing import Any

import torch

from isofm.conditions.pipelines import INDEX_FILE, embed_pipeline_prompts, load_pipeline
from isofm.conditions.text import TextConfig
from isofm.data import Schema
from isofm.flow.diffusion import get_convention
from isofm.model.flow_model import FlowModel
from isofm.model.metadata import ModelMetadata
from isofm.nets import Architecture
from isofm.nets.architecture import DIFFUSERS, Component, DenoiserClass, DenoiserConfig
from isofm.processors import VaeConfig
from isofm.utils.errors import IsofmError, format_names, import_optional
from isofm.utils.pretrained import Pretrained

PIPELINES: dict[str, tuple[Component, DenoiserClass]] = {
    "DDPMPipeline": ("unet", "UNet2DModel"),
    "DDIMPipeline": ("unet", "UNet2DModel"),
    "DiTPipeline": ("transformer", "DiTTransformer2DModel"),
    "StableDiffusionPipeline": ("unet", "UNet2DConditionModel"),
    "StableDiffusion3Pipeline": ("transformer", "SD3Transformer2DModel"),
}
"""The component that denoises, and its class."""
TRUSTED_LIBRARIES = {None, "diffusers", "transformers", "stable_diffusion"}


def read_pipeline(name: str | Path, lora_rank: int = 0) -> FlowModel:
    """The pipeline of a Hub ID or directory. Its `teacher_guidance` is the pipeline's default guidance."""
    source = Pretrained.resolve(name, INDEX_FILE)
    component, class_name = _check_index(source)
    pipeline = load_pipeline(source)
    denoiser, convention = getattr(pipeline, component), get_convention(pipeline.scheduler)
    _check_denoiser(denoiser, class_name, pipeline)

    vae = text = None
    if "vae" in pipeline.components:
        vae = VaeConfig.from_pretrained(source.model_copy(update={"subfolder": "vae"}))
    if "text_encoder" in pipeline.components:
        with torch.no_grad():
            empty_prompt = embed_pipeline_prompts(source, [""], torch.device("cpu"))[0]
        text = TextConfig(source=source, size=len(empty_prompt), is_pipeline=True)
    size, channels = denoiser.config.sample_size, denoiser.config.in_channels
    shape = (channels, size, size) if isinstance(size, int) else (channels, *size)
    scale, channels = (vae.downscale, vae.image_channels) if vae else (1, channels)
    classes = _get_class_names(pipeline, denoiser)
    schema = Schema(
        kind="image",
        shape=(scale * shape[1], scale * shape[2], channels),
        dtype="uint8",
        classes=classes,
        class_counts=(1,) * len(classes),
        numbered_classes=bool(classes),
        has_captions=text is not None,
    )
    arguments = {key: value for key, value in denoiser.config.items() if not key.startswith("_")}
    architecture = Architecture(
        name=DIFFUSERS,
        family=DIFFUSERS,
        shape=shape,
        classes=len(classes),
        convention=convention,
        denoiser=DenoiserConfig(
            pipeline=source,
            component=component,
            class_name=class_name,
            arguments=json.dumps(arguments),
            lora_rank=lora_rank,
        ),
    )
    guidance = inspect.signature(pipeline.__call__).parameters.get("guidance_scale")
    metadata = ModelMetadata(
        architecture=architecture,
        data=schema,
        recipe="fast",
        vae=vae,
        text_encoder=text,
        supports_guidance=guidance is not None,
        teacher_guidance=guidance.default if guidance else 1,
    )
    model = FlowModel(metadata)
    if not lora_rank:
        model.net.get_submodule("inner.module").load_state_dict(denoiser.state_dict())
    if text:
        model.conditions.text.null.copy_(empty_prompt)
    return model


def _check_index(source: Pretrained) -> tuple[Component, DenoiserClass]:
    """Refuse an unsupported pipeline before its weights are downloaded."""
    index = source.read_json(INDEX_FILE)
    name = index.get("_class_name")
    if not isinstance(name, str) or name not in PIPELINES:
        raise IsofmError(
            f"{source.name} is a {name!r}, which cannot be converted. "
            f"The supported pipelines are {format_names(list(PIPELINES))}."
        )
    diffusers = import_optional("diffusers", "diffusers")
    for component, entry in index.items():
        if isinstance(entry, list) and len(entry) == 2 and entry[0] not in TRUSTED_LIBRARIES:
            raise IsofmError(
                f"The {component} of {source.name} needs the custom code {entry[0]!r}, which is never run."
            )
    _, scheduler = index.get("scheduler", (None, None))
    if not hasattr(diffusers, str(scheduler)):
        raise IsofmError(
            f"Cannot convert the scheduler {scheduler} of {source.name}: diffusers does not have it."
        )
    return PIPELINES[name]


def _check_denoiser(denoiser: Any, class_name: str, pipeline: Any) -> None:
    config, name = denoiser.config, type(denoiser).__name__
    if name != class_name:
        raise IsofmError(f"Cannot convert a {type(pipeline).__name__} whose denoiser is a {name}.")
    extra_inputs = ("time_cond_proj_dim", "addition_embed_type", "class_embed_type")
    if unsupported := [f"{key}={config[key]!r}" for key in extra_inputs if config.get(key)]:
        raise IsofmError(f"Cannot convert a {name} with {unsupported[0]}: it takes further inputs.")
    if config.sample_size is None:
        raise IsofmError(f"Cannot convert a {name} with sample_size=None. Set it in its config.json.")
    if config.get("time_embedding_type") == "fourier":
        raise IsofmError(f"Cannot convert a {name} with a Fourier time embedding: it takes a noise level.")
    if config.out_channels not in (None, config.in_channels, 2 * config.in_channels):
        raise IsofmError(
            f"Cannot convert a {name} with {config.in_channels} input channels and {config.out_channels} "
            "output channels, as in inpainting: it takes further inputs."
        )


def _get_class_names(pipeline: Any, denoiser: Any) -> tuple[str, ...]:
    """A name from the pipeline's `labels` for each class, or else its index."""
    count = denoiser.config.get("num_class_embeds") or denoiser.config.get("num_embeds_ada_norm") or 0
    given = {index: name for name, index in reversed(getattr(pipeline, "labels", {}).items())}
    names = [given.get(index, str(index)) for index in range(count)]
    return tuple(name if names.count(name) == 1 else f"{name} ({index})" for index, name in enumerate(names))
