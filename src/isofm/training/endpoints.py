"""Batches of noise paired with the pretrained flow's samples from it."""

import random

from isofm.flow.sampling import sample
from isofm.model.metadata import FLOW_SOLVER
from isofm.objectives.base import Batch, bind_precision
from isofm.processors import DataProcessor
from isofm.training.batches import BatchLoader
from isofm.training.config import Config
from isofm.training.seeds import Stream, derive_seed
from isofm.training.training_set import TrainingSet

REPLAY_BATCHES = 32


class EndpointLoader(BatchLoader):
    """A replay buffer whose contents follow from the update number, so that it needs no checkpoint."""

    def __init__(self, data: TrainingSet, config: Config) -> None:
        super().__init__(data, config)
        self.teacher = data.model.get_velocity(data.model.metadata.teacher_guidance)
        self.teacher_steps, self.updates_per_batch = _choose_replay_settings(data.model.processor)
        self._buffer: dict[int, Batch] = {}

    def __getitem__(self, update: int) -> Batch:
        newest = update // self.updates_per_batch
        indices = range(max(0, newest + 1 - REPLAY_BATCHES), newest + 1)
        self._buffer = {index: self._buffer[index] for index in indices if index in self._buffer}
        index = random.Random(derive_seed(self.config.seed, Stream.REPLAY, update)).choice(indices)
        if index not in self._buffer:
            self._buffer[index] = self.generate(index)
        return self._buffer[index]

    def generate(self, index: int) -> Batch:
        """That batch of noise and conditions, with the teacher's samples as `x1`."""
        batch, model = super().__getitem__(index), self.data.model
        steps, teacher = self.teacher_steps, bind_precision(self.teacher, self.config.precision)
        times = model.get_flow_times(steps)
        start = model.net.scale_noise(batch.x0, times[0]) if times else batch.x0
        endpoints = sample(teacher, start, steps, solver=FLOW_SOLVER, times=times, condition=batch.condition)
        return batch._replace(x1=endpoints)


def _choose_replay_settings(processor: DataProcessor) -> tuple[int, int]:
    """The teacher's steps, and the updates that reuse a batch, which costs a forward pass for each step."""
    if processor.schema.recording:  # the student overfits reused pairs long before the steps limit it
        return 12, 4
    if processor.schema.table:  # the flow converges in fewer steps, and the student needs more samples
        return 16, 8
    return 16 if processor.space == "grid" else 32, 16
