"""A distilled student as a diffusers pipeline, which needs no isofm."""

from pathlib import Path
from typing import Any

import torch

from isofm.conditions.pipelines import load_pipeline
from isofm.flow.convention import Convention
from isofm.flow.diffusion import PREDICTION_TYPES, NoiseSchedule
from isofm.model.flow_model import FlowModel
from isofm.nets.denoiser import DiffusersDenoiser
from isofm.utils.errors import IsofmError, import_optional

# Neither pixel pipeline passes `class_labels` to its U-Net.
CLASS_CONDITIONAL_USAGE = """import torch

pipeline = diffusers.DiffusionPipeline.from_pretrained(name)
pipeline.scheduler.set_timesteps({steps})
labels, images = torch.tensor([0]), torch.randn(1, *{shape})
with torch.no_grad():
    for timestep in pipeline.scheduler.timesteps:
        prediction = pipeline.unet(images, timestep, labels).sample
        images = pipeline.scheduler.step(prediction, timestep, images).prev_sample  # finally in [-1, 1]"""


def write_pipeline(model: FlowModel, directory: Path) -> str:
    """Save the student with a scheduler that takes exactly its steps. Returns the code that samples it."""
    metadata, times = model.metadata, model.metadata.student_times
    config, convention = metadata.architecture.denoiser, metadata.architecture.convention
    if config is None or convention is None:
        raise IsofmError("Only a model that was distilled from a diffusers pipeline can be saved as one.")
    if model.student is None or times is None:
        raise IsofmError("This run has no student yet. Repeat its command to finish it.")
    diffusers, student = import_optional("diffusers", "diffusers"), model.student.get_submodule("inner")
    assert isinstance(student, DiffusersDenoiser)
    components = {config.component: student.merge(), "scheduler": _create_scheduler(convention, times)}
    if config.component == "unet":
        _remove_learned_variance(components["unet"])
    arguments = f"num_inference_steps={len(times) - 1}"
    if metadata.vae:
        teacher = load_pipeline(config.pipeline)
        options = {key: value for key, value in teacher.config.items() if not key.startswith("_")}
        pipeline = type(teacher)(**options | teacher.components | components)
        arguments = f"{'"a prompt"' if metadata.text_encoder else '[0]'}, {arguments}, guidance_scale=1"
    else:
        is_diffusion = isinstance(convention, NoiseSchedule)
        pipeline = (diffusers.DDIMPipeline if is_diffusion else diffusers.DDPMPipeline)(**components)
    pipeline.save_pretrained(directory)
    if metadata.data.classes and not metadata.vae:
        return CLASS_CONDITIONAL_USAGE.format(steps=len(times) - 1, shape=metadata.architecture.shape)
    return (
        f"pipeline = diffusers.DiffusionPipeline.from_pretrained(name)\nimages = pipeline({arguments}).images"
    )


def _create_scheduler(convention: Convention | NoiseSchedule, times: tuple[float, ...]) -> Any:
    diffusers, steps = import_optional("diffusers", "diffusers"), len(times) - 1
    if isinstance(convention, Convention):
        last_sigma = 1 / steps if steps > 1 else None
        return diffusers.FlowMatchEulerDiscreteScheduler(
            int(convention.time_scale), shift_terminal=last_sigma
        )
    # The schedule is cut at the student's first timestep, where trailing spacing then starts.
    count = int((convention.get_times() >= times[0]).sum())
    levels = torch.tensor((1, *convention.alphas_cumprod[:count]), dtype=torch.float64)
    return diffusers.DDIMScheduler(
        num_train_timesteps=count,
        trained_betas=(1 - levels[1:] / levels[:-1]).tolist(),
        prediction_type={ours: theirs for theirs, ours in PREDICTION_TYPES.items()}[convention.predicts],
        clip_sample=False,
        timestep_spacing="trailing",
        steps_offset=1,  # trailing spacing ignores it, and Stable Diffusion's pipeline warns without it
    )


def _remove_learned_variance(unet: Any) -> None:
    """Pipelines pass a U-Net's whole output to the scheduler, and DDIM takes no variance."""
    channels, head = unet.config.in_channels, unet.conv_out
    head.weight, head.bias = (
        torch.nn.Parameter(tensor[:channels].clone()) for tensor in (head.weight, head.bias)
    )
    unet.register_to_config(out_channels=channels)
