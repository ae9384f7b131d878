"""Recognizes known formats that are not read, so that the error names the format and a way to convert it."""

import os
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress

from poolcli.errors import PoolError
from poolcli.formats.catalog import DICOM_PREFIX_BYTES, ZARR_NODE_FILES
from poolcli.formats.locations import Location
from poolcli.storage.inputs import InputFile
from poolcli.storage.paths import join_path
from poolcli.storage.registry import is_file

type _Description = tuple[str, str]  # the format's title, and the remedy

_BIO_FORMATS_HINT = "convert it to OME-Zarr with bioformats2raw"
_N5 = ("N5", "export it as OME-Zarr or HDF5, or copy it to Zarr with tensorstore")
_PRECOMPUTED = ("Neuroglancer precomputed", "copy it to Zarr with tensorstore's neuroglancer_precomputed driver")
_PAR_REC = ("Philips PAR/REC", "convert it with dcm2niix")
_INTERFILE = ("Interfile", "convert it with medcon -c nifti")
_ECAT = ("ECAT", "convert it with dcm2niix")
_MINC = ("MINC", "convert it with mnc2nii")
_RAW = (
    "raw voxels without a header",
    "describe them in a .nhdr or .mhd header and name that, or pass a numpy.memmap to poolcli.convert_file",
)

