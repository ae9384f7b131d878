"""The geometry of an operation: which input voxels each output depends on, for box and spherical windows."""

import math
from collections.abc import Sequence
from copy import copy
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import DTypeLike

from poolcli.errors import Option, PoolError, format_shape
from poolcli.model.boxes import Array, AxisMapping, Box, Shape, make_full_box
from poolcli.model.windows import AxisWindows

_MAX_BOUNDING_BOX_VOXELS = 2**23  # a radius of 100 voxels
_RADIUS_TOLERANCE_FACTOR = 1 + 1e-5  # so that a spacing rounded to float32 excludes no voxel on the surface

FRACTION_BITS = 32  # of a point's position. Positions are integers, so that all tiles round them alike.
OVERLAP_TABLE_BITS = 10


class Geometry(Protocol):
    """Maps boxes of output voxels to the boxes of input voxels that they depend on.

    An implementation subclasses this protocol, to inherit the members that are derived from `windows`.
    Instances are never modified, and compare by identity.
    """

    windows: tuple[AxisWindows, ...]  # one per axis; the identity on axes that are not pooled
    pooled_axes: tuple[int, ...]  # the pooled axes, in the order that per-axis options follow

    def __hash__(self) -> int:
        return id(self)

    @property
    def is_axis_aligned(self) -> bool:
        """Whether `windows` locate the inputs, each axis independently.

        If not, `windows` are the identity over the output, only `get_input_box` locates the inputs, and the input
        is accessed in no fixed order.
        """

    @property
    def is_separable(self) -> bool:
        """Whether each window is a whole box, which can be reduced axis by axis or as partial windows."""

    @property
    def input_shape(self) -> Shape:
        """The shape of the whole input."""

    def get_input_box(self, output_box: Box) -> Box:
        """Return the box of input voxels that `output_box` depends on."""

    def get_max_input_shape(self, output_shape: Shape) -> Shape:
        """Return an upper bound on the shape of `get_input_box`, for any box of `output_shape`."""

    @property
    def output_shape(self) -> Shape:
        """The shape of the whole output."""
        return tuple(axis_windows.window_count for axis_windows in self.windows)

    @property
    def reads_on_demand(self) -> bool:
        """Whether the input of a step depends on data, such as a displacement field.

        If so, `get_input_box` is the whole input, and the operation gets objects that read when they are sliced.
        It must then keep each read within the voxel count of `get_max_input_shape`.
        """
        return False

    @property
    def footprint(self) -> Array | None:
        """A boolean mask of the taps that count in the box of each window, or None if all do."""
        return None

    @property
    def max_tap_count(self) -> int:
        """The maximum number of voxels in one window."""
        return math.prod(axis_windows.max_tap_count for axis_windows in self.windows)

    @property
    def max_weight(self) -> int:
        """The maximum sum of the weights of one window."""
        return math.prod(axis_windows.max_weight for axis_windows in self.windows)

    @property
    def is_weighted(self) -> bool:
        """Whether the taps of a window have different weights."""
        return any(axis_windows.is_weighted for axis_windows in self.windows)

    @property
    def has_partial_voxels(self) -> bool:
        """Whether a window may cover a fraction of a voxel."""
        return self.is_weighted or not self.is_axis_aligned

    @property
    def has_only_full_windows(self) -> bool:
        """Whether every window contains the same number of whole voxels."""
        return all(axis_windows.are_all_full for axis_windows in self.windows)

    def count_intermediate_bytes(self, output_shape: Shape) -> int:
        """Return the size of the results between the input and a box of `output_shape`, which only a chain has."""
        return 0

    def get_window_length(self, axis: int) -> float:
        """Return the length of a window along `axis`, in input voxels."""
        axis_windows = self.windows[axis]
        return axis_windows.span / axis_windows.denominator if axis_windows.is_weighted else axis_windows.max_tap_count

    def get_output_box(self, input_box: Box) -> Box:
        """Return the box of those `windows` that overlap `input_box`."""
        return tuple(map(AxisWindows.get_output_range, self.windows, input_box, strict=True))

    def replace_windows(self, windows: Sequence[AxisWindows]) -> Self:
        """Return a copy with other `windows`."""
        geometry = copy(self)
        geometry.windows = tuple(windows)
        return geometry

    def crop_input(self) -> tuple[Self, Box]:
        """Return the same geometry over a box of the input that contains all that it reads, and that box."""
        return self, make_full_box(self.input_shape)

    def keeps_grid_of_mask(self, mask_shape: Sequence[int]) -> bool:
        """Return whether each masked voxel has its own output, which its unmasked neighbors would give a value."""
        masked_windows = [
            axis_windows for axis_windows, length in zip(self.windows, mask_shape, strict=True) if length > 1
        ]
        keeps_grid = all(axis_windows.keeps_grid for axis_windows in masked_windows)
        return keeps_grid and not all(axis_windows.is_identity for axis_windows in masked_windows)

    def get_indexed_axes(self, index_format: str) -> tuple[int, ...]:
        """Return the axes that a flat index in `index_format` spans."""
        return tuple(range(len(self.windows)) if index_format == "array" else sorted(self.pooled_axes))

    def get_index_strides(self, index_format: str) -> tuple[int, ...]:
        """Return the C-order stride of each axis in a flat index in `index_format`; 0 if it is not indexed."""
        axes = self.get_indexed_axes(index_format)
        return tuple(
            math.prod(self.windows[faster_axis].input_length for faster_axis in axes if faster_axis > axis)
            if axis in axes
            else 0
            for axis in range(len(self.windows))
        )

    def get_index_limit(self, index_format: str) -> int:
        """Return the exclusive upper bound of a flat index in `index_format`."""
        return math.prod(self.windows[axis].input_length for axis in self.get_indexed_axes(index_format))


