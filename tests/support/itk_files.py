"""Writes NRRD and MetaImage files with given header fields, and reads them with poolcli."""

from pathlib import Path

import numpy as np

import poolcli
from poolcli.formats.locations import Location
from poolcli.formats.registry import open_source
from poolcli.model.volume import VolumeMetadata
from poolcli.model.world import compute_world_affine
from tests.support import files

VOLUME = files.make_noise((6, 8, 10))
VOXEL_BYTES = VOLUME.tobytes("F")
FROM_LPS = np.diag([-1, -1, 1, 1])


def save_nrrd(fields, array=VOLUME, name="in.nrrd"):
    sizes = " ".join(map(str, array.shape))
    header = f"NRRD0005\ntype: short\ndimension: {array.ndim}\nsizes: {sizes}\nendian: little\nencoding: raw\n"
    Path(name).write_bytes(f"{header}{fields}\n\n".encode() + array.tobytes("F"))
    return name


def save_metaimage(fields, array=VOLUME, data=None):
    sizes = " ".join(map(str, array.shape))
    header = f"NDims = {array.ndim}\nDimSize = {sizes}\nElementType = MET_SHORT\n{fields}\nElementDataFile = LOCAL\n"
    Path("in.mha").write_bytes(header.encode() + (data or array.tobytes("F")))
    return "in.mha"


def read_metadata(name) -> VolumeMetadata:
    with open_source(Location(name)) as source:
        return source.volume


def read_lps_affine(name):
    """Return the affine from indices to LPS, in mm."""
    return FROM_LPS @ compute_world_affine(read_metadata(name))


def build_affine(steps, origin=(0, 0, 0)):
    """Return the affine with these spacings, or with these rows as the axes' steps."""
    affine = np.eye(4)
    affine[:3, :3] = np.diag(steps) if np.ndim(steps) == 1 else np.transpose(steps)
    affine[:3, 3] = origin
    return affine


def pool_average(source, output="out.nrrd", **options):
    poolcli.pool_file(source, output, "avg", kernel=2, force=True, **options)
    return output
