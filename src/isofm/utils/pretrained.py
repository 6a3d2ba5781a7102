"""References to frozen pretrained weights, which a model file records and does not copy."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from isofm.utils.errors import IsofmError
from isofm.utils.files import expand_path

FINGERPRINT_BYTES = 2**20  # from each end of a file: hashing gigabytes would slow every load


class Pretrained(BaseModel):
    """A Hub repository at one commit, or a directory with a fingerprint of its weights."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    revision: str
    subfolder: str = ""

    @classmethod
    def resolve(cls, name: str | Path, filename: str) -> Self:
        """Pin the Hub ID or directory `name`, which must contain `filename`."""
        directory = expand_path(name)
        if directory.is_dir():
            if not (directory / filename).is_file():
                raise IsofmError(f"The directory {str(name)!r} has no {filename}.")
            return cls(name=str(directory.resolve()), revision=_compute_fingerprint(directory))
        return cls(name=str(name), revision=download_file(str(name), filename).parent.name)

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    def read_json(self, filename: str) -> dict[str, Any]:
        relative = Path(self.subfolder, filename).as_posix()
        path = (
            Path(self.name, relative) if self.is_local else download_file(self.name, relative, self.revision)
        )
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise IsofmError(f"Cannot read {relative} of {self.name}: {error}") from error

    def load(self, model_class: Any, **options: Any) -> Any:
        """`model_class.from_pretrained`, which never unpickles weights or runs the repository's code."""
        if not self.is_local:
            options["revision"] = self.revision
        elif _compute_fingerprint(Path(self.name)) != self.revision:
            raise IsofmError(
                f"This model needs the weights that were in {self.name}, which are missing or have changed. "
                "Restore that directory."
            )
        if self.subfolder:
            options["subfolder"] = self.subfolder
        try:
            return model_class.from_pretrained(
                self.name, use_safetensors=True, trust_remote_code=False, **options
            )
        except (OSError, ValueError) as error:
            raise IsofmError(f"Cannot load {self.name} from safetensors files: {error}") from error


def is_hub_id(name: str | Path) -> bool:
    """Whether `name` is "owner/repository". A mistyped path below an existing directory is not."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", Path(name).as_posix())) and not Path(name).parent.exists()


def has_file(name: str | Path, filename: str) -> bool:
    """Whether the directory or Hub repository `name` has `filename`."""
    if not is_hub_id(name):
        return (expand_path(name) / filename).is_file()
    try:
        return download_file(Path(name).as_posix(), filename).is_file()
    except IsofmError:
        return False


def download_file(repository: str, filename: str, revision: str | None = None) -> Path:
    """The cached copy of one file of a Hub repository."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, filename, revision=revision))
    except (OSError, ValueError) as error:
        raise IsofmError(
            f"{repository!r} is not a directory, and the Hugging Face Hub gave no {filename} for it "
            f"({type(error).__name__}). Check the name and the connection."
        ) from error


def _compute_fingerprint(directory: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(directory.rglob("*.safetensors")):
        with path.open("rb") as file:
            digest.update(file.read(FINGERPRINT_BYTES))
            file.seek(max(0, path.stat().st_size - FINGERPRINT_BYTES))
            digest.update(file.read())
    return digest.hexdigest()[:40]
