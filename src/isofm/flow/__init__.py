"""The mathematics, as plain functions of a velocity callable."""
