"""The content of a transform file, as each reader returns it."""

from typing import Literal, NamedTuple

from poolcli.formats.base import Source
from poolcli.model.boxes import Array, Shape
from poolcli.model.transforms import DisplacementField

# The coordinates that a transform maps. Those of ITK are converted from LPS to RAS.
type Convention = Literal["itk", "ras", "fsl"]


class OpenField(NamedTuple):
    """A displacement field, and the source of its vectors: float32 or float64, without scaling."""

    field: DisplacementField
    source: Source


class Grid(NamedTuple):
    """A 3-D voxel grid."""

    shape: Shape
    affine: Array  # from voxel indices to RAS mm


class TransformContent(NamedTuple):
    """The transforms of one file. They map points of the output to points of the input."""

    components: list[Array | OpenField]  # invertible 4x4 matrices and fields, in the order in which they apply
    convention: Convention
    dimension: int | None = None  # None if the format serves for both 2-D and 3-D
    grids: tuple[Grid, Grid] | None = None  # of the input and the output that it was made for, if it records them
