"""`isofm.distill` on tiny pipelines, runs and modules."""

import json
import shutil
import signal

import diffusers
import numpy as np
import onnxruntime
import pytest
import torch
from huggingface_hub import ModelCard
from tiny_pipelines import create_sd, create_sd3, create_vae
from torch import nn
from torch.testing import assert_close

import isofm
from isofm.cli import main
from isofm.flow.diffusion import get_convention
from isofm.model.pipelines import read_pipeline
from isofm.utils import pretrained

PROMPTS = ["red square", "blue circle"]
WORDS = " ".join(PROMPTS).split()
BRIEF = {"updates": 2, "batch_size": 2, "device": "cpu", "precision": "float32"}
OFFLINE = {"post_training_loss": "frechet-offline"}


def create_ddpm(out_channels=1, scheduler=None, **options):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
    unet = diffusers.UNet2DModel(
        8, 1, out_channels, block_out_channels=[8], norm_num_groups=4, **blocks, **options
    )
    return diffusers.DDPMPipeline(unet, scheduler or diffusers.DDPMScheduler())


def create_dit():
    transformer = diffusers.DiTTransformer2DModel(2, 8, out_channels=8, num_layers=1, sample_size=8)
    scheduler = diffusers.DDIMScheduler(clip_sample=False, timestep_spacing="trailing")
    pipeline = diffusers.DiTPipeline(transformer, create_vae(), scheduler)
    pipeline.register_to_config(id2label={0: "tench", 1: "goldfish"})
    return pipeline


FACTORIES = {
    "ddpm": create_ddpm,
    "variance": lambda: create_ddpm(2, diffusers.DDPMScheduler(variance_type="learned_range")),
    "dit": create_dit,
    "sd": lambda: create_sd(WORDS),
    "sd3": lambda: create_sd3(WORDS),
}


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    directory = tmp_path_factory.mktemp("teachers")
    torch.manual_seed(0)
    for name, create in FACTORIES.items():
        create().save_pretrained(directory / name)
    return directory


def get_arguments(name):
    """The same two conditions, as keywords of `Generator.sample` and of the pipeline."""
    if name == "dit":
        return {"label": ["tench", "goldfish"]}, {"class_labels": [0, 1]}
    return ({"prompt": PROMPTS}, {"prompt": PROMPTS}) if name.startswith("sd") else ({}, {"batch_size": 2})


def sample_pipeline(pipeline, shape, **arguments):
    """The pipeline's images in 0..255, and the noise that it drew."""
    images = pipeline(generator=torch.Generator().manual_seed(1), output_type="np", **arguments).images
    return 255 * images, torch.randn(2, *shape, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("name", ["dit", "sd", "sd3"])
def test_the_converted_teacher_gives_the_pipelines_own_samples(teachers, name):
    generator, (ours, theirs) = isofm.Generator(read_pipeline(teachers / name), "cpu"), get_arguments(name)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(teachers / name)
    expected, noise = sample_pipeline(pipeline, (4, 8, 8), num_inference_steps=4, **theirs)

    if name == "sd3":
        times = (1 - pipeline.scheduler.sigmas).tolist()
    else:
        times = [*get_convention(pipeline.scheduler).get_times()[pipeline.scheduler.timesteps].tolist(), 1]
    velocity, start = (
        generator.velocity(generator.metadata.teacher_guidance),
        generator.net.scale_noise(noise, times[0]),
    )
    latents = isofm.sample(velocity, start, times=times, condition=generator.inputs(2, **ours)[1])
    np.testing.assert_allclose(generator.model.processor.decode(latents), expected, atol=0.5 + 255e-3)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ddpm", OFFLINE | {"steps": 3}),
        ("variance", OFFLINE | {"lora": 2}),
        ("dit", {"gradient_checkpointing": True}),
        ("sd", {"lora": 2, "prompts": PROMPTS, "precision": "bfloat16"}),
        ("sd3", {"lora": 2, "prompts": PROMPTS, "steps": 2}),
    ],
)
def test_the_saved_pipeline_gives_the_students_samples(teachers, tmp_path, name, settings):
    isofm.distill(teachers / name, out=tmp_path / "run", learning_rate=0.3, **BRIEF | settings)
    generator, (ours, theirs) = isofm.load(tmp_path / "run", device="cpu"), get_arguments(name)
    generator.bfloat16 = False
    main(["export", str(tmp_path / "run"), "--format", "diffusers", "--out", str(tmp_path / "pipeline")])

    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "pipeline")
    theirs |= {"num_inference_steps": generator.nfe()} | ({"guidance_scale": 1} if ours else {})
    expected, noise = sample_pipeline(pipeline, generator.model.processor.model_shape, **theirs)
    np.testing.assert_allclose(generator.sample(2, noise=noise, **ours), expected, atol=0.6)
    teacher, student = (net.state_dict() for net in (generator.net, generator.model.student))
    assert any(not torch.equal(teacher[key], student[key]) for key in teacher)


