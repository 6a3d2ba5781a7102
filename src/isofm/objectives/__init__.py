"""What a training stage optimizes."""
