"""The text of labels, numbers and evaluation protocols in reports."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from isofm.metrics.features import STANDARDIZED_FEATURES
from isofm.metrics.score import Score

DISTANCE_TITLES = {"fid": "FID", "fd": "Fréchet distance", "wasserstein": "Wasserstein distance"}
FEATURE_DESCRIPTIONS = {
    "inception": "the standard Inception features",
    "dinov2": "DINOv2 features",
    "random": "the features of a fixed random network",
    "pixels": "pixels",
    STANDARDIZED_FEATURES: "standardized values",
}


def format_number(value: float) -> str:
    """Three significant digits, and never an exponent for a large number."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def format_steps(steps: int) -> str:
    return f"{steps} step" + "s" * (steps != 1)


def format_source_name(source: Any) -> str:
    """The name of a data source without its parent directories, which a shared report must not reveal."""
    return Path(source).resolve().name if isinstance(source, str | Path) else "the given data"


def format_label(recipe: str, settings: Mapping[str, Any]) -> str:
    """The label of a variant, such as "iso, strength=4"."""
    return ", ".join([recipe, *(f"{name}={_format_value(value)}" for name, value in settings.items())])


def _format_value(value: Any) -> str:
    """4.0 as "4". There is no rounding, so distinct values get distinct labels."""
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def get_distance_title(score: Score) -> str:
    return DISTANCE_TITLES[score.distance_name]


def describe_score(score: Score, reference_name: str, others: Iterable[Score] = ()) -> str:
    """The evaluation protocol of `score`, as sentences. `others` share it, apart from their solvers."""
    solvers = " or ".join(dict.fromkeys(str(each.solver) for each in (score, *others)))
    features = FEATURE_DESCRIPTIONS.get(score.features, f"the features {score.features}")
    caveat = " It is not FID, and is not comparable with published FID." * (score.distance_name == "fd")
    return (
        f"{get_distance_title(score)} on {features}, lower is better: {score.samples:,} samples "
        f"({solvers} solver, noise seed {score.seed}) against {score.references:,} examples of "
        f"{reference_name}.{caveat}"
    )
