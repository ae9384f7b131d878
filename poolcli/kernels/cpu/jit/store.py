"""Object code in files: the prebuilt kernels in the package, and the user's cache of tuned kernels."""

import hashlib
import os
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from poolcli.kernels import abi, arithmetic
from poolcli.kernels.abi import KernelSpec
from poolcli.kernels.cpu import loops
from poolcli.model.geometry import FRACTION_BITS, OVERLAP_TABLE_BITS
from poolcli.runtime import system

PREBUILT_DIRECTORY = Path(__file__).with_name("prebuilt")
LLVM_LIBRARY_NAME = "libllvmlite"
MAX_CACHE_ENTRIES = 2000  # about 400 kinds of job, in about 10 MB
# Constants that kernels import from outside their source files. Their values are hashed instead of their modules, so
# that other edits to those modules do not invalidate the kernels.
EXTERNAL_CONSTANTS = (FRACTION_BITS, OVERLAP_TABLE_BITS)
_DIGEST_BYTES = hashlib.sha256().digest_size
_KEY_LENGTH = 40  # hexadecimal digits
_X86_LEVEL_2_FEATURES = ("cx16", "popcnt", "sse4.2", "ssse3")
_X86_TARGETS = {
    "x86-64-v3": (*_X86_LEVEL_2_FEATURES, "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"),
    "x86-64-v2": _X86_LEVEL_2_FEATURES,
}


def get_prebuilt_targets() -> dict[str, tuple[str, ...]]:
    """Return the CPU targets of the prebuilt kernels on this architecture, newest first, with their features."""
    return _X86_TARGETS if platform.machine() == "x86_64" else {"generic": ()}


def list_source_paths() -> list[str]:
    """Return the paths of the Python files that kernels are compiled from, in a fixed order."""
    paths = [abi.__file__]
    for directory in (*arithmetic.__path__, *loops.__path__, os.path.dirname(__file__)):
        file_names = [name for name in os.listdir(directory) if name.endswith(".py")]
        paths += [os.path.join(directory, name) for name in sorted(file_names)]
    return paths


@cache
def _hash_sources() -> bytes:
    """Return the SHA-256 digest of the kernels' source files and of EXTERNAL_CONSTANTS."""
    digest = hashlib.sha256(repr(EXTERNAL_CONSTANTS).encode())
    for path in list_source_paths():
        with open(path, "rb") as file:
            digest.update(file.read())
    return digest.digest()


def _compute_key(spec: KernelSpec, toolchain: str) -> str:
    """Return the file name stem of the kernel `spec`, which changes with the sources and with `toolchain`."""
    return hashlib.sha256(_hash_sources() + f"{toolchain} {spec!r}".encode()).hexdigest()[:_KEY_LENGTH]


def get_prebuilt_path(spec: KernelSpec, target: str, directory: Path = PREBUILT_DIRECTORY) -> Path:
    """Return the path in `directory` of the kernel `spec`, built from the current sources for the CPU `target`."""
    return directory / target / f"{_compute_key(spec, '')}.o"


class CacheEntry(NamedTuple):
    """The file of one kernel in the user's cache: a digest, then the object code."""

    directory: str
    key: str

    @classmethod
    def from_spec(cls, spec: KernelSpec, toolchain: str) -> Self:
        """Return the entry of the kernel `spec`. `toolchain` identifies the compiler and the CPU."""
        return cls(directory=os.path.abspath(system.get_cache_directory()), key=_compute_key(spec, toolchain))

    @property
    def path(self) -> str:
        """The path of the entry's file."""
        return os.path.join(self.directory, f"{self.key}.kernel")

    def _compute_digest(self, object_code: bytes) -> bytes:
        return hashlib.sha256(self.key.encode() + object_code).digest()

    def read_code(self) -> bytes:
        """Return the object code, or no bytes if the file is missing, damaged, another kernel's, or not private."""
        with suppress(OSError), open(self.path, "rb") as file:
            if system.is_private(file.fileno()):
                stored_digest = file.read(_DIGEST_BYTES)
                object_code = file.read()
                if stored_digest == self._compute_digest(object_code):
                    return object_code
        return b""

    def write_code(self, object_code: bytes) -> None:
        """Store `object_code` atomically, and evict the least recently used entries above MAX_CACHE_ENTRIES.

        File system errors are ignored, since they only cause the kernel to be compiled again.
        """
        import tempfile

        with suppress(OSError), tempfile.NamedTemporaryFile(dir=self.directory, prefix=".") as file:
            file.write(self._compute_digest(object_code) + object_code)
            file.flush()
            os.replace(file.name, self.path)
        with suppress(OSError):
            entry_paths = list(Path(self.directory).glob("*.kernel"))
            if len(entry_paths) > MAX_CACHE_ENTRIES:
                entry_paths.sort(key=lambda path: path.stat().st_atime)
                for path in entry_paths[:-MAX_CACHE_ENTRIES]:
                    path.unlink()
