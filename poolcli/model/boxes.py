"""Boxes of voxels, the regular grids that partition them, and mappings between the axes of two views."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from poolcli.errors import Option, PoolError

type Array = NDArray[Any]
DType = np.dtype[Any]
type Box = tuple[range, ...]  # an index range for each axis
type Shape = tuple[int, ...]
type CellIndex = tuple[int, ...]  # of a cell in a regular grid
type AxisOrder = tuple[int, ...]  # the axes, from the slowest-varying in storage to the fastest

_STRIP_VOXEL_COUNT = 2**12  # per strip of a transposing copy, so that its source and destination fit the L1 cache
_MIN_STRIP_WIDTH = 8
_MIN_STRIPED_COPY_SIZE = 4 * _STRIP_VOXEL_COUNT  # in voxels


def make_full_box(shape: Sequence[int]) -> Box:
    """Return the box that covers an entire volume of `shape`."""
    return tuple(range(length) for length in shape)


def get_box_shape(box: Box) -> Shape:
    """Return the length of `box` along each axis."""
    return tuple(map(len, box))


def count_voxels(box: Box) -> int:
    """Return the number of voxels in `box`."""
    return prod(map(len, box))


def append_full_axes(box: Box, shape: Sequence[int]) -> Box:
    """Return `box` with a full range appended for each trailing axis of `shape` that it lacks."""
    return box + make_full_box(shape[len(box) :])


def collapse_broadcast_axes(box: Box, shape: Sequence[int]) -> Box:
    """Return `box` with `range(1)` on each axis where `shape` is 1. Empty ranges stay empty."""
    return tuple(
        range(1) if axis_length == 1 and index_range else index_range
        for index_range, axis_length in zip(box, shape, strict=True)
    )


def intersect_ranges(first: range, second: range) -> range:
    """Return the intersection of two ranges with step 1, which may be empty."""
    return range(max(first.start, second.start), min(first.stop, second.stop))


def intersect_boxes(first: Box, second: Box) -> Box:
    """Return the intersection of two boxes, which may be empty."""
    return tuple(map(intersect_ranges, first, second, strict=True))


def make_slices(box: Box, array_box: Box | None = None) -> tuple[slice, ...]:
    """Return the slices that select `box` from an array that holds `array_box`, by default the entire volume."""
    if array_box is None:
        return tuple(slice(index_range.start, index_range.stop) for index_range in box)
    return tuple(
        slice(index_range.start - array_range.start, index_range.stop - array_range.start)
        for index_range, array_range in zip(box, array_box, strict=True)
    )


def get_cell_box(cell_index: Sequence[int], cell_shape: Sequence[int], shape: Sequence[int]) -> Box:
    """Return the box of the grid cell at `cell_index`, clipped to a volume of `shape`."""
    return tuple(
        range(index * cell_length, min((index + 1) * cell_length, axis_length))
        for index, cell_length, axis_length in zip(cell_index, cell_shape, shape, strict=True)
    )


def find_cell_ranges(box: Box, cell_shape: Sequence[int]) -> Box:
    """Return, for each axis, the index range of the grid cells that intersect `box`."""
    return tuple(
        range(index_range.start // cell_length, -(-index_range.stop // cell_length)) if index_range else index_range
        for index_range, cell_length in zip(box, cell_shape, strict=True)
    )


def compute_grid_shape(shape: Sequence[int], cell_shape: Sequence[int]) -> Shape:
    """Return, for each axis, the number of grid cells that cover a volume of `shape`."""
    return get_box_shape(find_cell_ranges(make_full_box(shape), cell_shape))


def iter_product(sequences: Sequence[Sequence[Any]], order: AxisOrder | None = None) -> Iterator[tuple[Any, ...]]:
    """Yield the Cartesian product of `sequences`, one per axis. The last axis of `order` varies fastest.

    Unlike itertools.product, this does not copy the sequences, which may be ranges with billions of items.
    """
    varying_axes = [axis for axis in (order or range(len(sequences))) if len(sequences[axis]) != 1]
    if not all(sequences):
        return iter(())
    current = [sequence[0] for sequence in sequences]

    def iter_from_depth(depth: int) -> Iterator[tuple[Any, ...]]:
        if depth == len(varying_axes):
            yield tuple(current)
            return
        axis = varying_axes[depth]
        for item in sequences[axis]:
            current[axis] = item
            yield from iter_from_depth(depth + 1)

    return iter_from_depth(0)


class CellOverlap(NamedTuple):
    """The intersection of a box with one grid cell, as slices into an array of each."""

    cell_index: CellIndex
    box_slices: tuple[slice, ...]
    cell_slices: tuple[slice, ...]


def iter_cell_overlaps(box: Box, cell_shape: Sequence[int]) -> Iterator[CellOverlap]:
    """Yield the overlap of `box` with each grid cell that it intersects, in C order."""
    # The slices are computed once per axis and not per cell, since a box can hold thousands of small chunks.
    overlaps_by_axis = map(_iter_axis_overlaps, box, cell_shape, find_cell_ranges(box, cell_shape), strict=True)
    for axis_overlaps in product(*overlaps_by_axis):
        yield CellOverlap(*zip(*axis_overlaps, strict=True))


def _iter_axis_overlaps(box_range: range, cell_length: int, cell_range: range) -> Iterator[tuple[int, slice, slice]]:
    """Yield the fields of a CellOverlap along one axis, for each cell in `cell_range`."""
    for cell_index in cell_range:
        cell_start = cell_index * cell_length
        start = max(box_range.start, cell_start)
        stop = min(box_range.stop, cell_start + cell_length)
        box_slice = slice(start - box_range.start, stop - box_range.start)
        cell_slice = slice(start - cell_start, stop - cell_start)
        yield cell_index, box_slice, cell_slice


def split_on_grid(box: Box, cell_shape: Sequence[int], order: AxisOrder | None = None) -> Iterator[Box]:
    """Yield the part of `box` in each cell of a grid that starts at voxel 0, in `order` (default: C order)."""
    box_stops = [index_range.stop for index_range in box]
    for cell_index in iter_product(find_cell_ranges(box, cell_shape), order):
        yield intersect_boxes(box, get_cell_box(cell_index, cell_shape, box_stops))


def split_box(box: Box, part_shape: Sequence[int], order: AxisOrder) -> Iterator[Box]:
    """Split `box` into boxes of at most `part_shape`, starting at its own first voxel, and yield them in `order`."""
    for relative_box in split_on_grid(make_full_box(get_box_shape(box)), part_shape, order):
        yield tuple(
            index_range[relative_range.start : relative_range.stop]
            for index_range, relative_range in zip(box, relative_box, strict=True)
        )


def split_into_cell_groups(box: Box, cell_shape: Sequence[int], max_cell_count: int) -> Iterator[Box]:
    """Split `box` at cell boundaries, in C order, into boxes that intersect at most `max_cell_count` cells each."""
    cell_ranges = find_cell_ranges(box, cell_shape)
    c_order = tuple(range(len(box)))
    group_shape = compute_slab_shape(get_box_shape(cell_ranges), c_order, max_cell_count)
    for group in split_box(cell_ranges, group_shape, c_order):
        group_box = tuple(
            range(cell_range.start * cell_length, cell_range.stop * cell_length)
            for cell_range, cell_length in zip(group, cell_shape, strict=True)
        )
        yield intersect_boxes(box, group_box)


def invert_permutation(order: AxisOrder) -> AxisOrder:
    """Return the inverse of the permutation `order`."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def allocate_array(shape: Sequence[int], dtype: DTypeLike, order: AxisOrder, is_zeroed: bool = False) -> Array:
    """Return a new array that is contiguous in storage `order`. It is uninitialized unless `is_zeroed`."""
    constructor = np.zeros if is_zeroed else np.empty
    return constructor([shape[axis] for axis in order], dtype).transpose(invert_permutation(order))


