"""`isofm info`."""

import json
from typing import Annotated

from cyclopts import Parameter

from isofm.cli.output import print_result
from isofm.cli.parameters import Run
from isofm.utils.errors import format_names


def print_info(run: Run, /, *, as_json: Annotated[bool, Parameter(name="--json")] = False) -> None:
    """Describe a model: what it generates, which conditions it takes, and how far it has trained.

    Args:
        as_json: Print one JSON object, with every class and column.
    """
    from isofm.model.info import read_info

    info = read_info(run)
    width = max(map(len, info))
    lines = (f"{name.replace('_', ' '):{width}}  {_format_value(name, info[name])}" for name in info)
    print_result(json.dumps(info, indent=2) if as_json else "\n".join(lines))


def _format_value(name: str, value: object) -> str:
    match name, value:
        case "classes" | "columns", dict(names) | list(names):
            return format_names(list(names), 20)
        case "condition_images", dict(shapes):
            return ", ".join(f"{key!r} {_format_value('shape', shape)}" for key, shape in shapes.items())
        case "last_score", {"steps": steps, "values": dict(metrics)}:
            return ", ".join([f"steps {steps}", *(f"{key} {metrics[key]:.4g}" for key in metrics)])
        case _, list(shape):
            return " x ".join(map(str, shape))
        case _, bool():
            return "yes" if value else "no"
        case _, int():
            return f"{value:,}"
        case _, float():
            return f"{value:g}"
    return str(value)
