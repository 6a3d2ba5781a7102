"""Sample quality metrics: distances, feature networks and `evaluate`."""
