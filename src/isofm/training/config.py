"""Every training setting, declared once. Flags, help, TOML keys and Python keywords follow from it.

This module imports neither torch nor NumPy, so that `isofm --help` is instant.
"""

import difflib
import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomlkit
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from isofm.utils.errors import IsofmError, format_parameter
from isofm.utils.files import read_toml

Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(ge=1)]
PathText = Annotated[
    str, BeforeValidator(lambda given: os.fspath(given) if isinstance(given, Path) else given)
]

BUDGETS = ("minutes", "updates", "epochs")
UNLISTED_CHOICES = {"hybrid", "format-1"}
"""Accepted, since saved runs may contain them, but not offered in help or in errors."""
READER_SETTINGS = {
    "resolution", "layout", "condition_images", "label_column", "unconditional", "skip_columns",
    "skip_incomplete", "condition_columns", "column_types",
}  # fmt: skip
DISTILLATION_SETTINGS = {"guidance", "lora", "gradient_checkpointing"}
PRETRAINING_SETTINGS = {
    "recipe", "preset", "net", "init", "vae", "text_encoder", "coupling", "strength", "alpha", "squared",
    "lookahead", "p_iso", "share", "flow_map", "clusters", "learned_guidance", "compile",
}  # fmt: skip
"""These describe a new flow, which a distillation takes from its teacher."""
READER_SETTINGS |= {"n_obs_steps", "horizon", "n_action_steps"}


def define_setting(default: Any, description: str) -> Any:
    return Field(default, description=description)


def _join_items(given: Any) -> Any:
    return [f"{name}={value}" for name, value in given.items()] if isinstance(given, dict) else given