# No readable file has one of these suffixes.
_FORMATS_BY_SUFFIX: dict[str, _Description] = {
    ".czi": ("Zeiss CZI", _BIO_FORMATS_HINT),
    ".zvi": ("Zeiss ZVI", _BIO_FORMATS_HINT),
    ".nd2": ("Nikon ND2", _BIO_FORMATS_HINT),
    **dict.fromkeys((".lif", ".lof", ".xlef"), ("Leica LIF", _BIO_FORMATS_HINT)),
    ".vsi": ("Olympus VSI", _BIO_FORMATS_HINT),
    **dict.fromkeys((".oib", ".oir", ".oif"), ("an Olympus format", _BIO_FORMATS_HINT)),
    **dict.fromkeys((".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".qptiff"), ("a whole-slide image", _BIO_FORMATS_HINT)),
    ".isyntax": ("Philips iSyntax", "convert it with isyntax2raw"),
    **dict.fromkeys((".dv", ".r3d"), ("DeltaVision", _BIO_FORMATS_HINT)),
    **dict.fromkeys((".ics", ".ids"), ("Image Cytometry Standard", _BIO_FORMATS_HINT)),
    **dict.fromkeys((".am", ".amiramesh"), ("AmiraMesh", _BIO_FORMATS_HINT)),
    **dict.fromkeys((".dm3", ".dm4"), ("Gatan DM3/DM4", "convert it with IMOD's dm2mrc")),
    ".eer": ("an EER movie", "render its frames as TIFF with relion_convert_to_tiff"),
    ".n5": _N5,
    ".precomputed": _PRECOMPUTED,
    ".par": _PAR_REC,
    ".mnc.gz": _MINC,
    **dict.fromkeys((".head", ".brik", ".brik.gz", ".brik.bz2"), ("AFNI BRIK/HEAD", "convert it with 3dAFNItoNIFTI")),
    **dict.fromkeys((".mif", ".mif.gz", ".mih"), ("MRtrix's format", "convert it with mrconvert")),
    **dict.fromkeys((".hv", ".h33", ".i33"), _INTERFILE),
    **dict.fromkeys((".vtk", ".vti", ".gipl"), ("a format of VTK's or ITK's", "save it as NRRD in 3D Slicer")),
    **dict.fromkeys((".fits", ".fits.gz"), ("FITS", "save it as TIFF in Fiji")),
    ".gii": ("GIFTI, a surface", "map it into a volume with wb_command"),
    **dict.fromkeys((".jpg", ".jpeg", ".jp2", ".bmp", ".gif", ".webp"), ("a 2D image format", "save it as TIFF")),
    **dict.fromkeys((".avi", ".mp4", ".mov"), ("a video", "save its frames as TIFF with ffmpeg")),
    **dict.fromkeys((".nii.bz2", ".nii.xz"), ("NIfTI in bzip2 or xz", "decompress it, or use gzip or zstd")),
    **dict.fromkeys((".tar", ".tar.gz", ".tgz", ".7z"), ("an archive", "unpack it")),
    ".zip": ("an archive", "unpack it, or end its name in .zarr.zip if it holds Zarr"),
}
# DICOM and HDF5 files may have any suffix, these included.
_FORMATS_BY_GENERIC_SUFFIX = {
    **dict.fromkeys((".raw", ".raw.gz", ".bin", ".vol"), _RAW),
    **dict.fromkeys((".v", ".ecat"), _ECAT),
}
_FORMATS_BY_SIGNATURE = {
    b"!INTERFILE": _INTERFILE,
    b"MATRIX7": _ECAT,
    b"ENVI": ("ENVI", "convert it with gdal_translate"),
}
# The metadata file of each directory format, and a key that it has.
_DIRECTORY_FORMATS = (
    ("attributes.json", rb'"(n5|blockSize|downsamplingFactors|scales|multiScale)"', _N5),
    ("info", rb'"scales"', _PRECOMPUTED),
)
_METADATA_PREFIX_BYTES = 2**16
HDF5_SIGNATURE = b"\x89HDF"
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def _make_error(description: _Description) -> PoolError:
    title, hint = description
    return PoolError(f"is {title}, which poolcli does not read; {hint}")


def validate_suffix(file_name: str) -> None:
    """Raise PoolError if `file_name` has the suffix of a format that is not read."""
    for suffix, description in _FORMATS_BY_SUFFIX.items():
        if file_name.lower().endswith(suffix):
            raise _make_error(description)


def validate_directory(path: str) -> None:
    """Raise PoolError if the local or remote directory `path` has the metadata file of a format that is not read."""
    for member_name, key_pattern, description in _DIRECTORY_FORMATS:
        if is_file(member_path := join_path(path, member_name)):
            with suppress(OSError), InputFile(member_path) as member_file:
                if re.search(key_pattern, member_file.file.read(_METADATA_PREFIX_BYTES)):
                    raise _make_error(description)


def _read_prefix(path: str | None) -> bytes:
    """Return the first bytes of the regular file at `path`, or none if it cannot be read."""
    if path and os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return file.read(DICOM_PREFIX_BYTES)
    return b""


def _find_sibling(path: str, suffixes: Iterable[str]) -> str | None:
    """Return an existing file whose name is `path` with one of `suffixes`, in lower or upper case, as its suffix."""
    stem = os.path.splitext(path.removesuffix(".gz"))[0]
    candidates = (stem + spelling for suffix in suffixes for spelling in (suffix, suffix.upper()))
    return next(filter(os.path.isfile, candidates), None)


def _validate_local_file(location: Location) -> None:
    path = location.path
    prefix = _read_prefix(_find_sibling(path, [".hdr"]) if location.suffix == ".img" else path)
    for signature, description in _FORMATS_BY_SIGNATURE.items():
        if prefix.lstrip().upper().startswith(signature):
            raise _make_error(description)
    if location.suffix == ".rec" and _find_sibling(path, [".par"]):
        raise _make_error(_PAR_REC)
    if location.suffix == ".mnc" and prefix.startswith(b"CDF"):
        raise _make_error(_MINC)
    if location.suffix or prefix.startswith(HDF5_SIGNATURE) or prefix[128:] == b"DICM":
        return
    if prefix.startswith(_TIFF_SIGNATURES):
        raise PoolError("is TIFF, but its suffix is not; rename it to end in .tif")
    if header_path := _find_sibling(path, [".nhdr", ".mhd"]):
        raise PoolError(f"is the data file of a detached header; name {shlex.quote(header_path)} instead")
    validate_generic_suffix(location.name)


def validate_generic_suffix(file_name: str) -> None:
    """Raise PoolError if `file_name`, of a file that is neither DICOM nor HDF5, suggests a format that is not read."""
    for suffix, description in _FORMATS_BY_GENERIC_SUFFIX.items():
        if file_name.lower().endswith(suffix):
            raise _make_error(description)


def validate_unreadable_input(location: Location) -> None:
    """Raise PoolError if `location`, which a reader rejected, is a local file or directory of a known format."""
    path = location.path
    if not location.suffix:
        validate_suffix(location.name)  # it takes precedence over the content
    if os.path.isfile(path):
        _validate_local_file(location)
    elif os.path.isdir(path) and not any(os.path.isfile(os.path.join(path, name)) for name in ZARR_NODE_FILES):
        validate_directory(path)
