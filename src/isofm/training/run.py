"""Carrying out a training plan in a run directory."""

import torch

from isofm.model.flow_model import FlowModel
from isofm.model.generator import Generator
from isofm.model.run_directory import RunDirectory
from isofm.training.budget import create_budget
from isofm.training.checkpoint import Checkpointer
from isofm.training.early_stopping import EarlyStopping, split_held_out
from isofm.training.logger import Callback, TrainLogger
from isofm.training.loop import TrainLoop
from isofm.training.plan import Plan
from isofm.training.stages import POST_TRAINING, PostTraining, Pretraining
from isofm.training.tensorboard import TensorBoardCallback
from isofm.training.training_set import TrainingSet
from isofm.training.transfer import compute_student_offset
from isofm.training.validation import Validator
from isofm.utils.devices import select_device
from isofm.utils.distributed import ProcessGroup
from isofm.utils.errors import format_names, log
from isofm.utils.signals import handle_stop_signals


class TrainingRun:
    """Construction builds the model and restores the last checkpoint; `train` continues from there."""

    def __init__(self, plan: Plan, directory: RunDirectory, group: ProcessGroup) -> None:
        self.plan, self.config, self.directory, self.group = plan, plan.config, directory, group
        self.model = _create_model(plan)
        self.trainable_names = [name for name, p in self.model.net.named_parameters() if p.requires_grad]
        self.pretraining = Pretraining(self.model.net, plan.config) if plan.config.post_training < 1 else None
        flow = self.pretraining.state if self.pretraining else None
        self.model.net = flow.ema.net if flow else self.model.net.requires_grad_(False)
        self.checkpointer = Checkpointer(directory, self.model, flow)
        self.progress = self.checkpointer.progress
        self.model.update_metadata(**self.progress.sampling_metadata)
        self._fit_statistics()
        self.student_offset: dict[str, torch.Tensor] = {}
        if plan.config.init and plan.config.post_training:  # saved, since a resumed run reads no parent
            start = POST_TRAINING[plan.config.post_training_loss].START_TIME
            times = self.model.net.get_student_times(start, plan.config.steps)
            self.student_offset = compute_student_offset(self.model, plan.parent, times)
            self.checkpointer.register("student_offset", self.student_offset)
        training_rows, held_out = (
            split_held_out(plan.data, plan.config.seed) if self.pretraining else (plan.data, None)
        )
        self.data = TrainingSet(training_rows, self.model, plan.has_examples)
        self.early_stopping = None
        if held_out:
            self.early_stopping = EarlyStopping(TrainingSet(held_out, self.model), plan.config, group)
            self.checkpointer.register("early_stopping", self.early_stopping.state_dict())
        self.generator = Generator(self.model, self.model.device)

    def train(self, start_time: float, callback: Callback | None = None) -> Generator:
        """Train to the end of the budget, which counts from the `time.monotonic()` value `start_time`."""
        config, progress = self.config, self.progress
        budget = create_budget(config, len(self.plan.data), progress, start_time)
        self.group.barrier()  # every process has read the checkpoint before the main one replaces it
        if budget is None:
            return self._restore_finished_model()

        boundary = 1 - config.post_training
        if self.early_stopping:
            boundary = self.early_stopping.get_end(boundary, progress.fraction)
        pretraining = self.pretraining if progress.fraction < boundary else None
        step = pretraining.create_step(self.data, self.group) if pretraining else None
        logger = TrainLogger(self.directory, len(self.plan.data), config.get_batch_size(), callback)
        validator = Validator(
            self.generator, self.plan.validation_data or self.plan.data, config, budget, logger
        )
        if self.group.is_main_process:
            validator.run_sanity_check(progress.fraction)
            self.directory.write_description(config.model_dump(exclude_none=True), self.plan.source)
            self.directory.roll_back(progress.update, progress.log_bytes)
            self._log_summary()
            if config.tensorboard:
                logger.callbacks.append(TensorBoardCallback(self.directory.path, progress.update))

        loop = TrainLoop(budget, logger, validator, self.checkpointer)
        if step:
            progress.post_training_start = None  # a much larger budget continues pretraining
            self.checkpointer.discard_unregistered()
            loop.run_stage(step, 0, boundary, self.early_stopping)
            if self.early_stopping:
                boundary = self.early_stopping.get_end(boundary, progress.fraction)
        if config.post_training and progress.fraction < 1:
            stage = self._attach_student()
            step = stage.create_step(self.data, self.group)
            logger.post_training_batch_size = step.batches.size
            self.checkpointer.register("objective", step.get_running_state())
            loop.run_stage(step, boundary, 1)
        elif progress.post_training_start is not None:  # killed after the last update
            self._attach_student()

        progress.finished, progress.seconds = True, budget.elapsed_seconds
        if self.group.is_main_process:
            with handle_stop_signals():
                self.checkpointer.save_checkpoint()
        return self.generator

    def _fit_statistics(self) -> None:
        """Fit what the checkpoint does not hold. A teacher's statistics belong to its weights, and stay."""
        model, data = self.model, self.plan.data
        encoders = {f"conditions.{name}": encoder for name, encoder in model.conditions.items()}
        decoders = {"processor": model.processor, "known_pixels": model.known_pixels}
        for name, fitted in (decoders | encoders).items():
            if fitted and not self.checkpointer.register(name, fitted.state_dict()) and not self.plan.teacher:
                fitted.fit(data)
        classifier = model.label_classifier
        if classifier and not self.checkpointer.register("label_classifier", classifier.state_dict()):
            classifier.fit(data, model.conditions)

    def _attach_student(self) -> PostTraining:
        """Give the model its student: the checkpoint's, or else a copy of the flow."""
        student = self.model.net.create_student()
        for name, offset in self.student_offset.items():
            student.get_parameter(name).detach().add_(offset)
        for name in self.trainable_names:
            student.get_parameter(name).requires_grad_(True)
        stage = POST_TRAINING[self.config.post_training_loss](student, self.config)
        stage.is_restored = self.checkpointer.register("student", stage.state.state_dict())
        self.model.set_student(stage.state.ema.net, stage.times)
        if self.progress.post_training_start is None:
            self.progress.post_training_start = self.progress.update
        return stage

    def _restore_finished_model(self) -> Generator:
        log.info("%s is already trained. Raise its budget to train it further.", self.directory.path)
        if self.progress.post_training_start is not None:
            self._attach_student()
        model = self.checkpointer.restore_finished_model(self.plan.module, self.group.is_main_process)
        return Generator(model, self.model.device)

    def _log_summary(self) -> None:
        config, update, classes = self.config, self.progress.update, self.plan.data.schema.classes
        parameter_count = sum(weight.numel() for weight in self.model.net.parameters())
        if table := self.plan.data.schema.table:
            log.info("Columns:\n%s", table.describe_columns())
        if classes:
            log.info(f"Classes ({len(classes):,}): {format_names(classes, 5)}.")
        if config.clusters:
            log.info(f"Conditioning on {config.clusters:,} k-means clusters of the images.")
        method = (
            f"distillation by {config.post_training_loss}" if self.plan.teacher else f"recipe {config.recipe}"
        )
        examples = f"{len(self.plan.data):,} examples" if self.plan.has_examples else "the teacher's samples"
        log.info(
            f"{f'Resuming at update {update:,}' if update else 'Training'}: "
            f"{method}, network {config.net} ({parameter_count:,} parameters), "
            f"{examples} in batches of {config.batch_size}, "
            f"{config.precision} on {self.model.device}{', compiled' if config.compile else ''}."
        )


def _create_model(plan: Plan) -> FlowModel:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(plan.config.seed)
        model = plan.create_model()
    model.move_networks(select_device(plan.config.device))
    return model
