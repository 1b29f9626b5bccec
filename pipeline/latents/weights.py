"""Finding, hashing and loading the checkpoint that the user names with `--vae` or `--text-encoder`.

The name can be a file, a folder or a Hugging Face repository. There is no default and no fallback to random weights,
since latents from those would look like real data.
"""

import hashlib
import pickle
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from roboshard.errors import ConfigError, summary
from roboshard.format.manifest import Blob

_DIFFUSERS_FILE = "diffusion_pytorch_model.safetensors"

# The names under which each model has been released, in the order in which they are looked for.
VAE_FILES = (
    "Wan2.1_VAE.pth",
    "Wan2.2_VAE.pth",
    f"vae/{_DIFFUSERS_FILE}",
    "Wan2.1_VAE.safetensors",
    "Wan2.2_VAE.safetensors",
    "wan_2.1_vae.safetensors",
    "wan2.2_vae.safetensors",
)
TEXT_ENCODER_FILES = ("models_t5_umt5-xxl-enc-bf16.pth",)
_TOKENIZER_FOLDER = "google/umt5-xxl"  # beside the text encoder, in Wan's repositories
_FIRST_SAFE_TORCH = "2.10"  # in older releases, even `weights_only=True` can be made to run code


@dataclass(frozen=True)
class Weights:
    """A checkpoint that the driver has found and hashed. It is sent to workers, which load it on their own machines.

    Attributes:
        flag: The flag that named it, for messages.
        name: An absolute path, or the id of a Hugging Face repository.
        files: The file names to look for, if `name` is a folder or a repository.
        blob: The file's SHA-256 and size, which tell it from other checkpoints of the same architecture.
    """

    flag: str
    name: str
    files: tuple[str, ...]
    blob: Blob

    @classmethod
    def find(cls, flag: str, name: str, files: tuple[str, ...]) -> "Weights":
        """Find a checkpoint, download it if it is on the hub, and hash it. Raises ConfigError if there is none."""
        if not _is_hub_id(name):
            name = str(Path(name).expanduser().absolute())
        return cls(flag, name, files, _hash_file(_locate(flag, name, files)))

    def tokenizer(self) -> Path:
        """Return the folder of the tokenizer that lies beside a text encoder. Raises ConfigError if there is none."""
        if _is_hub_id(self.name):
            root = _download(self.flag, self.name, (f"{_TOKENIZER_FOLDER}/*",))
        else:
            root = _locate(self.flag, self.name, self.files).parent
        folder = root / _TOKENIZER_FOLDER
        if not folder.is_dir():
            raise ConfigError(f"{self.flag} needs its tokenizer in {folder}.")
        return folder

    def tensors(self, verify_hash: bool = True) -> dict[str, torch.Tensor]:
        """Load the state dict on the CPU. Only tensors are loaded, so no code in the file is run.

        Args:
            verify_hash: Whether to make sure first that this machine's file is the one that was hashed.

        Raises:
            ConfigError: The file has another hash, is not a state dict, or cannot be loaded safely by this torch.
        """
        path = _locate(self.flag, self.name, self.files)
        if verify_hash and _hash_file(path) != self.blob:
            raise ConfigError(f"{self.flag}: {path} on this machine is not the file that the build began with.")
        is_safetensors = path.suffix == ".safetensors"
        # torch's `__version__` is a subclass of str that compares as a version number.
        if not is_safetensors and torch.__version__ < _FIRST_SAFE_TORCH:
            raise ConfigError(
                f"{self.flag}: with torch {torch.__version__}, a crafted {path.suffix} file can run code as it loads. "
                f"Upgrade to torch {_FIRST_SAFE_TORCH} or newer, or give a .safetensors file."
            )
        try:
            if is_safetensors:
                from safetensors.torch import load_file

                state = load_file(path)
            else:
                state = torch.load(path, "cpu", weights_only=True, mmap=True)
            return dict(state.get("model_state", state))  # some checkpoints nest the state dict under this key
        except pickle.UnpicklingError:
            raise ConfigError(f"{self.flag}: {path} holds something other than tensors, and is not loaded.") from None
        except Exception as error:  # each format has its own exceptions
            raise ConfigError(f"{self.flag}: {path} is not a file of weights ({summary(error)}).") from None


def _locate(flag: str, name: str, files: tuple[str, ...]) -> Path:
    """Return the checkpoint's file on this machine: `name` itself, or the first of `files` that is in it."""
    root = _download(flag, name, files) if _is_hub_id(name) else Path(name)
    candidates = [root, *(root / file for file in files)]
    if root.name == "vae":  # Diffusers gives all its models' files one name, so only the folder says which it is
        candidates.append(root / _DIFFUSERS_FILE)
    for path in candidates:
        if path.is_file():
            return path
    raise ConfigError(f"{flag}: {name} is not a file, and holds no {' or '.join(files)}.")


def _is_hub_id(name: str) -> bool:
    """Whether a name has the form OWNER/REPOSITORY, and is neither an existing path nor a checkpoint's file name."""
    has_repository_form = bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name))
    is_file_name = name.endswith((".pth", ".pt", ".safetensors", ".bin"))
    return has_repository_form and not is_file_name and not Path(name).exists()


def _download(flag: str, repository: str, patterns: tuple[str, ...]) -> Path:
    """Download a repository's matching files into the Hugging Face cache, and return its folder there."""
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=list(patterns)))
    except Exception as error:  # the library passes on its HTTP client's errors, and its releases differ in the client
        raise ConfigError(
            f"{flag} {repository} is no file here, and the hub did not give it: {summary(error)}"
        ) from None


def _hash_file(path: Path) -> Blob:
    with path.open("rb") as file:
        return Blob(hashlib.file_digest(file, "sha256").hexdigest(), path.stat().st_size)