class WindowGeometry(Geometry):
    """Separable windows: each output reduces the box that the `windows` of all axes span.

    `tie_order` is the orientation whose C order breaks ties in a mode, if that is not the input's orientation.
    """

    is_axis_aligned = True
    is_separable = True

    def __init__(
        self, windows: tuple[AxisWindows, ...], pooled_axes: tuple[int, ...], tie_order: AxisMapping | None = None
    ) -> None:
        self.windows = windows
        self.pooled_axes = pooled_axes
        self.tie_order = tie_order

    @property
    def input_shape(self) -> Shape:
        return tuple(axis_windows.input_length for axis_windows in self.windows)

    def get_input_box(self, output_box: Box) -> Box:
        return tuple(map(AxisWindows.get_input_range, self.windows, output_box, strict=True))

    def get_max_input_shape(self, output_shape: Shape) -> Shape:
        return tuple(map(AxisWindows.get_max_input_length, self.windows, output_shape, strict=True))


def unravel_indices(flat_indices: Array, geometry: Geometry, dtype: DTypeLike = np.int64) -> Array:
    """Convert `flat_indices` to coordinates along a new last axis. A negative index gives -1 in all coordinates."""
    strides = geometry.get_index_strides("flat")
    pooled_axes = sorted(geometry.pooled_axes)
    result = np.empty((*flat_indices.shape, len(pooled_axes)), dtype)
    remainder = flat_indices
    for position, axis in enumerate(pooled_axes):
        quotient = remainder // strides[axis]
        result[..., position] = quotient
        remainder = remainder - quotient * strides[axis]
    result[flat_indices < 0] = -1
    return result


def make_shape_mismatch_error(
    actual_shape: Sequence[int], expected_shape: Sequence[int], subject: str = ""
) -> PoolError:
    """Return the error for an input of unpooling that has the wrong shape. `subject` is a prefix that names it."""
    return PoolError(
        t"{subject}has shape {format_shape(actual_shape)}, but these windows give {format_shape(expected_shape)}; "
        t"use the window options and the {Option('index_format')} that were used for pooling"
    )


