"""The two stages of a run: each one's optimizer, schedule, objective and batches."""

import itertools
import math
import time
from abc import ABC, abstractmethod
from dataclasses import fields, replace
from typing import ClassVar

import numpy as np

from isofm.nets import Network
from isofm.nets.backbones import load_backbone
from isofm.objectives.base import Batch, Student
from isofm.objectives.distribution_matching import DistributionMatching
from isofm.objectives.endpoint_regression import EndpointRegression
from isofm.objectives.feature_matching import FeatureDistance, FeatureMatching, supports_pretrained_features
from isofm.objectives.flow_matching import FlowMatching, FlowMatchingSettings
from isofm.objectives.moment_matching import MomentMatching
from isofm.training.batches import BatchLoader
from isofm.training.config import Config
from isofm.training.endpoints import EndpointLoader
from isofm.training.lr_scheduler import Schedule
from isofm.training.optimizer import OptimizerSettings
from isofm.training.seeds import Stream, derive_seed
from isofm.training.state import TrainState
from isofm.training.step import TrainStep
from isofm.training.training_set import TrainingSet
from isofm.utils.distributed import ProcessGroup


class Pretraining:
    """Learns the flow."""

    def __init__(self, net: Network, config: Config) -> None:
        self.config = config
        self.state = TrainState(net, OptimizerSettings.from_config(config))

    def create_step(self, data: TrainingSet, group: ProcessGroup) -> TrainStep:
        config = self.config
        settings = config.model_dump(include={field.name for field in fields(FlowMatchingSettings)})
        objective = FlowMatching(self.state.net, data.null_condition, FlowMatchingSettings(**settings))
        schedule = Schedule(
            is_cosine=config.schedule == "cosine",
            ema_decay=None if config.average == "auto" else config.average,
        )
        return TrainStep(objective, self.state, BatchLoader(data, config), schedule, group)


class PostTraining(ABC):
    """Turns `student`, a copy of the flow, into a generator for `config.steps` Euler steps."""

    START_TIME: ClassVar[float]
    LR_RATIO: ClassVar[float]
    """Of the pretraining rate."""
    MOMENTUM: ClassVar[float]

    def __init__(self, student: Network, config: Config) -> None:
        self.config = config.model_copy(
            update={
                "seed": derive_seed(config.seed, Stream.POST_TRAINING),
                "coupling": "independent",
                "label_dropout": 0,
                "compile": False,  # the stage would pay for a second compilation
                "learning_rate": self.LR_RATIO * config.learning_rate,
            }
        )
        self.times = student.get_student_times(self.START_TIME, config.steps)
        settings = OptimizerSettings.from_config(self.config)
        betas = min(self.MOMENTUM, settings.betas[0]), settings.betas[1]
        self.state = TrainState(student, replace(settings, momentum=self.MOMENTUM, betas=betas))
        self.student = Student(student, self.times, config.precision)
        self.is_restored = False
        """Whether a checkpoint will overwrite whatever `create_step` measures."""

    @abstractmethod
    def create_step(self, data: TrainingSet, group: ProcessGroup) -> TrainStep: ...


class EndpointPostTraining(PostTraining):
    """Regresses the student's samples onto the flow's."""

    START_TIME, LR_RATIO, MOMENTUM = 0.0, 1.5, 0.98

    def create_step(self, data: TrainingSet, group: ProcessGroup) -> TrainStep:
        batches = EndpointLoader(data, self.config)
        return TrainStep(EndpointRegression(self.student), self.state, batches, Schedule(), group)


class MomentPostTraining(PostTraining):
    """Regresses onto the flow's samples, and matches the moments of a table's columns."""

    START_TIME, LR_RATIO, MOMENTUM = 0.0, 1.0, 0.9
    MAX_REAL_ROWS = 50_000

    def create_step(self, data: TrainingSet, group: ProcessGroup) -> TrainStep:
        real, _ = data.load_rows(np.random.default_rng(0).permutation(len(data))[: self.MAX_REAL_ROWS])
        objective = MomentMatching(self.student, real, data.model.processor.category_sizes)
        return TrainStep(objective, self.state, EndpointLoader(data, self.config), Schedule(), group)


