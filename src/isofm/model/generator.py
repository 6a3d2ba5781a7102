"""The public interface of a trained model: load, sample, save and export."""

import copy
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from isofm.conditions import Conditions
from isofm.data import Dataset, Schema
from isofm.data.outputs import write_output, write_output_directory
from isofm.flow.checks import check_integer
from isofm.flow.velocity import Velocity
from isofm.model.card import write_model_card
from isofm.model.export import export_onnx
from isofm.model.file import read_model, serialize_model, write_model
from isofm.model.flow_model import FlowModel
from isofm.model.imputation import check_imputation_support, impute_examples
from isofm.model.metadata import ModelMetadata
from isofm.model.pipeline_export import write_pipeline
from isofm.model.policy import Policy
from isofm.model.request import ConditionValues, Labels, Prompts, SampleInputs, SampleRequest
from isofm.model.run_directory import RunDirectory, find_model_file
from isofm.model.sampler import Sampler
from isofm.utils.devices import retain_freed_memory, select_device, supports_bfloat16
from isofm.utils.distributed import ProcessGroup
from isofm.utils.errors import IsofmError, format_parameter, import_optional, log, translate_memory_errors


class Generator:
    """Samples a trained model, in the units of the data that it learned.

    Sample i of a seed starts from the same noise and gets the same label, whatever the batch size or
    the count. Images are computed in bfloat16 where the device has it; set `bfloat16 = False` for float32.
    """

    def __init__(self, model: FlowModel, device: str | torch.device | None = None) -> None:
        retain_freed_memory()
        self.model = model.eval()
        self.device = select_device(device)
        model.move_networks(self.device)
        self.bfloat16 = model.processor.is_pixel_space and supports_bfloat16(self.device)
        self._reported: set[str] = set()

    @property
    def net(self) -> nn.Module:
        """The pretrained flow's network."""
        return self.model.net

    @property
    def metadata(self) -> ModelMetadata:
        return self.model.metadata

    @property
    def schema(self) -> Schema:
        return self.metadata.data

    @property
    def default_batch_size(self) -> int:
        """A CPU is fastest while a layer's activations stay in its cache; an accelerator must be filled."""
        values, rows = (2**16, 2**11) if self.device.type == "cpu" else (2**21, 2**16)
        return max(1, min(rows, values // math.prod(self.schema.shape)))

    def sample(
        self,
        n: int,
        *,
        steps: int | None = None,
        label: Labels | None = None,
        condition: ConditionValues = None,
        prompt: Prompts | None = None,
        noise: ArrayLike | None = None,
        guidance: float = 1.0,
        solver: str | None = None,
        seed: int | None = None,
        batch_size: int | None = None,
    ) -> Any:
        """Draw samples.

        Args:
            n: The number of samples.
            steps: Solver steps; by default, the count that the model was post-trained for. From 16 up, the
                pretrained flow is used. A count that neither can take is replaced, with a warning.
            label: One class for all the samples, or one for each. By default, drawn given any condition.
            condition: For a model trained with one: a vector (C,) or rows (R, C); a condition image, as an
                array, a file or a directory; or a dict of several by name, in which the vector is "vector".
                Each of R rows serves n / R consecutive samples, as each of R labels or prompts does.
            prompt: For a model trained with captions, a string or a list of them.
            noise: Standard normal values, (n, *model_shape), in place of the seed's. See `inputs`.
            guidance: The classifier-free guidance scale; 1 is none, and any other value doubles the cost.
            solver: "euler", "adams-bashforth", "midpoint" or "heun". By default, what suits the model.
            seed: Determines the noise and the drawn labels. By default, it is drawn from torch's generator.
            batch_size: By default, one that suits the device.

        Returns:
            (n, *schema.shape) in the data's units and dtype. For a table that was a data frame, or has
            columns other than numbers, a data frame with its header and dtypes.
        """
        batches = self.batches(
            n,
            steps=steps,
            label=label,
            condition=condition,
            prompt=prompt,
            noise=noise,
            guidance=guidance,
            solver=solver,
            seed=seed,
            batch_size=batch_size,
        )
        if (table := self.schema.table) and (table.frame_library or not table.is_numeric):
            import_optional("pyarrow", "tables")
            from isofm.data.frames import concatenate_to_frame

            return concatenate_to_frame(batches, table.frame_library)
        with translate_memory_errors(f"{n:,} samples do not fit in memory. Iterate over `batches`."):
            samples, offset = np.empty((n, *self.schema.shape), self.schema.dtype), 0
        for batch in batches:
            samples[offset : offset + len(batch)] = batch.examples
            offset += len(batch)
        return samples

    def batches(
        self,
        n: int,
        *,
        steps: int | None = None,
        label: Labels | None = None,
        condition: ConditionValues = None,
        prompt: Prompts | None = None,
        noise: ArrayLike | None = None,
        guidance: float = 1.0,
        solver: str | None = None,
        seed: int | None = None,
        batch_size: int | None = None,
        start: int = 0,
        group: ProcessGroup | None = None,
    ) -> Iterator[Dataset]:
        """As `sample`, in bounded memory.

        Args:
            start: The index of the first sample in the seed's sequence.
            group: Processes that share the work. Each of them receives every batch, in order.

        Returns:
            An iterator of batches, each with `.examples`, `.labels` and `.condition`.
        """
        group = group or ProcessGroup()
        seed = group.all_gather(_draw_seed())[0] if seed is None else seed
        request = SampleRequest(self.model.processor, n, label, condition, seed, start, prompt, noise)
        sampler = self.create_sampler(steps, guidance, solver)
        self._report_step_change(sampler)
        size = self.default_batch_size if batch_size is None else batch_size
        check_integer("batch_size", size, minimum=1)
        message = (
            f"{min(size, n):,} samples at once do not fit in memory. Lower {format_parameter('batch_size')}."
        )

        @translate_memory_errors(message)
        def generate_batch(first: int) -> Dataset:
            return self._generate(sampler, request.get_rows(first, min(first + size, n)))

        return group.map_in_order(generate_batch, range(0, n, size))

    def impute(
        self,
        table: Any,
        *,
        out: str | Path | None = None,
        overwrite: bool = False,
        steps: int | None = None,
        seed: int | None = None,
        batch_size: int | None = None,
    ) -> Any:
        """Generate a table's missing cells and absent columns, given the cells that it has.

        Args:
            table: A data frame, or a .csv, .tsv or .parquet file, with any of the model's columns.
            out: A .csv or .parquet file to write, in place of returning a data frame.
            overwrite: As in `save`.
            steps, seed, batch_size: As in `sample`. Each seed gives another draw.

        Returns:
            A data frame of the same rows, in which known cells and other columns are unchanged.
        """
        check_imputation_support(self.model)
        import_optional("pyarrow", "tables")
        from isofm.data.partial_tables import PartialTable

        source, sampler = PartialTable(table, self.schema), self.create_sampler(steps)
        self._report_step_change(sampler)
        size = self.default_batch_size if batch_size is None else batch_size
        seed = _draw_seed() if seed is None else seed
        imputed = impute_examples(sampler, source.read_known_cells(), seed, size)
        return source.to_frame(imputed) if out is None else source.write(imputed, Path(out), overwrite)

    def inputs(
        self,
        n: int,
        *,
        label: Labels | None = None,
        condition: ConditionValues = None,
        prompt: Prompts | None = None,
        seed: int | None = None,
        start: int = 0,
    ) -> tuple[Tensor, Conditions]:
        """The inputs behind `sample` with the same arguments.

        Returns:
            Standard normal noise, (n, *model_shape), and the network's condition, both on the device.
        """
        seed = _draw_seed() if seed is None else seed
        request = SampleRequest(self.model.processor, n, label, condition, seed, start, prompt)
        noise, encoded = self._encode(request.get_rows(0, n))
        return noise, encoded | self.model.conditions.sample_priors(noise)

    def embed_prompts(self, prompts: Sequence[str] | NDArray[Any]) -> NDArray[Any]:
        """The frozen text encoder's float32 embeddings, (N, size), which an ONNX export takes as `text`."""
        if not self.schema.has_captions:
            raise IsofmError("This model was trained without captions, so it has no text encoder.")
        return self.model.conditions.text.embed(list(prompts), self.device)

    def velocity(self, guidance: float = 1.0, *, h: Tensor | None = None) -> Velocity:
        """The pretrained flow's velocity in model space, for `isofm.sample` and `isofm.straightness`.

        Args:
            guidance: The classifier-free guidance scale.
            h: For a flow map, the jump length, (1,), over which to average the velocity.

        Returns:
            A callable of (x, t, condition).
        """
        return self.model.get_velocity(guidance, h)

    def create_sampler(
        self, steps: int | None = None, guidance: float = 1.0, solver: str | None = None
    ) -> Sampler:
        """The module that maps the result of `inputs` to samples in model space."""
        return Sampler(self.model, steps, guidance, solver, bfloat16=self.bfloat16)

    def nfe(self, steps: int | None = None, guidance: float = 1.0, solver: str | None = None) -> int:
        """The network evaluations that one sample costs with these arguments of `sample`."""
        return self.create_sampler(steps, guidance, solver).nfe

    def policy(
        self, *, steps: int | None = None, n_action_steps: int | None = None, seed: int | None = None
    ) -> Policy:
        """A controller, with `reset` and `select_action`, for a model that was trained on a recording.

        Args:
            steps: As in `sample`.
            n_action_steps: The actions to execute from each chunk. By default, the run's setting.
            seed: Determines the noise of every chunk. By default, it is drawn from torch's generator.
        """
        return Policy(self, steps, n_action_steps, _draw_seed() if seed is None else seed)

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the one safetensors file that `load` needs to `path`.

        Without `overwrite`, it replaces only a file that isofm wrote there and that is unchanged.
        """
        with write_output(path, overwrite) as temporary:
            temporary.write_bytes(serialize_model(self.model))

    def save_pretrained(
        self,
        directory: str | Path,
        *,
        diffusers: bool = False,
        scores: Sequence[Any] = (),
        overwrite: bool = False,
    ) -> None:
        """Write the model and its model card to a directory that is ready to upload to the Hub.

        Args:
            directory: A new or empty directory, unless `overwrite` is set.
            diffusers: Write a distilled pipeline's student as a diffusers pipeline, which needs no isofm.
            scores: Results of `isofm.evaluate`, for the card.
        """
        with write_output_directory(Path(directory), overwrite) as temporary:
            if diffusers:
                usage = write_pipeline(self.model, temporary)
            else:
                write_model(RunDirectory(temporary).model_path, self.model)
                usage = f"samples = isofm.load(name).sample(8{', prompt=prompt' * self.schema.has_captions})"
            library = "diffusers" if diffusers else "isofm"
            write_model_card(temporary, self.metadata, usage, library, [score.as_dict() for score in scores])

    def export(
        self,
        path: str | Path,
        *,
        steps: int | None = None,
        guidance: float = 1.0,
        solver: str | None = None,
        overwrite: bool = False,
    ) -> None:
        """Write the sampler, from noise to the data's units, to the .onnx file `path`.

        `overwrite` is as in `save`. The other arguments are those of `sample`, and are fixed in the file.
        """
        model = copy.deepcopy(self.model)
        model.move_networks(torch.device("cpu"))
        sampler = Sampler(model, steps, guidance, solver)
        self._report_step_change(sampler)
        export_onnx(sampler, Path(path), overwrite)

    def _report_step_change(self, sampler: Sampler) -> None:
        message = sampler.describe_step_change()
        if message and message not in self._reported:
            self._reported.add(message)
            log.warning(message)

    def _encode(self, inputs: SampleInputs) -> tuple[Tensor, Conditions]:
        tensors = inputs.get_condition_values()
        if inputs.prompts is not None:
            tensors["text"] = torch.from_numpy(self.embed_prompts(inputs.prompts))
        encoded = self.model.conditions.encode(tensors)
        if (classifier := self.model.label_classifier) and inputs.label_quantiles is not None:
            encoded["label"] = classifier.sample_labels(
                encoded, self.schema.class_counts, inputs.label_quantiles
            )
        return inputs.noise.to(self.device), {name: rows.to(self.device) for name, rows in encoded.items()}

    @torch.inference_mode()
    def _generate(self, sampler: Sampler, inputs: SampleInputs) -> Dataset:
        noise, condition = self._encode(inputs)
        x = sampler(noise, condition)
        if not x.isfinite().all():  # decoding would hide it
            raise IsofmError("The samples are not finite. Lower the guidance, or train the model again.")
        examples = self.model.decode(x, inputs.get_condition_values()).numpy()
        labels = condition["label"].numpy(force=True) if self.model.label_classifier else inputs.labels
        return Dataset(examples, labels, inputs.vectors, self.schema, inputs.prompts, inputs.images)


def _draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def load(
    source: str | Path, *, device: str | torch.device | None = None, net: nn.Module | None = None
) -> Generator:
    """Load a trained model.

    Args:
        source: A run directory, its `model.safetensors` alone, or a Hub ID.
        device: By default, the best available.
        net: For a run of your own module, an instance of it, which receives the weights.

    Returns:
        The model's `Generator`.
    """
    return Generator(read_model(find_model_file(Path(source)), net), device)
