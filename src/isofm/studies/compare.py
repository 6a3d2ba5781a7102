"""Train recipes, or a sweep over any setting, with matched seeds and budgets."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import quote

from isofm.data import read
from isofm.data.outputs import check_output
from isofm.data.reading import get_source_name
from isofm.metrics.features import FeatureExtractor
from isofm.studies.comparison_page import write_comparison_page
from isofm.studies.formatting import format_label
from isofm.studies.results import DEFAULT_STEPS, Results, normalize_steps
from isofm.studies.runs import Run, train_run
from isofm.studies.scorer import TestScorer
from isofm.training.api import plan
from isofm.training.config import READER_SETTINGS, load_config, merge_configs
from isofm.training.recipes import RECIPES
from isofm.utils.errors import IsofmError, format_parameter, log
from isofm.utils.files import expand_path

PENALTY_SETTINGS = {"strength", "alpha", "squared", "lookahead", "p_iso", "share"}
POST_TRAINING_SETTINGS = {"post_training", "post_training_loss", "steps"}
VALIDATION_DEFAULTS: dict[str, Any] = {"eval_count": 3, "eval_samples": 500}  # for the training curves


def compare(
    data: Any,
    out: str | Path,
    *,
    recipes: str | Sequence[str] = ("fm", "iso", "fast"),
    sweep: Mapping[str, Sequence[Any]] | None = None,
    seeds: int = 1,
    steps: Sequence[int] = DEFAULT_STEPS,
    guidance: float = 1.0,
    features: str | FeatureExtractor | None = None,
    n: int | None = None,
    reference: Any = None,
    reference_condition_images: Sequence[str | Path] = (),
    config: Path | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> Path:
    """Train and score each recipe at each point of `sweep`. Repeating the call resumes the study.

    Args:
        data: The training data, as in `train`.
        out: The directory for the runs, the report and `results.json`, which holds every score.
        recipes: The recipes to train.
        sweep: The values to try for each setting, in every combination. Penalty settings, swept or fixed,
            do not apply to recipes without a penalty, such as "fm", which are trained once. Likewise
            `squared` does not apply to an automatic strength, nor the post-training settings to recipes
            without that stage.
        seeds: The number of runs of each variant, counting up from the setting `seed`.
        steps: The solver step counts to score. To set the count to post-train for, which is also named
            `steps`, use `sweep` or `config`.
        guidance: The classifier-free guidance scale; 1 is none.
        features: As in `evaluate`, except that images default to "random", which needs no download.
        n: The number of samples for each score; 2,000 by default.
        reference: The data to score against, split as in `evaluate`. By default, `data`.
        reference_condition_images: The `condition_images` of `reference`, if it is not `data`.
        config: A TOML file of settings for every run.
        overwrite: Replace results that isofm did not write, and runs that cannot be resumed.
        settings: Fields of `isofm.Config` for every run. They override `config`.

    Returns:
        The path of `out/report.html`.
    """
    out, steps = expand_path(out), normalize_steps(steps)
    results_path, page_path = (
        check_output(out / name, overwrite) for name in ("results.json", "report.html")
    )
    base_config = load_config(config, **settings)
    recipes = [recipes] if isinstance(recipes, str) else recipes
    variant_settings = _expand_sweep(recipes, sweep or {}, base_config.get_explicit())
    if seeds < 1:
        raise IsofmError(f"{format_parameter('seeds')} must be at least 1, got {seeds}.")
    examples = read(data, **base_config.model_dump(include=READER_SETTINGS))
    schema = examples.schema
    for variant in variant_settings.values():  # validate every variant before training any
        plan(examples, **variant)
    if guidance != 1 and not (schema.classes or schema.has_continuous_condition):
        raise IsofmError(f"Guidance {guidance:g} needs data with labels or conditions. Leave it at 1.")
    reference = data if reference is None else reference
    if get_source_name(reference) == get_source_name(data):
        reference_condition_images = reference_condition_images or base_config.condition_images
    elif schema.condition_images and base_config.condition_images and not reference_condition_images:
        raise IsofmError(
            f"{format_parameter('condition_images')} belongs to the training data. Give those of "
            f"{format_parameter('reference')} as {format_parameter('reference_condition_images')}."
        )
    scorer = TestScorer.from_source(
        reference, schema, base_config, features, n, base_config.device, reference_condition_images
    )

    variants: dict[str, list[Run]] = {label: [] for label in variant_settings}
    # The seed is the outer loop, so that an interrupted study has a run of every variant.
    schedule = list(product(range(base_config.seed, base_config.seed + seeds), variants))
    for number, (seed, label) in enumerate(schedule, 1):
        log.info("Run %d of %d: %r, seed %d.", number, len(schedule), label, seed)
        directory = out / f"{quote(label.replace(', ', '_'), safe='=')}_seed={seed}"
        variants[label].append(
            train_run(data, directory, variant_settings[label] | {"seed": seed}, overwrite)
        )

    results = Results.from_runs(variants, scorer, reference, steps, guidance)
    results.write_json(results_path, overwrite)
    return write_comparison_page(results, page_path, overwrite)


def _expand_sweep(
    recipes: Sequence[str], sweep: Mapping[str, Sequence[Any]], base_settings: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    """The settings of each variant, by label."""
    if not recipes or "recipe" in base_settings:
        raise IsofmError(
            f"Name the recipes to compare with {format_parameter('recipes')}, "
            f"and not with {format_parameter('recipe')}."
        )
    axes = {name.replace("-", "_"): values for name, values in sweep.items()}
    for name, values in axes.items():
        _check_sweep_axis(name, values)
    variants = {}
    for recipe, *values in product(recipes, *axes.values()):
        overrides = dict(zip(axes, values, strict=True)) | {"recipe": recipe}
        # Config normalizes "4" and 4.0 to one value, which gives one label and one directory.
        settings = load_config(**merge_configs(VALIDATION_DEFAULTS, base_settings, overrides)).get_explicit()
        unused = _find_unused_settings(recipe, settings)
        settings = {name: value for name, value in settings.items() if name not in unused}
        variants[format_label(recipe, {name: settings[name] for name in axes if name in settings})] = settings
    return variants


def _check_sweep_axis(name: str, values: Sequence[Any]) -> None:
    if name in ("recipe", "seed"):
        raise IsofmError(f"{name} cannot be swept. Use {format_parameter(name + 's')}.")
    if name in READER_SETTINGS - {"unconditional"}:
        raise IsofmError(f"{name} cannot be swept. It changes the data, so the scores are not comparable.")
    if isinstance(values, str) or not values:
        raise IsofmError(f"The sweep over {name!r} needs a list of values, got {values!r}.")


def _find_unused_settings(recipe: str, settings: Mapping[str, Any]) -> set[str]:
    """The settings that do not apply to this variant."""
    return _find_unused_penalty_settings(recipe, settings) | _find_unused_post_training_settings(
        recipe, settings
    )


def _find_unused_post_training_settings(recipe: str, settings: Mapping[str, Any]) -> set[str]:
    if RECIPES[recipe].get("post_training") == 0:
        return POST_TRAINING_SETTINGS
    return POST_TRAINING_SETTINGS - {"post_training"} if settings.get("post_training") == 0 else set()


def _find_unused_penalty_settings(recipe: str, settings: Mapping[str, Any]) -> set[str]:
    recipe_strength = RECIPES[recipe].get("strength", "auto")
    if recipe_strength == 0:  # a strength would turn the penalty on, and the baseline would not be one
        return PENALTY_SETTINGS
    return {"squared"} if settings.get("strength", recipe_strength) == "auto" else set()
