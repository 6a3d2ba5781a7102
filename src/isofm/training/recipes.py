"""Recipes and presets: named sets of defaults. `Config`'s own defaults are the recipe "fast"."""

from typing import Any

_BASELINE = {"coupling": "independent", "clusters": 0, "post_training": 0}
_FLOW_MAP = {"flow_map": True, "post_training": 0}

RECIPES: dict[str, dict[str, Any]] = {
    "fast": {},
    "fm": _BASELINE | {"strength": 0},
    "iso": _BASELINE | {"strength": 4},
    "map": _FLOW_MAP | {"strength": 0},
    "hybrid": _FLOW_MAP | {"strength": "auto"},  # unlisted: it loses to both of its parts
}

PRESETS: dict[str | None, dict[str, Any]] = {
    None: {},
    "paper": {
        "net": "dit-s/2",
        "epochs": 2500,
        "batch_size": 256,
        "flips": True,
        "label_dropout": 0.15,
        "optimizer": "adamw",
        "learning_rate": 5e-4,
        "schedule": "cosine",
        "weight_decay": 1e-4,
        "average": 0.9999,
    },
    "gpu": {"net": "unet-l", "minutes": 10, "batch_size": 256},
}