class FrechetPostTraining(PostTraining):
    """Matches the statistics of the student's images to the data's, in a frozen network's features."""

    START_TIME, LR_RATIO = 0.4, 0.5
    MOMENTUM = 0.6  # the loss depends on running averages, and more momentum oscillates around them

    BATCH_DIVISOR = 4  # the running averages stand in for a large batch
    REAL_BATCHES: ClassVar = {"random": 512, "pretrained": 128}
    MIN_REAL_PER_CLASS, MAX_REAL_EPOCHS = 32, 4
    TEACHER_FRACTION = 0.4

    def create_step(self, data: TrainingSet, group: ProcessGroup) -> TrainStep:
        config, processor = self.config, data.model.processor
        multiple = FeatureMatching.get_batch_multiple(processor) * group.size * config.accumulate
        size = multiple * math.ceil(config.get_batch_size() / self.BATCH_DIVISOR / multiple)
        batches = BatchLoader(data, config.model_copy(update={"batch_size": size}))
        architecture = data.model.metadata.architecture
        class_count = architecture.clusters or architecture.classes or 1
        distances, generated = {}, [] if data.has_examples else self._sample_teacher(batches, group)
        uses_pretrained = config.post_training_loss == "frechet" and supports_pretrained_features(processor)
        for name in ("random", "pretrained") if uses_pretrained else ("random",):
            channels = processor.model_shape[0]
            backbone = load_backbone(pretrained=name == "pretrained", channels=channels).to(data.device)
            count = max(self.REAL_BATCHES[name] * size, self.MIN_REAL_PER_CLASS * class_count)
            count = 1 if self.is_restored else min(count, self.MAX_REAL_EPOCHS * len(data))
            real = generated or (batches[index] for index in itertools.count())
            distances[f"frechet_{name}"] = distance = FeatureDistance(backbone, config.precision)
            distance.fit(itertools.islice(real, math.ceil(count / size)), class_count, size)
        objective = FeatureMatching(self.student, distances, processor)
        schedule = Schedule(warmup_updates=20, decay_fraction=0.8, ema_fraction=0.05)
        return TrainStep(objective, self.state, batches, schedule, group)

    def _sample_teacher(self, batches: BatchLoader, group: ProcessGroup) -> list[Batch]:
        """The teacher's samples stand in for data: as many as `TEACHER_FRACTION` of the budget buys."""
        config, loader = self.config, EndpointLoader(batches.data, batches.config)
        deadline = time.monotonic() + self.TEACHER_FRACTION * 60 * (config.minutes or math.inf)
        count = math.ceil(self.TEACHER_FRACTION * config.updates / 2) if config.updates else math.inf
        generated = [loader.generate(0)]
        while not self.is_restored and len(generated) < min(count, self.REAL_BATCHES["random"]):
            if group.all_reduce_max(time.monotonic() > deadline)[0]:
                break
            generated.append(loader.generate(len(generated)))
        return generated


class DistributionMatchingPostTraining(PostTraining):
    """Matches the student's distribution to the flow's, with a critic that tracks the student."""

    START_TIME, LR_RATIO, MOMENTUM = 0.3, 1.0, 0.6

    def create_step(self, data: TrainingSet, group: ProcessGroup) -> TrainStep:
        batches = EndpointLoader(data, self.config)
        critic = TrainState(self.state.net.clone(), self.state.optimizer.settings)
        objective = DistributionMatching(self.student, critic.net, batches.teacher)
        return TrainStep(objective, self.state, batches, Schedule(warmup_updates=20), group, critic)


POST_TRAINING: dict[str, type[PostTraining]] = {
    "endpoint": EndpointPostTraining,
    "moments": MomentPostTraining,
    "dmd": DistributionMatchingPostTraining,
    "frechet": FrechetPostTraining,
    "frechet-offline": FrechetPostTraining,
}