def test_a_lora_shares_the_frozen_weights_and_saves_only_the_adapter(teachers, tmp_path):
    model = isofm.distill(teachers / "sd", prompts=PROMPTS, lora=2, **BRIEF).model
    pairs = zip(model.net.named_parameters(), model.student.parameters(), strict=True)
    assert all((teacher is student) != ("lora_" in name) for (name, teacher), student in pairs)
    assert all("lora_" in name for name in model.state_dict() if name.startswith(("net.", "student.")))


@pytest.mark.parametrize(("name", "settings"), [("ddpm", OFFLINE), ("sd", {"lora": 2, "prompts": PROMPTS})])
def test_an_interrupted_distillation_resumes_exactly(teachers, run, other_run, patch_updates, name, settings):
    def distill(out):
        isofm.distill(teachers / name, out=out.path, **BRIEF | settings | {"updates": 3})

    distill(other_run)
    patch_updates([1], lambda step: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        distill(run)
    distill(run)
    assert run.read_model_bytes() == other_run.read_model_bytes()


def test_a_run_on_data_scores_reports_exports_and_loads_from_the_hub(teachers, tmp_path, monkeypatch):
    data, run, shared = (str(tmp_path / name) for name in ("data.npz", "run", "shared"))
    images = np.random.default_rng(0).integers(256, size=(16, 12, 12), dtype=np.uint8)
    np.savez(data, images=images, labels=np.arange(16) % 2)
    shutil.copytree(teachers / "ddpm", tmp_path / "teacher")
    flags = ["--updates", "2", "--batch-size", "8", "--post-training-loss", "frechet-offline"]
    main(["distill", str(tmp_path / "teacher"), "--data", data, "--out", run, *flags])
    shutil.rmtree(tmp_path / "teacher")  # the run is self-contained
    main(["export", run, "--format", "hub", "--data", data, "-n", "8", "--out", shared])
    main(["export", run, "--out", str(tmp_path / "model.onnx")])
    main(["report", run, "--data", data, "-n", "8", "--out", str(tmp_path / "report.html")])

    (score,) = isofm.evaluate(run, data, n=8)
    assert f"| {score.values['fd']:.4g} |" in ModelCard.load(tmp_path / "shared" / "README.md").text
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file, revision: f"{shared}/{file}")
    generator, noise = isofm.load("someone/model"), torch.randn(3, 1, 8, 8).numpy()
    generator.bfloat16 = False
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"noise": noise})
    np.testing.assert_allclose(exported, generator.sample(3, noise=noise), atol=1)


def test_a_float16_pipeline_is_saved_as_one_that_samples(tmp_path):
    create_sd(WORDS).to(torch.float16).save_pretrained(tmp_path / "teacher")
    generator = isofm.distill(tmp_path / "teacher", prompts=PROMPTS, **BRIEF | {"updates": 1})
    generator.save_pretrained(tmp_path / "pipeline", diffusers=True)
    generator.bfloat16, pipeline = False, diffusers.DiffusionPipeline.from_pretrained(tmp_path / "pipeline")
    options = {"prompt": PROMPTS, "num_inference_steps": 1, "guidance_scale": 1}
    expected, noise = sample_pipeline(pipeline, (4, 8, 8), **options)
    np.testing.assert_allclose(generator.sample(2, noise=noise, prompt=PROMPTS), expected, atol=0.6)


