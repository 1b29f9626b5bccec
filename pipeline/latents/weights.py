"""Finding and reading the weights that the user names. There is no fallback: random weights would look like data."""

import hashlib
import pickle
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from roboshard.errors import ConfigError, summary
from roboshard.format.manifest import Blob

_DIFFUSERS = "diffusion_pytorch_model.safetensors"
VAE_FILES = (
    *("Wan2.1_VAE.pth", "Wan2.2_VAE.pth", f"vae/{_DIFFUSERS}", "Wan2.1_VAE.safetensors", "Wan2.2_VAE.safetensors"),
    *("wan_2.1_vae.safetensors", "wan2.2_vae.safetensors"),
)
TEXT_FILES = ("models_t5_umt5-xxl-enc-bf16.pth",)
_SAFE_TORCH = "2.10"  # torch compares its version as a version, and not as text
TOKENIZER = "google/umt5-xxl"  # the folder in Wan's repositories


def _digest(path: Path) -> Blob:
    with path.open("rb") as file:
        return Blob(hashlib.file_digest(file, "sha256").hexdigest(), path.stat().st_size)


def _is_hub_id(name: str) -> bool:
    is_file = name.endswith((".pth", ".pt", ".safetensors", ".bin"))
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not is_file and not Path(name).exists()


def _download(flag: str, repository: str, patterns: tuple[str, ...]) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=list(patterns)))
    except Exception as error:  # the library passes on its HTTP client's errors, and changes clients
        raise ConfigError(
            f"{flag} {repository} is no file here, and the hub did not give it: {summary(error)}"
        ) from None


@dataclass(frozen=True)
class Weights:
    """The hash is the only thing that tells real weights from others: their keys and shapes are the same."""

    flag: str
    name: str  # an absolute path, or a hub id
    files: tuple[str, ...]  # to look for in a folder or repository
    blob: Blob

    @classmethod
    def find(cls, flag: str, name: str, files: tuple[str, ...]) -> "Weights":
        name = name if _is_hub_id(name) else str(Path(name).expanduser().absolute())
        return cls(flag, name, files, _digest(cls(flag, name, files, Blob("", 0)).path()))

    def path(self) -> Path:
        place = _download(self.flag, self.name, self.files) if _is_hub_id(self.name) else Path(self.name)
        in_vae_folder = [_DIFFUSERS] if place.name == "vae" else []  # anywhere else, that name is the transformer's
        for path in (place, *(place / file for file in (*self.files, *in_vae_folder))):
            if path.is_file():
                return path
        raise ConfigError(f"{self.flag}: {self.name} is not a file, and holds no {' or '.join(self.files)}.")

    def tokenizer(self) -> Path:
        """The tokenizer that lies beside a text encoder, as in Wan's repositories."""
        root = _download(self.flag, self.name, (f"{TOKENIZER}/*",)) if _is_hub_id(self.name) else self.path().parent
        if not (root / TOKENIZER).is_dir():
            raise ConfigError(f"{self.flag} needs its tokenizer in {root / TOKENIZER}.")
        return root / TOKENIZER

    def tensors(self, check: bool = True) -> dict[str, torch.Tensor]:
        path = self.path()
        if check and _digest(path) != self.blob:
            raise ConfigError(f"{self.flag}: {path} on this machine is not the file that the build began with.")
        if path.suffix != ".safetensors" and torch.__version__ < _SAFE_TORCH:
            found = (
                f"{self.flag}: with torch {torch.__version__}, a crafted {path.suffix} file can run code as it loads"
            )
            raise ConfigError(f"{found}. Upgrade to torch {_SAFE_TORCH} or newer, or give a .safetensors file.")
        try:
            if path.suffix == ".safetensors":
                from safetensors.torch import load_file

                state = load_file(path)
            else:
                state = torch.load(path, "cpu", weights_only=True, mmap=True)  # tensors alone: no code is run
            return dict(state.get("model_state", state))
        except pickle.UnpicklingError:
            raise ConfigError(f"{self.flag}: {path} holds something other than tensors, and is not loaded.") from None
        except Exception as error:  # each format has its own exceptions
            raise ConfigError(f"{self.flag}: {path} is not a file of weights ({summary(error)}).") from None