class Config(BaseModel):
    """A setting that is left out is the recipe's, or is chosen to suit the data, device and budget."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True)

    recipe: Literal["fast", "fm", "iso", "map", "hybrid"] = define_setting(
        "fast",
        "fast: flow matching, then post-training. fm: plain flow matching. iso: the paper's penalty. "
        "map: a flow map.",
    )
    preset: Literal["paper", "gpu"] | None = define_setting(
        None, "paper: its network, optimizer and 2,500 epochs. gpu: ten minutes on one large GPU."
    )

    minutes: Positive | None = define_setting(
        None, "The wall time of the whole command. 10 if no budget is given."
    )
    updates: Count | None = define_setting(None, "Train for this many updates.")
    epochs: Positive | None = define_setting(None, "Train for this many passes over the data.")

    steps: Annotated[int, Field(ge=1, le=8)] = define_setting(1, "The step count to post-train for.")
    post_training: Annotated[float, Field(ge=0, le=1)] = define_setting(
        0.5, "The fraction of the budget for post-training; 0.6 for images, 0.75 for tables. 0 is none."
    )
    post_training_loss: Literal["auto", "frechet", "frechet-offline", "endpoint", "moments", "dmd"] = (
        define_setting(
            "auto",
            "frechet: match the data in a pretrained network's features, for images. frechet-offline: the "
            "same in a random network's. endpoint: match the flow's samples, for other data. moments: also "
            "match pairs of columns, for tables from 5,000 rows. dmd: match the flow's "
            "distribution, for distilling latent and text models.",
        )
    )

    guidance: Annotated[float, Field(ge=1)] | None = define_setting(
        None, "The teacher's guidance scale, which is distilled in. By default, its pipeline's."
    )
    lora: Annotated[int, Field(ge=0)] = define_setting(
        0, "Train an adapter of this rank; 0 trains every weight."
    )
    gradient_checkpointing: bool | None = define_setting(
        None, "Recompute activations to save memory. By default, above 200 million parameters."
    )

    resolution: str | Count | None = define_setting(None, "Read images at N or HxW pixels.")
    layout: Literal["auto", "image", "segmentation", "sequence", "array", "format-1"] = define_setting(
        "auto", "What an array's example is. By default, its shape and values decide."
    )
    condition_images: Annotated[
        tuple[PathText, ...],
        BeforeValidator(lambda given: [given] if isinstance(given, str | Path) else given),
    ] = define_setting((), "Directories of images that pair with the examples by file name.")
    vae: PathText | None = define_setting(
        None, "Train in the latent space of this diffusers VAE, such as stabilityai/sd-vae-ft-mse."
    )
    text_encoder: PathText = define_setting(
        "sentence-transformers/all-MiniLM-L6-v2", "The frozen transformers model that embeds captions."
    )
    label_column: str | None = define_setting(None, "The table's class column.")
    unconditional: bool = define_setting(False, "Ignore the labels.")
    skip_columns: tuple[str, ...] = define_setting((), "Table columns to skip.")
    skip_incomplete: bool = define_setting(False, "Skip table rows that have empty cells.")
    condition_columns: tuple[str, ...] = define_setting((), "Numeric table columns that form the condition.")
    column_types: Annotated[tuple[str, ...], BeforeValidator(_join_items)] = define_setting(
        (), "NAME=TYPE for table columns: continuous, integer, category, boolean, datetime or a date format."
    )
    flips: bool = define_setting(False, "Flip half of the images horizontally. On for cifar10.")
    n_obs_steps: Annotated[int, Field(ge=1, le=256)] | None = define_setting(
        None, "The observations that a policy is given. 2 by default."
    )
    horizon: Annotated[int, Field(ge=1, le=1024)] | None = define_setting(
        None, "The actions that a policy predicts. 16 by default."
    )
    n_action_steps: Count | None = define_setting(
        None, "The actions that it executes of those. 4 by default."
    )

    net: str = define_setting(
        "auto",
        "unet, mlp, seq or tabular in the sizes -tiny to -l, or dit-tiny to dit-xl (as in dit-s/2).",
    )
    init: PathText | None = define_setting(
        None, "Fine-tune this run's model. Classes and resolution may differ."
    )

    coupling: Literal["independent", "ot", "pooled"] = define_setting(
        "pooled",
        "How noise is coupled with data. ot: optimal transport over each batch, labels ignored, as in the "
        "paper. pooled: over many batches at once, within each class.",
    )
    strength: Annotated[float, Field(ge=0)] | Literal["auto"] = define_setting(
        0, "The penalty's weight. The paper's is 4, auto needs no tuning, and 0 turns it off."
    )
    alpha: Annotated[float, Field(ge=0)] = define_setting(2, "How fast the penalty decays towards the data.")
    squared: bool = define_setting(False, "Use the paper's squared penalty, with a numeric strength.")
    lookahead: Annotated[float, Field(gt=0, le=1)] | Literal["lognormal", "beta"] = define_setting(
        "lognormal", "The penalty's finite-difference step."
    )
    p_iso: Fraction = define_setting(1, "The fraction of the updates that are penalized.")
    share: Annotated[float, Field(gt=0, le=1)] = define_setting(
        1, "The fraction of the rows that are penalized."
    )
    times: Literal["logit-normal", "wide"] = define_setting(
        "logit-normal", "Training times. wide does better at many steps, and worse at one or two."
    )
    flow_map: bool = define_setting(False, "Also learn jumps of any length.")
    clusters: Annotated[int, Field(ge=0, le=1024)] = define_setting(
        0,
        "k-means clusters for unlabeled images; 0 is none. The fast recipe has one per 200, up to 64.",
    )
    learned_guidance: Annotated[float, Field(ge=1, le=10)] = define_setting(
        1, "Guidance to build in; 1 is none."
    )
    label_dropout: Annotated[float, Field(ge=0, lt=1)] = define_setting(
        0.1, "The fraction of the rows that drop their condition, which guidance needs."
    )

    batch_size: Annotated[int, Field(ge=1, le=2**20)] | None = define_setting(
        None, "Over all processes together."
    )
    accumulate: Count = define_setting(1, "Split each batch into this many passes, to save memory.")
    optimizer: Literal["muon", "adamw"] = define_setting(
        "muon", "muon uses Muon for hidden matrices, else AdamW."
    )
    learning_rate: Positive = define_setting(0.01, "At its peak. 0.001 for adamw.")
    schedule: Literal["linear", "cosine"] = define_setting(
        "linear", "linear: warm up, hold, decay to zero. cosine: decay to a tenth, as in the paper."
    )
    weight_decay: Fraction = define_setting(0, "Decoupled weight decay.")
    clip: Positive = define_setting(1, "The largest gradient norm.")
    average: Annotated[float, Field(ge=0, lt=1)] | Literal["auto"] = define_setting(
        "auto", "The EMA decay. auto lengthens it as the run goes on."
    )
    seed: Annotated[int, Field(ge=0, lt=2**63)] = define_setting(0, "Determines every random choice.")

    device: Annotated[str, BeforeValidator(lambda given: str(given))] | None = define_setting(
        None, "cpu, cuda or mps."
    )
    precision: Literal["auto", "bfloat16", "float32"] = define_setting("auto", "Of the network's arithmetic.")
    compile: bool | None = define_setting(
        None, "Pretrain with torch.compile. By default, if the run is long enough to benefit."
    )
    checkpoint_seconds: Positive = define_setting(60, "The time between checkpoints.")
    tensorboard: bool = define_setting(False, "Also log to the run's tensorboard/ directory.")

    eval_count: Annotated[int, Field(ge=0)] = define_setting(
        0, "Score the model this many times while it trains."
    )
    eval_features: str | None = define_setting(
        None, "The features for those scores; random for images by default."
    )
    eval_samples: Annotated[int, Field(ge=2)] = define_setting(2000, "The samples for each of those scores.")
    eval_guidance: tuple[float, ...] = define_setting((1.0,), "The guidance scales for those scores.")

    @model_validator(mode="after")
    def _check_one_budget(self) -> Self:
        given = [name for name in BUDGETS if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"Give one budget, not both {' and '.join(map(format_parameter, given[:2]))}.")
        return self

    def get_explicit(self) -> dict[str, Any]:
        """The settings that were explicit and not left to their defaults."""
        return self.model_dump(exclude_unset=True, exclude_none=True)

    def get_batch_size(self) -> int:
        assert self.batch_size, "a resolved config has one"
        return self.batch_size

    def count_updates(self, example_count: int, batch_size: int) -> int | None:
        """The budget in updates; None for a budget in minutes."""
        return self.updates if self.epochs is None else math.ceil(self.epochs * example_count / batch_size)

    def to_toml(self) -> str:
        return tomlkit.dumps(self.model_dump(exclude_none=True))


RUNTIME_SETTINGS = {"device", "accumulate", "compile", "checkpoint_seconds", "tensorboard"} | {
    name for name in Config.model_fields if name.startswith("eval_")
}
"""These change how a run is executed or monitored, and not what it learns."""


def merge_configs(*layers: dict[str, Any]) -> dict[str, Any]:
    """Each layer's settings over those before it. A budget replaces a budget of any kind."""
    merged: dict[str, Any] = {}
    for layer in layers:
        if layer.keys() & BUDGETS:
            merged = {name: value for name, value in merged.items() if name not in BUDGETS}
        merged |= layer
    return merged