def test_unnamed_classes_match_by_index_and_the_model_card_samples_them(tmp_path):
    create_ddpm(num_class_embeds=2).save_pretrained(tmp_path / "teacher")
    images = np.random.default_rng(0).integers(256, size=(8, 8, 8), dtype=np.uint8)
    data = {"images": images, "labels": np.arange(8) // 6, "classes": ["shirt", "boot"]}
    generator = isofm.distill(tmp_path / "teacher", data, steps=2, **BRIEF, **OFFLINE)
    assert generator.schema.class_counts == (6, 2)

    generator.save_pretrained(tmp_path / "pipeline", diffusers=True)
    usage = ModelCard.load(tmp_path / "pipeline" / "README.md").text.split("```")[1].removeprefix("python")
    noise = torch.randn(1, 1, 8, 8)
    variables = {"name": tmp_path / "pipeline", "noise": noise}
    exec(usage.replace("torch.randn(1, *(1, 8, 8))", "noise"), variables)
    generator.bfloat16, expected = False, generator.model.processor.decode(variables["images"])
    np.testing.assert_allclose(generator.sample(1, noise=noise, label=0), expected.float(), atol=1)


def test_moving_one_lora_model_leaves_the_others(teachers):
    first, second = (read_pipeline(teachers / "ddpm", lora_rank=2) for _ in range(2))
    first.net.double()
    assert {weight.dtype for weight in second.net.parameters()} == {torch.float32}


def test_a_text_run_is_fine_tuned_on_grayscale_data_and_reports(teachers, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(4, 16, 16), dtype=np.uint8)
    data = {"images": images, "captions": PROMPTS * 2}
    isofm.distill(teachers / "sd3", data, out=tmp_path / "run", **BRIEF)
    path = isofm.report(tmp_path / "run", tmp_path / "report.html", data=data, steps=[1], n=4)
    assert "post-trained for 1 step" in path.read_text()


def test_a_changed_teacher_is_detected(teachers, tmp_path):
    create_ddpm().save_pretrained(tmp_path / "teacher")
    isofm.distill(tmp_path / "teacher", out=tmp_path / "run", lora=2, **BRIEF, **OFFLINE)
    source = pretrained.Pretrained.resolve(tmp_path / "teacher", "model_index.json")
    create_ddpm().save_pretrained(tmp_path / "teacher")
    with pytest.raises(isofm.IsofmError, match="teacher or the data has changed"):
        isofm.distill(tmp_path / "teacher", out=tmp_path / "run")
    with pytest.raises(isofm.IsofmError, match="missing or have changed"):
        source.load(diffusers.DiffusionPipeline)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"_class_name": "StableDiffusionControlNetPipeline"}, "StableDiffusionControlNetPipeline"),
        ({"_class_name": "WanPipeline"}, "WanPipeline"),
        ({"_class_name": ["pipeline", "Mine"]}, "cannot be converted"),
        ({"unet": ["my_unet", "MyUNet"]}, "custom code 'my_unet'"),
        ({"scheduler": ["diffusers", "NewScheduler"]}, "NewScheduler"),
        ({"scheduler": ["diffusers", "ScoreSdeVeScheduler"]}, "ScoreSdeVeScheduler"),
    ],
)
def test_other_pipelines_are_refused_by_name_before_anything_is_written(teachers, tmp_path, changes, message):
    index = shutil.copytree(teachers / "ddpm", tmp_path / "teacher") / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | changes))
    with pytest.raises(isofm.IsofmError, match=message):
        isofm.distill(index.parent, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_pickled_weights_are_refused(teachers, tmp_path):
    directory = shutil.copytree(teachers / "ddpm", tmp_path / "teacher")
    (directory / "unet" / "diffusion_pytorch_model.safetensors").unlink()
    torch.save(create_ddpm().unet.state_dict(), directory / "unet" / "diffusion_pytorch_model.bin")
    with pytest.raises(isofm.IsofmError, match="safetensors"):
        isofm.distill(directory, **BRIEF)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("sd", {}, "Give `prompts`"),
        ("sd", {"prompts": [" "]}, "holds no prompt"),
        ("sd", {"data": np.zeros((4, 16, 16, 3), np.uint8)}, "needs captions"),
        ("dit", {"data": np.zeros((4, 16, 16, 3), np.uint8)}, "needs labels"),
        ("ddpm", {"prompts": PROMPTS}, "takes no prompt"),
        ("ddpm", {"guidance": 2} | OFFLINE, "Guidance 2 needs"),
        ("ddpm", {"eval_count": 1}, "`eval_count` needs `data`"),
        ("ddpm", {"recipe": "iso"}, "`train` only"),
    ],
)
def test_invalid_arguments_are_named(teachers, name, arguments, message):
    with pytest.raises(isofm.IsofmError, match=message):
        isofm.distill(teachers / name, **BRIEF, **arguments)


class GaussianDenoiser(nn.Module):
    """The exact noise predictor for N(2, 0.5^2), plus a trainable correction that starts at zero."""

    SCHEDULE = isofm.NoiseSchedule.from_betas(torch.linspace(1e-4, 0.02, 1000))

    def __init__(self):
        super().__init__()
        self.correction = nn.Linear(2, 2)
        nn.init.zeros_(self.correction.weight), nn.init.zeros_(self.correction.bias)

    def forward(self, x, timesteps):
        level = torch.tensor(self.SCHEDULE.alphas_cumprod)[timesteps, None]
        return (1 - level).sqrt() * (x - 2 * level.sqrt()) / (1 - 0.75 * level) + self.correction(x)


def test_a_module_is_distilled_in_its_own_units_and_left_unchanged(tmp_path):
    module, settings = GaussianDenoiser(), {"updates": 150, "learning_rate": 0.03}
    isofm.distill(module, convention=module.SCHEDULE, shape=(2,), out=tmp_path / "run", **settings)
    generator = isofm.load(tmp_path / "run", net=GaussianDenoiser())
    for steps in (1, 32):
        samples = torch.tensor(generator.sample(4000, steps=steps, seed=0))
        assert_close(torch.stack([samples.mean(), samples.std()]), torch.tensor([2, 0.5]), rtol=0, atol=0.04)
    assert not module.correction.weight.any()


def test_a_plain_flow_run_is_distilled_to_one_step(tmp_path):
    labels = np.arange(2000) % 2
    data = {"data": np.random.default_rng(0).normal(10 * labels, 2)[:, None], "labels": labels}
    isofm.train(data, tmp_path / "flow", recipe="fm", times="wide", net="mlp-tiny", updates=250)
    generator = isofm.distill(tmp_path / "flow", updates=150)
    samples = generator.sample(2000, label=1, seed=0)
    assert generator.nfe() == 1 and abs(samples.mean() - 10) < 0.3 and abs(samples.std() - 2) < 0.3
