"""Writes and reads volumes with each format's own library."""

import os
import shutil
import zlib
from pathlib import Path

import h5py
import mrcfile
import nibabel
import nrrd
import numpy as np
import tifffile
import zarr
from nibabel.affines import from_matvec
from nibabel.eulerangles import euler2mat

import poolcli
from poolcli.formats.locations import parse_input_location
from poolcli.formats.registry import open_source
from poolcli.model.volume import VolumeMetadata
from tests.support import dicom_files
from tests.support.dicom_files import save_datasets

SOURCES = [
    "c.npy",
    "f.npy",
    "in.npz",
    "in.nii",
    "in.nii.gz",
    "in.nii.zst",
    "plain.h5",
    "gzip.h5",
    "lzf.h5",
    "v2.zarr",
    "v3.zarr",
    "sharded.zarr",
]
SINKS = ["out.npy", "out.nii", "out.nii.gz", "out.nii.zst", "out.h5", "out.zarr"]
# These hold only volumes of three axes and of the common types.
IMAGE_SOURCES = [
    *("in.nrrd", "gzip.nrrd", "in.nhdr", "in.mha", "gzip.mha", "in.mgh", "in.mgz", "in.mrc", "in.map.gz"),
    *("in.tif", "lzw.tif", "zstd.tif", "in.ome.tif", "slices", "series", "in.zarr.zip", "v06.ome.zarr"),
]
IMAGE_SINKS = ["out.nrrd", "out.mha", "out.mgz", "out.mgh", "out.mrc", "out.tif", "out.ome.tif"]
_TIFF_STORAGE = {"lzw.tif": {"compression": "lzw", "tile": (16, 16)}, "zstd.tif": {"compression": "zstd"}}
_META_TYPES = {"u1": "UCHAR", "i2": "SHORT", "u2": "USHORT", "i4": "INT", "f4": "FLOAT", "f8": "DOUBLE"}

OBLIQUE_AFFINE = from_matvec(euler2mat(0.3, -0.2, 0.1) * [-0.8, 1.0, 1.6], [40, -30, 12])