def reject_settings(config: Config, names: set[str], command: str) -> None:
    """Raise if any of `names`, which belong to `command`, differs from its default."""
    for name in sorted(names):
        if getattr(config, name) != Config.model_fields[name].default:
            raise IsofmError(f"{format_parameter(name)} is a setting of `{command}` only. Leave it out.")


def load_config(file: str | Path | None = None, **settings: Any) -> Config:
    """The keyword settings over those of a TOML file. None counts as left out."""
    explicit = {name: value for name, value in settings.items() if value is not None}
    table = {} if file is None else read_toml(Path(file))
    from_file = {name.replace("-", "_"): value for name, value in table.items()}
    try:
        return Config.model_validate(merge_configs(from_file, explicit))
    except ValidationError as error:
        raise IsofmError(format_validation_error(error)) from None


def format_validation_error(error: ValidationError) -> str:
    """The first error, with what its setting allows."""
    first = error.errors()[0]
    if not first["loc"]:
        return first["msg"].removeprefix("Value error, ")
    name = str(first["loc"][0])
    if first["type"] == "extra_forbidden":
        (nearest,) = difflib.get_close_matches(name, Config.model_fields, n=1, cutoff=0)
        return f"There is no setting {name!r}. The nearest is {nearest!r}."
    allowed = _describe_allowed(Config.model_json_schema()["properties"][name])
    return f"{format_parameter(name)} must be {allowed}; got {first['input']!r}."


def _describe_allowed(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(
            _describe_allowed(option) for option in schema["anyOf"] if option.get("type") != "null"
        )
    if "enum" in schema or "const" in schema:
        choices = schema.get("enum") or [schema["const"]]
        return " or ".join(repr(choice) for choice in choices if choice not in UNLISTED_CHOICES)
    kinds = {"integer": "an integer", "number": "a number", "boolean": "true or false", "array": "a list"}
    words = {
        "minimum": "at least",
        "exclusiveMinimum": "above",
        "maximum": "at most",
        "exclusiveMaximum": "below",
    }
    bounds = " and ".join(f"{word} {schema[key]:,}" for key, word in words.items() if key in schema)
    return kinds.get(schema["type"], "text") + (f" that is {bounds}" if bounds else "")