def make_contiguous(array: Array, dtype: DTypeLike | None = None) -> Array:
    """Return `array` in C order, converted to `dtype` if given. It is copied only if necessary.

    A large transposing copy is done in narrow strips, which causes far fewer cache misses.
    """
    if array.size < _MIN_STRIPED_COPY_SIZE:
        return np.ascontiguousarray(array, dtype)
    nonsingleton_axes = [axis for axis, length in enumerate(array.shape) if length > 1]
    last_axis = nonsingleton_axes[-1]
    min_stride = min(abs(array.strides[axis]) for axis in nonsingleton_axes)
    if abs(array.strides[last_axis]) == min_stride:
        return np.ascontiguousarray(array, dtype)
    result = np.empty(array.shape, dtype or array.dtype)
    strip_width = max(_MIN_STRIP_WIDTH, _STRIP_VOXEL_COUNT * array.shape[last_axis] // array.size)
    leading_slices = (slice(None),) * last_axis
    for start in range(0, array.shape[last_axis], strip_width):
        strip = (*leading_slices, slice(start, start + strip_width))
        result[strip] = array[strip]
    return result


def compute_slab_shape(
    shape: Sequence[int], order: AxisOrder, max_voxels: int, alignment: Sequence[int] | None = None
) -> Shape:
    """Return the shape of the largest box of at most `max_voxels` that is contiguous in storage `order`.

    The box consists of whole blocks of shape `alignment`, at least one, and is clipped to a volume of `shape`.
    """
    slab_shape = list(map(min, alignment or [1] * len(shape), shape, strict=True))
    for axis in reversed(order):
        growth_factor = max(1, max_voxels // prod(slab_shape))
        slab_shape[axis] = min(shape[axis], slab_shape[axis] * growth_factor)
        if slab_shape[axis] < shape[axis]:
            break
    return tuple(slab_shape)


def pad_to_3d[Item](values: Iterable[Item], fill_value: Item) -> tuple[Item, ...]:
    """Return the first three `values`, padded with `fill_value` for the spatial axes that a plane or line lacks."""
    return (*values, fill_value, fill_value, fill_value)[:3]


def replace_item[Item](values: tuple[Item, ...], axis: int, value: Item) -> tuple[Item, ...]:
    """Return a copy of `values` with `value` at index `axis`."""
    return (*values[:axis], value, *values[axis + 1 :])


def convert_to_ndarray(array: Any) -> Array:
    """Return `array` as an ndarray. A masked array with masked elements is an error, since the mask would be lost."""
    if type(array) is np.ndarray:
        return array
    if isinstance(array, np.ndarray) and np.any(getattr(array, "mask", False)):
        raise PoolError(
            t"cannot pool a masked array; pass array.data with {Option('mask')}=~array.mask, "
            t"or array.filled(V) with {Option('ignore')}=V"
        )
    try:
        return np.asarray(array)
    except (ValueError, TypeError) as error:
        raise PoolError(f"cannot pool this {type(array).__name__}, since it is not an array: {error}") from None


class AxisMapping(NamedTuple):
    """How a view permutes, flips, drops and adds axes of a stored volume. Dropped and added axes have length 1."""

    view_axes: tuple[int | None, ...]  # for each stored axis, its index in the view; None if it is dropped
    view_rank: int  # the number of axes of the view
    flipped_axes: tuple[int, ...] = ()  # the stored axes that the view reverses

    @property
    def is_identity(self) -> bool:
        """Whether the view equals the stored volume."""
        return self.view_axes == tuple(range(self.view_rank)) and not self.flipped_axes

    @property
    def _added_axes(self) -> list[int]:
        return [view_axis for view_axis in range(self.view_rank) if view_axis not in self.view_axes]

    def invert_mapping(self) -> AxisMapping:
        """Return the mapping from the view back to the stored volume."""
        stored_axes: tuple[int | None, ...] = self.map_values(range(len(self.view_axes)), None)
        flipped_axes = tuple(
            view_axis for view_axis in range(self.view_rank) if stored_axes[view_axis] in self.flipped_axes
        )
        return AxisMapping(stored_axes, len(self.view_axes), flipped_axes)

    def compose_mapping(self, later: AxisMapping) -> AxisMapping:
        """Return the mapping that applies this one, and then `later` to its view."""
        flipped_axes = tuple(
            stored_axis
            for stored_axis, view_axis in enumerate(self.view_axes)
            if (stored_axis in self.flipped_axes) != (view_axis in later.flipped_axes)
        )
        return AxisMapping(self.unmap_values(later.view_axes, None), later.view_rank, flipped_axes)

    def drop_singleton_flips(self, stored_shape: Shape) -> AxisMapping:
        """Return the same mapping of voxels, without the flips of axes whose length in `stored_shape` is 1."""
        return self._replace(flipped_axes=tuple(axis for axis in self.flipped_axes if stored_shape[axis] > 1))

    def map_values[Item](self, stored_values: Sequence[Item], added_value: Item) -> tuple[Item, ...]:
        """Reorder one value per stored axis into one per view axis. Added axes get `added_value`."""
        return tuple(
            stored_values[self.view_axes.index(view_axis)] if view_axis in self.view_axes else added_value
            for view_axis in range(self.view_rank)
        )

    def unmap_values[Item](self, view_values: Sequence[Item], dropped_value: Item) -> tuple[Item, ...]:
        """Reorder one value per view axis into one per stored axis. Dropped axes get `dropped_value`."""
        return tuple(dropped_value if view_axis is None else view_values[view_axis] for view_axis in self.view_axes)

    def map_order(self, stored_order: AxisOrder) -> AxisOrder:
        """Return the storage order in terms of the view's axes. Added axes come first."""
        view_axes = (self.view_axes[stored_axis] for stored_axis in stored_order)
        return (*self._added_axes, *(view_axis for view_axis in view_axes if view_axis is not None))

    def unmap_order(self, view_order: AxisOrder) -> AxisOrder:
        """Return `view_order` in terms of the stored axes. Dropped axes come first."""
        dropped_axes = (stored_axis for stored_axis, view_axis in enumerate(self.view_axes) if view_axis is None)
        retained_axes = (self.view_axes.index(view_axis) for view_axis in view_order if view_axis in self.view_axes)
        return (*dropped_axes, *retained_axes)

    def unmap_box(self, view_box: Box, stored_shape: Shape) -> Box:
        """Return the box of the stored volume that holds the voxels of `view_box`."""
        unflipped_box = self.unmap_values(view_box, range(1))
        return tuple(
            range(length - index_range.stop, length - index_range.start) if axis in self.flipped_axes else index_range
            for axis, (index_range, length) in enumerate(zip(unflipped_box, stored_shape, strict=True))
        )

    def unmap_array(self, view_array: Array) -> Array:
        """Return `view_array` with the axes and directions of the stored volume, without copying."""
        added_axes = self._added_axes
        retained_axes = [view_axis for view_axis in self.view_axes if view_axis is not None]
        transposed = view_array.transpose([*added_axes, *retained_axes])
        added_indices = [0] * len(added_axes)
        stored_indices = [
            np.newaxis if view_axis is None else slice(None, None, -1 if stored_axis in self.flipped_axes else 1)
            for stored_axis, view_axis in enumerate(self.view_axes)
        ]
        result: Array = transposed[(*added_indices, *stored_indices)]
        return result
