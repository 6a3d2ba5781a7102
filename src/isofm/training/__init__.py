"""Training: the config, the stages, the train step, the loop, checkpoints and logging."""
