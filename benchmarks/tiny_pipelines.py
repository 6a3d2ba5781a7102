"""Tiny pipelines in the shapes of Stable Diffusion 1.5 and 3, with untrained weights."""

import diffusers
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

TEXT_WIDTH, MAX_TOKENS = 32, 8


def create_vae() -> diffusers.AutoencoderKL:
    """16 x 16 pixels to 8 x 8 latents."""
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return diffusers.AutoencoderKL(
        block_out_channels=[16, 16],
        norm_num_groups=4,
        mid_block_add_attention=False,
        sample_size=16,
        **blocks,
    )


def create_text_encoder(words: list[str], model_class: type) -> tuple[object, object]:
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[START]", "[END]", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[START] $A [END]", special_tokens=[("[START]", 2), ("[END]", 3)]
    )
    sizes = {"hidden_size": TEXT_WIDTH, "intermediate_size": TEXT_WIDTH, "projection_dim": TEXT_WIDTH}
    tokens = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "max_position_embeddings": MAX_TOKENS}
    config = transformers.CLIPTextConfig(
        vocab_size=len(vocabulary), num_hidden_layers=2, num_attention_heads=2, **sizes, **tokens
    )
    wrapper = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="[PAD]", model_max_length=MAX_TOKENS
    )
    return model_class(config).eval(), wrapper


def create_sd(words: list[str]) -> diffusers.StableDiffusionPipeline:
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=[32, 32],
        layers_per_block=1,
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
        cross_attention_dim=TEXT_WIDTH,
        attention_head_dim=2,
        norm_num_groups=4,
    )
    scheduler = diffusers.DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        clip_sample=False,
        steps_offset=1,
        timestep_spacing="trailing",
    )
    text_encoder, tokenizer = create_text_encoder(words, transformers.CLIPTextModel)
    return diffusers.StableDiffusionPipeline(
        create_vae(), text_encoder, tokenizer, unet, scheduler, None, None, requires_safety_checker=False
    )


def create_sd3(words: list[str]) -> diffusers.StableDiffusion3Pipeline:
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=24,
        num_attention_heads=2,
        joint_attention_dim=2 * TEXT_WIDTH,
        caption_projection_dim=48,
        pooled_projection_dim=2 * TEXT_WIDTH,
        pos_embed_max_size=4,
    )
    vae, scheduler = create_vae(), diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    vae.register_to_config(shift_factor=0.1)
    first, second = (create_text_encoder(words, transformers.CLIPTextModelWithProjection) for _ in range(2))
    sizes = {"d_model": 2 * TEXT_WIDTH, "d_kv": 8, "d_ff": TEXT_WIDTH, "num_layers": 1, "num_heads": 1}
    t5 = transformers.T5EncoderModel(transformers.T5Config(vocab_size=len(first[1]), **sizes)).eval()
    return diffusers.StableDiffusion3Pipeline(transformer, scheduler, vae, *first, *second, t5, first[1])