def save_volume(name, array, chunks=None, affine=None):
    """Write `array` in the format and storage that `name` selects, with a spacing of 1 mm, and return `name`."""
    chunks = chunks or tuple(max(1, min(n, 1 + n // 3)) for n in array.shape)
    attributes = {"resolution": [1.0] * array.ndim, "units": "mm"}
    if name.endswith(".npy"):
        np.save(name, np.asarray(array, order="F" if name.startswith("f") else "C"))
    elif name.endswith(".npz"):
        np.savez_compressed(name, volume=array)
    elif ".nii" in name:
        nibabel.save(nibabel.Nifti1Image(array, np.eye(4) if affine is None else affine, dtype=array.dtype), name)
    elif name.endswith(".h5"):
        codec = name.removesuffix(".h5")
        storage = {"chunks": chunks, "compression": codec, "shuffle": True} if codec in ("gzip", "lzf") else {}
        with h5py.File(name, "w") as file:
            file.create_dataset("volume", data=array, **storage).attrs.update(attributes)
    elif name == "v06.ome.zarr":
        _save_ome_zarr_06(name, array, chunks, np.eye(4) if affine is None else affine)
    elif not name.endswith(".zarr"):
        _save_image(name, array, np.eye(4) if affine is None else affine)
    else:
        shards = tuple(2 * size for size in chunks) if name.startswith("sharded") else None
        version = 2 if name.startswith("v2") else 3
        zarr.create_array(name, data=array, chunks=chunks, shards=shards, zarr_format=version, attributes=attributes)
    return name


def _save_ome_zarr_06(name, array, chunks, affine):
    """Write an image with the axes x, y, z, whose intrinsic system counts voxels and maps into a world by `affine`."""
    axes = [{"name": axis_name, "type": "space", "unit": "millimeter"} for axis_name in "xyz"]
    to_intrinsic = {"type": "identity", "input": {"path": "0"}, "output": {"name": "voxels"}}
    to_world = {"type": "affine", "input": {"name": "voxels"}, "output": {"name": "world"}}
    multiscale = {
        "coordinateSystems": [{"name": "voxels", "axes": axes}, {"name": "world", "axes": axes}],
        "datasets": [{"path": "0", "coordinateTransformations": [to_intrinsic]}],
        "coordinateTransformations": [to_world | {"affine": affine[:3].tolist()}],
    }
    group = zarr.create_group(name, attributes={"ome": {"version": "0.6", "multiscales": [multiscale]}})
    group.create_array("0", data=array, chunks=chunks, dimension_names=list("xyz"))


def _save_image(name, array, affine):
    is_compressed = name.startswith("gzip") or name.endswith(".gz")
    if name.endswith((".nrrd", ".nhdr")):
        geometry = {"space": "RAS", "space directions": affine[:3, :3].T, "space origin": affine[:3, 3]}
        nrrd.write(name, array, geometry | {"encoding": "gzip" if is_compressed else "raw"})
    elif name.endswith(".mha"):
        header = f"NDims = 3\nDimSize = {' '.join(map(str, array.shape))}\nElementSpacing = 1 1 1\n"
        header += f"ElementType = MET_{_META_TYPES[array.dtype.str[1:]]}\nCompressedData = {is_compressed}\n"
        body = zlib.compress(array.tobytes("F")) if is_compressed else array.tobytes("F")
        Path(name).write_bytes(f"{header}ElementDataFile = LOCAL\n".encode() + body)
    elif name.endswith((".mgh", ".mgz")):
        nibabel.save(nibabel.MGHImage(array, affine), name)
    elif name.endswith((".mrc", ".map.gz")):
        with mrcfile.new(name, array, compression="gzip" if is_compressed else None) as file:
            file.voxel_size = 1e7
    elif name.endswith(".tif"):
        storage = _TIFF_STORAGE.get(name, {})
        tifffile.imwrite(name, array, photometric="minisblack", metadata={"axes": "ZYX"}, **storage)
    elif name.endswith(".zarr.zip"):
        shutil.make_archive(name.removesuffix(".zip"), "zip", save_volume("unzipped.zarr", array))
        shutil.rmtree("unzipped.zarr")
    elif name == "slices":
        os.mkdir(name)
        for number, plane in enumerate(array):
            tifffile.imwrite(f"{name}/z{number}.tif", plane, compression="zlib")
    else:
        dicom_files.save_series(name, array)


def _load_metaimage(path):
    header, _, body = Path(path).read_bytes().partition(b"ElementDataFile = LOCAL\n")
    fields = dict(line.split(" = ", 1) for line in header.decode().splitlines())
    dtype = next(code for code, name in _META_TYPES.items() if fields["ElementType"] == f"MET_{name}")
    body = zlib.decompress(body) if fields.get("CompressedData") == "True" else body
    return np.frombuffer(body, dtype).reshape([int(size) for size in fields["DimSize"].split()], order="F")


def save_scaled_nifti(name, stored, slope, intercept):
    image = nibabel.Nifti1Image(stored, np.eye(4))
    image.header.set_slope_inter(slope, intercept)
    nibabel.save(image, name)
    return name


def load_volume(name):
    path, _, dataset = name.partition(":")
    if path.endswith(".npy"):
        return np.load(path)
    if ".nii" in path:
        return np.asanyarray(nibabel.load(path, mmap=False).dataobj)
    if path.endswith((".mgh", ".mgz")):
        stored = np.asanyarray(nibabel.load(path, mmap=False).dataobj)
        return stored.astype(stored.dtype.newbyteorder("="))
    if path.endswith(".nrrd"):
        return nrrd.read(path)[0]
    if path.endswith(".mha"):
        return _load_metaimage(path)
    if path.endswith(".mrc"):
        return mrcfile.read(path)
    if path.endswith(".tif"):
        return tifffile.imread(path)
    if path.endswith(".h5"):
        with h5py.File(path) as file:
            return file[dataset or max(file, key=lambda key: file[key].ndim)][()]
    return zarr.open_array(path + (dataset or "/0" * path.endswith(".ome.zarr")), mode="r")[...]


def read_with_poolcli(source):
    """Return the voxels of `source` as poolcli reads them."""
    poolcli.convert_file(source, "out.npy", force=True)
    return load_volume("out.npy")


def make_noise(shape, dtype="i2", seed=0):
    return np.random.default_rng(seed).integers(0, 120, shape).astype(dtype)


def split_into_windows(array, factor):
    """Return non-overlapping windows of `factor` voxels, each flattened into the last axis."""
    factors = np.broadcast_to(factor, array.ndim)
    counts = [n // f for n, f in zip(array.shape, factors, strict=True)]
    cropped = array[tuple(slice(c * f) for c, f in zip(counts, factors, strict=True))]
    split = cropped.reshape([size for pair in zip(counts, factors, strict=True) for size in pair])
    return split.transpose(*range(0, split.ndim, 2), *range(1, split.ndim, 2)).reshape(*counts, -1)


def compute_mode(windows):
    """Return the most frequent value along the last axis; the first in a tie."""
    counts = (windows[..., :, None] == windows[..., None, :]).sum(-1)
    return np.take_along_axis(windows, counts.argmax(-1)[..., None], -1)[..., 0]


def convert_datasets(datasets):
    return read_with_poolcli(save_datasets("series", datasets))


def read_volume(name) -> VolumeMetadata:
    with open_source(parse_input_location(name)) as source:
        return source.volume


MRC_VOLUME = make_noise((4, 6, 8), "f4")


def save_mrc(name="in.mrc", array=MRC_VOLUME, extended_header=b"", patches=None, **fields):
    """Write a file with spacings 1, 2 and 3 along X, Y and Z. `patches` maps header offsets to bytes."""
    with mrcfile.new(name, array, overwrite=True) as file:
        file.voxel_size = 1, 2, 3
        file.set_extended_header(np.frombuffer(extended_header, "u1"))
        for field, value in fields.items():
            file.header[field] = value
    content = bytearray(Path(name).read_bytes())
    for offset, patch in (patches or {}).items():
        content[offset : offset + len(patch)] = patch
    Path(name).write_bytes(content)
    return name
