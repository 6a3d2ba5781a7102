"""The hyperparameters that rebuild a network, and the named sizes."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from isofm.flow.convention import Convention
from isofm.flow.diffusion import NoiseSchedule
from isofm.utils.errors import IsofmError, format_parameter
from isofm.utils.pretrained import Pretrained

Family = Literal["dit", "unet", "mlp", "seq", "tabular", "custom", "diffusers"]
CUSTOM: Family = "custom"
"""The name and family of a user's own module."""
DIFFUSERS: Family = "diffusers"
"""The name and family of a pipeline's denoiser."""
Component = Literal["unet", "transformer"]
DenoiserClass = Literal[
    "UNet2DModel", "UNet2DConditionModel", "DiTTransformer2DModel", "SD3Transformer2DModel"
]

# width, depth, heads
SIZES: dict[Family, dict[str, tuple[int, int, int]]] = {
    "dit": {
        "tiny": (96, 4, 3),
        "xs": (192, 6, 3),
        "s": (384, 12, 6),
        "b": (768, 12, 12),
        "l": (1024, 24, 16),
        "xl": (1152, 28, 16),
    },
    "unet": {"tiny": (16, 1, 0), "xs": (32, 1, 0), "s": (48, 1, 0), "m": (64, 2, 0), "l": (128, 3, 4)},
    "mlp": {"tiny": (64, 2, 0), "s": (128, 3, 0), "m": (256, 3, 0), "l": (512, 6, 0)},
    "seq": {"tiny": (64, 2, 0), "s": (128, 3, 0), "m": (256, 4, 0), "l": (512, 6, 0)},
    "tabular": {"tiny": (64, 2, 0), "s": (128, 3, 0), "m": (192, 4, 0), "l": (512, 6, 0)},
}
DIMENSIONS: dict[Family, tuple[int, ...]] = {"dit": (2, 3), "unet": (3,), "seq": (2,), "tabular": (1,)}


class DenoiserConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    pipeline: Pretrained
    component: Component
    class_name: DenoiserClass
    arguments: str
    """The model's diffusers config, as JSON."""
    lora_rank: int = Field(default=0, ge=0)


class Architecture(BaseModel):
    """The sizes are stored beside the name, so a saved model does not depend on the table above."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    family: Family
    shape: tuple[Annotated[int, Field(ge=1)], ...]
    classes: int = Field(default=0, ge=0)
    clusters: int = Field(default=0, ge=0)
    """The number of k-means labels, which the network takes in place of any class."""
    condition_size: int = Field(default=0, ge=0)
    text_size: int = Field(default=0, ge=0)
    condition_images: tuple[tuple[int, int, int], ...] = ()
    """The encoded shape of each, (C, H, W)."""
    category_sizes: tuple[Annotated[int, Field(ge=1)], ...] = ()
    """The lengths of the one-hot vectors with which an example ends."""
    width: int = Field(default=0, ge=0, le=16_384)
    depth: int = Field(default=0, ge=0, le=256)
    heads: int = Field(default=0, ge=0, le=256)
    patch: int = Field(default=1, ge=1, le=64)
    jumps: bool = False
    """Whether the network also takes a jump length, and so is a flow map."""
    convention: Convention | NoiseSchedule | None = None
    """That of a distilled module or denoiser."""
    denoiser: DenoiserConfig | None = None

    @property
    def stacks_images(self) -> bool:
        """Whether condition images are input channels. Otherwise a CNN embeds them."""
        return len(self.shape) == 3 and self.family != "mlp"

    @classmethod
    def named(
        cls, name: str, shape: tuple[int, ...], classes: int = 0, condition_size: int = 0, jumps: bool = False
    ) -> Self:
        """From a name such as `unet-s` or `dit-s/2`, whose last part is the patch size."""
        task = {"shape": shape, "classes": classes, "condition_size": condition_size, "jumps": jumps}
        family = parse_family(name)
        if family not in SIZES:
            return cls.model_validate({"name": name, "family": name, **task})
        size, _, patch_size = name.lower().removeprefix(f"{family}-").partition("/")
        width, depth, heads = SIZES[family][size]
        if len(shape) not in DIMENSIONS.get(family, (len(shape),)):
            raise IsofmError(
                f"{name} does not suit examples of shape {shape}. "
                f"Use an MLP, or leave {format_parameter('net')} out."
            )
        patch = int(patch_size or (2 if len(shape) == 3 and max(shape[1:]) > 8 else 1))
        sizes = {"width": width, "depth": depth, "heads": heads, "patch": patch}
        return cls.model_validate({"name": name.lower(), "family": family, **task, **sizes})


def parse_family(name: str) -> Family:
    """The family of a network name, which must be valid."""
    known = {f"{family}-{size}": family for family in SIZES for size in SIZES[family]}
    base, slash, patch_size = name.lower().partition("/")
    for family in (CUSTOM, DIFFUSERS):
        if name == family:
            return family
    if base not in known or (slash and patch_size not in ("1", "2", "4", "8", "16")):
        raise IsofmError(
            f"There is no network {name!r}. Choose from {', '.join(known)}; "
            "a DiT or U-Net may end in a patch size, as in dit-s/2."
        )
    return known[base]