class Sphere(NamedTuple):
    """The voxels whose centers lie within a radius of the central voxel's."""

    half_widths: Shape  # of the bounding box along each axis of the volume, in voxels, excluding the central one
    axes: tuple[int, ...]
    steps: tuple[tuple[float, ...], ...]  # a column for each of `axes`: the vector of one voxel along it, in radii

    @classmethod
    def from_radius(cls, shape: Shape, axes: Sequence[int], steps: Array, radius: float) -> Self:
        """Return the sphere over `axes` of a volume of `shape`. `steps` has their voxel vectors, in `radius`' unit."""
        steps = steps / (radius * _RADIUS_TOLERANCE_FACTOR)
        voxel_radii = dict(zip(axes, np.linalg.norm(np.linalg.pinv(steps), axis=1), strict=True))
        half_widths = tuple(int(min(voxel_radii.get(axis, 0), length - 1)) for axis, length in enumerate(shape))
        voxel_count = math.prod(2 * half_width + 1 for half_width in half_widths)
        if voxel_count > _MAX_BOUNDING_BOX_VOXELS:
            raise PoolError(
                t"{Option('radius')} gives a sphere whose bounding box has {voxel_count:,} voxels, above the maximum "
                t"{_MAX_BOUNDING_BOX_VOXELS:,} (a radius of 100 voxels); "
                t"use {Option('kernel')} with {Option('sliding', True)} instead"
            )
        return cls(half_widths=half_widths, axes=tuple(axes), steps=tuple(map(tuple, steps.tolist())))

    @property
    def offsets(self) -> Box:
        """The bounding box, relative to the center."""
        return tuple(range(-half_width, half_width + 1) for half_width in self.half_widths)

    @property
    def footprint(self) -> Array:
        """Whether each voxel of the bounding box is in the sphere."""
        return _compute_footprint(self)

    @property
    def tap_count(self) -> int:
        """The number of voxels in the sphere."""
        return _count_taps(self)


@lru_cache(maxsize=2)
def _count_taps(sphere: Sphere) -> int:
    return int(np.count_nonzero(sphere.footprint))


@lru_cache(maxsize=2)
def _compute_footprint(sphere: Sphere) -> Array:
    """Return the footprint of `sphere`. It is computed one slice at a time, to keep the float arrays small."""
    footprint = np.empty([len(axis_offsets) for axis_offsets in sphere.offsets], bool)
    offsets: list[Any] = list(np.ix_(*sphere.offsets))
    longest_axis = int(np.argmax(sphere.half_widths))
    for index, offset in enumerate(offsets[longest_axis].ravel()):
        offsets[longest_axis] = offset
        coordinates = (
            sum(step * offsets[axis] for step, axis in zip(row, sphere.axes, strict=True)) for row in sphere.steps
        )
        slice_index = (*[slice(None)] * longest_axis, slice(index, index + 1))
        footprint[slice_index] = sum(coordinate**2 for coordinate in coordinates) <= 1
    return footprint


def find_footprint_rows(footprint: Array, axis: int) -> tuple[Array, Array]:
    """Return the first index and the length of each row of the convex `footprint` along `axis`.

    Both arrays have the shape of `footprint`, with a length of 1 on `axis`. An empty row has length 0.
    """
    return footprint.argmax(axis, keepdims=True), footprint.sum(axis, keepdims=True)


class SphereGeometry(WindowGeometry):
    """A spherical window centered on every voxel. `windows` span the bounding box of `sphere`."""

    is_separable = False

    def __init__(self, windows: tuple[AxisWindows, ...], pooled_axes: tuple[int, ...], sphere: Sphere) -> None:
        super().__init__(windows, pooled_axes)
        self.sphere = sphere

    @property
    def footprint(self) -> Array:
        return self.sphere.footprint

    @property
    def max_tap_count(self) -> int:
        return self.sphere.tap_count

    @property
    def max_weight(self) -> int:
        return self.sphere.tap_count
