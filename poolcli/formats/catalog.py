"""The table of file formats. Code outside this package tests a format's attributes, never its name."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from typing import NamedTuple


class Format(NamedTuple):
    """One file format. Its modules are imported only when a file needs them."""

    title: str
    reader_module: str | None = None  # it defines open_source(location, snapshot)
    # It defines make_sink(output, volume, request), and with `is_directory` or `has_datasets` also
    # list_replaced_resources(output, may_replace).
    writer_module: str | None = None
    writable_suffixes: tuple[str, ...] = ()  # longest first
    # Maps each suffix that is only read to the suffix of the corresponding file in an output directory.
    read_only_suffixes: Mapping[str, str] = {}
    has_matching_content: Callable[[str], bool] | None = None  # tests a directory, or a file with an unknown suffix
    single_file_suffixes: tuple[str, ...] = ()  # a volume with one of these suffixes depends on no other file
    is_directory: bool = False
    has_datasets: bool = False  # an output is one dataset in a file that may contain others
    supports_levels: bool = False  # one path can contain all levels of a pyramid
    # With these suffixes only, one file can contain levels that are reduced in x and y alone.
    planar_pyramid_suffixes: tuple[str, ...] = ()
    compressions: tuple[str, ...] = ()  # the values of --compression; if empty, the suffix decides
    is_chunked: bool = False
    is_display_image: bool = False  # a rendering for display, which does not keep the values
    drops_orientation: bool = False  # it stores a spacing and an origin, but no rotation or flip
    is_ome: bool = False  # it takes --ngff and --shards, copies label images, and can be written to S3
    dtype_fallbacks: Mapping[str, str] = {}  # maps each type that it cannot store to the nearest that it can
    supports_resume: bool = False
    prefers_int32_indices: bool = False  # its common readers do not support int64
    library: str | None = None  # a package that the command imports in advance, without its unused dependencies
    library_bytes: int = 0  # the memory of its libraries, in addition to every process's baseline

    @property
    def suffixes(self) -> tuple[str, ...]:
        """All suffixes of the format, writable ones first."""
        return *self.writable_suffixes, *self.read_only_suffixes

    @property
    def default_suffix(self) -> str:
        """The output suffix for an input that has no suffix."""
        return (*self.writable_suffixes, *self.read_only_suffixes.values())[0]


ZARR_NODE_FILES = ("zarr.json", ".zarray", ".zgroup")
DICOM_PREFIX_BYTES = 132  # bytes: the preamble, and "DICM"
_MAX_SNIFFED_FILES = 200  # in one directory


def has_dicom_signature(prefix: bytes) -> bool:
    """Return whether the bytes `prefix` begin a DICOM file. One with no preamble begins with group 2 or 8."""
    starts_with_tag = prefix[:2] in (b"\2\0", b"\x08\0") and prefix[3:4] == b"\0" and prefix[2] < 0x20
    return prefix[128:] == b"DICM" or starts_with_tag


def is_zarr_node(path: str) -> bool:
    """Return whether the directory `path` is a Zarr array or group."""
    return any(os.path.isfile(os.path.join(path, name)) for name in ZARR_NODE_FILES)


def _contains_dicom(path: str) -> bool:
    from poolcli.storage.store import iter_visible_files

    file_paths = iter_visible_files(path, recurse=True) if os.path.isdir(path) else [path]
    for file_path in islice(file_paths, _MAX_SNIFFED_FILES):
        with suppress(OSError), open(file_path, "rb") as file:
            if has_dicom_signature(file.read(DICOM_PREFIX_BYTES)):
                return True
    return False


def _contains_tiff(path: str) -> bool:
    names = os.listdir(path) if os.path.isdir(path) else []
    return any(name.lower().endswith(TIFF.suffixes) and not name.startswith(".") for name in names)


HDF5 = Format(
    title="HDF5",
    reader_module="poolcli.formats.hdf5.source",
    writer_module="poolcli.formats.hdf5.sink",
    writable_suffixes=(".h5", ".hdf5", ".hdf", ".he5", ".nxs", ".nc"),
    read_only_suffixes={".mat": ".h5", ".mnc": ".h5"},
    has_datasets=True,
    supports_levels=True,
    compressions=("none", "gzip", "lzf", "zstd", "blosc", "lz4"),
    is_chunked=True,
)
_WIDE_INTEGERS = ("uint32", "int64", "uint64")
TIFF: Format = Format(
    title="TIFF",
    reader_module="poolcli.formats.tiff.source",
    writer_module="poolcli.formats.tiff.sink",
    writable_suffixes=(".ome.tif", ".ome.tiff", ".tif", ".tiff"),
    read_only_suffixes=dict.fromkeys((".ome.btf", ".btf", ".tf8", ".lsm", ".companion.ome"), ".ome.tif"),
    has_matching_content=_contains_tiff,
    planar_pyramid_suffixes=(".ome.tif", ".ome.tiff"),
    compressions=("none", "gzip", "zstd", "lzw"),
    drops_orientation=True,
    prefers_int32_indices=True,
    dtype_fallbacks={"int64": "int32", "uint64": "uint32"},
    library_bytes=16 * 2**20,
)
ZARR = Format(
    title="Zarr",
    library="zarr",
    reader_module="poolcli.formats.zarr.source",
    writer_module="poolcli.formats.zarr.sink",
    writable_suffixes=(".ome.zarr", ".zarr"),
    read_only_suffixes={".ome.zarr.zip": ".ome.zarr", ".zarr.zip": ".zarr", ".ozx": ".ome.zarr"},
    has_matching_content=is_zarr_node,
    is_directory=True,
    supports_levels=True,
    compressions=("none", "gzip", "zstd", "blosc", "lz4"),
    is_chunked=True,
    is_ome=True,
    supports_resume=True,
    library_bytes=16 * 2**20,
)
DICOM = Format(
    title="DICOM",
    library="pydicom",
    reader_module="poolcli.formats.dicom.source",
    read_only_suffixes=dict.fromkeys((".dcm", ".dicom", ".ima"), ".nii.gz"),
    has_matching_content=_contains_dicom,
    library_bytes=24 * 2**20,
)
NIFTI = Format(
    title="NIfTI",
    library="nibabel",
    reader_module="poolcli.formats.nifti.source",
    writer_module="poolcli.formats.nifti.sink",
    writable_suffixes=(".nii.gz", ".nii.zst", ".nii"),
    read_only_suffixes={".hdr.gz": ".nii.gz", ".img.gz": ".nii.gz", ".hdr": ".nii", ".img": ".nii"},
    single_file_suffixes=(".nii.gz", ".nii.zst", ".nii"),
    prefers_int32_indices=True,
)
FORMATS = (
    NIFTI,
    HDF5,
    Format(
        title="NPY",
        reader_module="poolcli.formats.npy",
        writer_module="poolcli.formats.npy",
        writable_suffixes=(".npy",),
        read_only_suffixes={".npz": ".npy"},
        single_file_suffixes=(".npy", ".npz"),
    ),
    ZARR,
    DICOM,
    TIFF,
    Format(
        title="NRRD",
        reader_module="poolcli.formats.nrrd.image",
        writer_module="poolcli.formats.nrrd.image",
        writable_suffixes=(".seg.nrrd", ".nrrd"),
        read_only_suffixes={".nhdr": ".nrrd"},
        compressions=("none", "gzip"),
    ),
    Format(
        title="MetaImage",
        reader_module="poolcli.formats.metaimage",
        writer_module="poolcli.formats.metaimage",
        writable_suffixes=(".mha",),
        read_only_suffixes={".mhd": ".mha"},
        compressions=("none", "gzip"),
    ),
    Format(
        title="MGH",
        library="nibabel",
        reader_module="poolcli.formats.mgh",
        writer_module="poolcli.formats.mgh",
        writable_suffixes=(".mgz", ".mgh"),
        read_only_suffixes={".mgh.gz": ".mgz"},
        single_file_suffixes=(".mgz", ".mgh"),
        prefers_int32_indices=True,
        dtype_fallbacks={"float64": "float32"} | dict.fromkeys(_WIDE_INTEGERS, "int32"),
    ),
    Format(
        title="MRC",
        reader_module="poolcli.formats.mrc.image",
        writer_module="poolcli.formats.mrc.image",
        writable_suffixes=(".mrc", ".map", ".rec", ".mrcs", ".st", ".ali"),
        read_only_suffixes=dict.fromkeys((".mrc.gz", ".map.gz", ".ccp4"), ".mrc")
        | {".mrcs.gz": ".mrcs", ".st.gz": ".st"},
        single_file_suffixes=(".mrc", ".map", ".mrcs", ".st", ".ali", ".mrc.gz", ".map.gz"),
        drops_orientation=True,
        dtype_fallbacks={
            "float64": "float32",
            "int32": "int16",
            "int64": "int16",
            "uint32": "uint16",
            "uint64": "uint16",
        },
    ),
    Format(title="Imaris", reader_module="poolcli.formats.hdf5.imaris", read_only_suffixes={".ims": ".h5"}),
    Format(
        title="BigDataViewer", reader_module="poolcli.formats.hdf5.bigdataviewer", read_only_suffixes={".xml": ".h5"}
    ),
    Format(title="PNG", writer_module="poolcli.formats.png", writable_suffixes=(".png",), is_display_image=True),
)
FALLBACK_FORMAT = HDF5  # HDF5 has many suffixes, so it is tried on any file that no other format matches
READABLE_FORMATS_TEXT = ", ".join(row.title for row in FORMATS if row.reader_module)

WRITABLE_SUFFIXES_TEXT = (
    ".nii.gz, .nii, .nii.zst, .h5, .nc, .npy, [.ome].zarr, [.ome].tif, .nrrd, .mha, .mgz, .mrc or .png"
)


def detect_local_format(path: str) -> Format | None:
    """Return the first format that recognizes the content of the local file or directory `path`."""
    for file_format in FORMATS:
        if file_format.has_matching_content and file_format.has_matching_content(path):
            return file_format
    return None
