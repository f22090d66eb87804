"""A checkpoint's files, and a cheap fingerprint of them."""

import os
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import msgspec
from huggingface_hub import try_to_load_from_cache

WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
CONFIGS = ("config.json", "params.json", "adapter_config.json")
LANDMARKS = ("model.safetensors.index.json", "model.safetensors", *CONFIGS)
SAMPLE = 4096
SAMPLES = 16384  # spread over the checkpoint, beside each tensor's two ends: 64 MiB is read whole
READERS = 16


class Tensor(msgspec.Struct):
    data_offsets: tuple[int, int] = (0, 0)  # the header's metadata has none


class Index(msgspec.Struct):
    weight_map: dict[str, str] = {}


class Checkpoint:
    """`name` is a file, a directory or a model on the Hugging Face Hub that is in its cache."""

    def __init__(
        self, name: str, revision: str | None = None, downloads: str | None = None
    ) -> None:
        self._path = Path(name).expanduser().absolute()
        self._local = self._path.exists()
        for landmark in () if self._local else LANDMARKS:
            with suppress(ValueError):  # not a name on the Hub
                found = try_to_load_from_cache(name, landmark, downloads, revision)
                if isinstance(found, str):
                    self._path = Path(found).parent
                    break
        self.files = _files(self._path) if self._path.is_dir() else [self._path] * self._local

    def changed(self) -> float:
        """When a file was last written or replaced. The Hub's cache never does either."""
        if not self._local:
            return 0.0
        stats = [*map(os.lstat, self.files), *map(os.stat, self.files)]
        for path in self._path, *self._path.parents:
            # A new entry sets both times of a directory. Renaming the directory sets only one.
            if path.is_symlink() or path.stat().st_ctime != path.stat().st_mtime:
                stats.append(path.lstat())
        return max((stat.st_ctime for stat in stats), default=0.0)

    def fingerprint(self, loaded_after: float) -> str | None:
        """None unless these are sure to be the files of an engine that read them after a time."""
        with suppress(OSError), ThreadPoolExecutor(READERS) as readers:
            stride = max(SAMPLE, sum(file.stat().st_size for file in self.files) // SAMPLES)
            digests = b"".join(readers.map(lambda file: _digest(file, stride), self.files))
            if self.files and self.changed() <= loaded_after:
                return sha256(digests).hexdigest()
        return None


def _files(folder: Path) -> list[Path]:
    """Weights and what says how to run them, or nothing if there are no weights."""
    names = {path.name for path in folder.iterdir() if path.is_file()}
    weights = {name for name in names if name.endswith(WEIGHTS)}
    for index in folder.glob("*.index.json"):
        with suppress(ValueError):
            weights.update(msgspec.json.decode(index.read_bytes(), type=Index).weight_map.values())
    rest = {n for n in names if n in CONFIGS or "quant" in n or n.endswith(".py")}
    found = (folder / name for name in sorted(weights | rest) if weights)
    return [path for path in found if path.exists()]


def _digest(path: Path, stride: int) -> bytes:
    with path.open("rb") as file:
        size = path.stat().st_size
        digest, tensors = sha256(f"{path.name}:{size}".encode()), [(0, size)]
        if path.suffix == ".safetensors":
            header = file.read(min(int.from_bytes(file.read(8), "little"), size))
            digest.update(header)
            with suppress(ValueError):
                listed = msgspec.json.decode(header, type=dict[str, Tensor | None]).values()
                base = file.tell()
                offsets = (tensor.data_offsets for tensor in listed if tensor)
                tensors = sorted((base + start, base + end) for start, end in offsets)
        elif path.suffix not in WEIGHTS:
            stride = SAMPLE
        elif zipfile.is_zipfile(file):  # torch.save lists a checksum for every tensor
            digest.update(repr([item.CRC for item in zipfile.ZipFile(file).infolist()]).encode())
        for start, end in tensors:
            for at in (*range(start, end, stride), max(start, end - SAMPLE)):
                digest.update(os.pread(file.fileno(), min(SAMPLE, end - at), at))
    return digest.digest()
