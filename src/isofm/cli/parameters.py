"""The flags that several commands share, and the spelling of a parameter as a flag."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict, get_args, get_origin

from cyclopts import Parameter, Token

from isofm.training.config import (
    DISTILLATION_SETTINGS,
    PRETRAINING_SETTINGS,
    UNLISTED_CHOICES,
    Config,
    load_config,
)
from isofm.utils.errors import IsofmError


def format_flag(name: str, value: object = None) -> str:
    """A parameter as it is typed in a shell: `--batch-size`, `--steps 1 2`, `--no-flips`, `-n 4`."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    values = () if value is None else value if isinstance(value, tuple | list) else (value,)
    return shlex.join([f"-{flag}" if len(flag) == 1 else f"--{flag}", *map(str, values)])


def validate_settings(settings: dict[str, Any] | None) -> dict[str, Any]:
    """The `Settings` flags that were given, converted to their types. It runs before torch is imported."""
    return load_config(**settings or {}).get_explicit()


def _create_settings_type(*excluded: str) -> Any:
    """A `TypedDict` with a flag for each field of `Config` that is not `excluded`.

    Values stay strings for `Config` to validate. A dict holds only the flags that were given, so the rest
    keep the file's or the recipe's value.
    """
    flags: dict[str, Any] = {}
    for name, field in Config.model_fields.items():
        if name in excluded:
            continue
        options = (field.annotation, *get_args(field.annotation))
        types = {get_origin(option) or option for option in options}
        flag_type = bool if bool in types else list[str] if tuple in types else str
        literals = (
            value for option in options if get_origin(option) is Literal for value in get_args(option)
        )
        choices = [value for value in literals if value not in UNLISTED_CHOICES]
        help_text = f"{field.description}" + (f" [names: {', '.join(choices)}]" if len(choices) > 1 else "")
        if field.default is not None and flag_type is str:
            help_text += f" [default: {field.default}]"
        syntax = (
            Parameter(negative=format_flag(name, False)) if flag_type is bool else Parameter(metavar="VALUE")
        )
        flags[name] = Annotated[flag_type, Parameter(help=help_text), syntax]
    return TypedDict("Settings", flags, total=False)  # type: ignore[operator]


def _parse_integers(hint: Any, tokens: Sequence[Token]) -> int | tuple[int, ...]:
    """Reject fractions, where the conversion in cyclopts would round 3.7 to 4."""
    try:
        numbers = tuple(int(token.value) for token in tokens)
    except ValueError:
        received = " ".join(token.value for token in tokens)
        raise IsofmError(f"expected an integer, got {received!r}.") from None
    return numbers if get_origin(hint) is tuple else numbers[0]


STRICT_INTEGER = Parameter(converter=_parse_integers)

if TYPE_CHECKING:
    Settings = dict[str, Any] | None
    SettingsWithoutSteps = dict[str, Any] | None
    DistillationSettings = dict[str, Any] | None
else:
    _AS_FLAGS = Parameter(name="*", group="Settings")
    Settings = Annotated[_create_settings_type(*DISTILLATION_SETTINGS) | None, _AS_FLAGS]
    SettingsWithoutSteps = Annotated[_create_settings_type("steps", *DISTILLATION_SETTINGS) | None, _AS_FLAGS]
    DistillationSettings = Annotated[_create_settings_type(*PRETRAINING_SETTINGS) | None, _AS_FLAGS]

Data = Annotated[str, Parameter(help="cifar10, fashion-mnist, digits, a 2-D toy, a directory or a file.")]
Run = Annotated[Path, Parameter(help="A run directory, its model.safetensors, or a Hub ID.")]
ConfigFile = Annotated[Path | None, Parameter(help="A TOML file of settings. Flags override it.")]
Steps = Annotated[int | None, STRICT_INTEGER, Parameter(help="Solver steps. By default, as post-trained.")]
StepCounts = Annotated[tuple[int, ...], STRICT_INTEGER, Parameter(help="The solver step counts to score.")]
Guidance = Annotated[float, Parameter(help="Guidance while sampling. 1 is none; others double the cost.")]
Solver = Annotated[
    str | None, Parameter(help="euler, adams-bashforth, midpoint or heun. By default, what suits the model.")
]
Features = Annotated[str | None, Parameter(help="For images: inception (FID), dinov2, random or pixels.")]
Samples = Annotated[
    int | None, STRICT_INTEGER, Parameter(name="-n", help="The number of samples for each score.")
]
Seed = Annotated[int, STRICT_INTEGER, Parameter(help="Determines the noise.")]
BatchSize = Annotated[
    int | None, STRICT_INTEGER, Parameter(help="Samples per batch. By default, a size that suits the device.")
]
Device = Annotated[str | None, Parameter(help="cpu, cuda or mps. By default, the best available.")]
