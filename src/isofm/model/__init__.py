"""A trained model: its metadata, its file, its run directory, sampling and export."""
