"""Condition encoders: the mapping from labels, vectors, text and images to a network's inputs."""

from isofm.conditions.base import ConditionEncoder, Conditions, get_image_key
from isofm.conditions.collection import ConditionEncoders

__all__ = ["ConditionEncoder", "ConditionEncoders", "Conditions", "get_image_key"]
