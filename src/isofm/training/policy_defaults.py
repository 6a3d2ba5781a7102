"""The defaults for recordings that differ from those of other sequences."""

from typing import Any

from isofm.data import Schema
from isofm.nets import Network
from isofm.utils.errors import IsofmError, format_parameter


def get_policy_defaults(schema: Schema) -> dict[str, Any]:
    return {
        "batch_size": 64 if schema.condition_images else 512,
        "coupling": "independent",  # observations are nearly unique, so there is nothing to couple
        "label_dropout": 0,  # a policy does not use guidance
        "post_training": 0.4,
    }


def check_policy_network(schema: Schema, network: type[Network]) -> None:
    if schema.recording and not network.has_condition_embedding:
        raise IsofmError(
            f"A recording needs a built-in network. Leave {format_parameter('net')} out, or cut the chunks "
            "yourself and pass them as `data` and `condition`."
        )
