"""Spatial transforms. Each maps world positions of the output to world positions of the input, in RAS mm."""

from typing import NamedTuple

from poolcli.model.boxes import Array
from poolcli.model.volume import VolumeMetadata


class AffineTransform(NamedTuple):
    """The transform `point -> matrix @ point`."""

    matrix: Array  # 4x4 and invertible


class DisplacementField(NamedTuple):
    """The transform `point -> point + vector_matrix @ vector(point)`.

    Vectors are interpolated linearly, and are 0 outside the field. The voxels come from a separate source.
    """

    volume: VolumeMetadata  # its spatial axes, and then one axis with a vector component for each of them
    vector_matrix: Array  # 3x3; converts a vector to RAS mm
    path: str = ""  # of its file, for error messages


type Transform = AffineTransform | DisplacementField
