"""Shortens the command's start-up. These measures affect the whole process, so the Python API does not use them."""

import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from poolcli.formats.catalog import Format
    from poolcli.formats.locations import Location

_STARTUP_GC_THRESHOLD = 200_000  # allocations between collections; imports make many objects and little garbage
_SWITCH_INTERVAL_SECONDS = 0.0005  # bounds the wait for the GIL of a thread that returns from inflating or reading


class UnusedModules(NamedTuple):
    """The modules that a library imports for features that poolcli does not use."""

    optional: tuple[str, ...] = ()  # the library tolerates their absence
    unconditional: tuple[str, ...] = ()  # the library requires them, but only stores their names while it is imported


UNUSED_MODULES = {
    # pydicom and SciPy would take a third of a small job's time. urllib.request, with email and ssl, only downloads.
    # The package also imports every image format.
    "nibabel": UnusedModules(
        ("pydicom", "scipy"),
        (
            *("urllib.request", "nibabel.cifti2", "nibabel.ecat", "nibabel.freesurfer", "nibabel.funcs"),
            *("nibabel.gifti", "nibabel.imageclasses", "nibabel.imagestats", "nibabel.loadsave", "nibabel.minc1"),
            *("nibabel.minc2", "nibabel.mriutils", "nibabel.streamlines", "nibabel.viewers"),
        ),
    ),
    # For downloads, for example files, and for codecs that imagecodecs has too.
    "pydicom": UnusedModules(("requests", "tqdm", "PIL"), ("urllib.request", "pydicom.examples")),
    "zarr": UnusedModules(("fsspec",)),  # poolcli has its own remote stores
    # A job only links kernels. Another process compiles them.
    "llvmlite.binding": UnusedModules(
        unconditional=tuple(
            f"llvmlite.binding.{name}"
            for name in (
                *("analysis", "context", "executionengine", "linker", "module"),
                *("newpassmanagers", "object_file", "options", "typeref", "value"),
            )
        )
    ),
}


class _PlaceholderModule(ModuleType):
    """A module in which every public name is None."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


def configure_interpreter() -> None:
    """Tune thread switching and garbage collection for a short process. Call it before NumPy is imported."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # nothing here uses BLAS, and its threads start slowly
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    gc.freeze()
    gc.set_threshold(_STARTUP_GC_THRESHOLD)


@contextmanager
def block_imports(unused: UnusedModules) -> Iterator[None]:
    """Keep the `unused` modules from loading within the block, and then restore `sys.modules`.

    An optional module raises ImportError, and an unconditional one is a placeholder. A loaded module is not affected.
    """
    placeholders: dict[str, ModuleType | None] = dict.fromkeys(unused.optional)
    placeholders |= {name: _PlaceholderModule(name) for name in unused.unconditional}
    blocked_names = placeholders.keys() - sys.modules.keys()
    for name in blocked_names:
        sys.modules[name] = placeholders[name]  # type: ignore[assignment]
    try:
        yield
    finally:
        for name in blocked_names:
            del sys.modules[name]


def import_library(name: str) -> None:
    """Import the library `name` without its UNUSED_MODULES. If it is missing, the module that needs it reports that."""
    with block_imports(UNUSED_MODULES[name]), suppress(ImportError):
        import_module(name)


def _detect_format(location: Location) -> Format | None:
    """Return the format of `location` by its suffix or its local content, or None. The job reports any error."""
    from poolcli.formats.catalog import FORMATS

    if location.format is not None:
        return location.format
    if os.path.isfile(location.path) or os.path.isdir(location.path):  # opening a pipe would block
        with suppress(OSError):
            for file_format in FORMATS:
                if file_format.has_matching_content and file_format.has_matching_content(location.path):
                    return file_format
    return None


def import_format_libraries(locations: Sequence[Location]) -> None:
    """Import the libraries that read or write `locations`, before a format module imports them in full."""
    first_location_by_suffix = {location.suffix: location for location in reversed(locations)}
    file_formats = map(_detect_format, first_location_by_suffix.values())
    libraries = {file_format.library for file_format in file_formats if file_format and file_format.library}
    for library in sorted(libraries):  # nibabel first, since it would use a pydicom that is loaded
        import_library(library)
