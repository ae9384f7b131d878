"""Lists a job's steps, which each read one box of input, and its tiles, which are each written at once."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from math import lcm, prod
from typing import NamedTuple, Protocol, Self

from poolcli.formats.base import StoredChunks
from poolcli.model.boxes import (
    Array,
    AxisOrder,
    Box,
    Shape,
    find_cell_ranges,
    get_box_shape,
    get_cell_box,
    intersect_ranges,
    iter_product,
    make_full_box,
    replace_item,
    split_on_grid,
)
from poolcli.model.geometry import Geometry
from poolcli.model.windows import ceil_div

_NO_LATER_READ = 2**63  # a `next_read_start` beyond every axis
_AXIS_STEP_CACHE_SIZE = 64
# Up to this fraction of a row is read although no window uses it, since stopping short splits one read into thousands.
_MAX_UNUSED_ROW_FRACTION = 1 / 8


class Sparsity(NamedTuple):
    """The stored chunks of a sparse input. A step that overlaps none of them carries a constant and reads nothing."""

    stored_chunks: StoredChunks
    skips_empty_tiles: (
        bool  # a tile over no stored chunk need not be written, since its results equal the outputs' fill values
    )


def filter_chunks_by_range(stored_chunks: StoredChunks, axis: int, voxel_range: range) -> StoredChunks:
    """Return those of `stored_chunks` that overlap `voxel_range` along `axis`."""
    (chunk_range,) = find_cell_ranges((voxel_range,), (stored_chunks.chunks[axis],))
    axis_indices = stored_chunks.indices[:, axis]
    overlaps_range = (axis_indices >= chunk_range.start) & (axis_indices < chunk_range.stop)
    return stored_chunks._replace(indices=stored_chunks.indices[overlaps_range])


def filter_chunks_by_box(stored_chunks: StoredChunks, box: Box) -> StoredChunks:
    """Return those of `stored_chunks` that overlap `box`."""
    for axis, voxel_range in enumerate(box):
        stored_chunks = filter_chunks_by_range(stored_chunks, axis, voxel_range)
    return stored_chunks


def iter_nonempty_tile_indices(
    tile_ranges: tuple[Sequence[int], ...],
    get_input_range: Callable[[int, int], range],
    order: AxisOrder,
    stored_chunks: StoredChunks | None,
) -> Iterator[tuple[int, ...]]:
    """Yield, in `order`, the indices within `tile_ranges` of the tiles whose input overlaps `stored_chunks`.

    Empty regions are pruned one axis at a time, not tile by tile. If `stored_chunks` is None, every index is yielded.
    `get_input_range(axis, tile_index)` returns the voxels that a tile reads along an axis.
    """
    if stored_chunks is None or not order:
        yield from iter_product(tile_ranges, order)
        return
    axis = order[0]
    for tile_index in tile_ranges[axis]:
        overlapping_chunks = filter_chunks_by_range(stored_chunks, axis, get_input_range(axis, tile_index))
        if len(overlapping_chunks.indices):
            narrowed_ranges = replace_item(tile_ranges, axis, [tile_index])
            yield from iter_nonempty_tile_indices(narrowed_ranges, get_input_range, order[1:], overlapping_chunks)


class Tile(NamedTuple):
    """A box of one output grid that is written at once.

    Most tiles take one step. A tile takes several when a sink needs large boxes, or when its windows are too large to
    read at once, so that each step holds only partial windows.
    """

    grid_index: int
    box: Box


class TileUpdate(NamedTuple):
    """The outputs of one tile that one step contributes to."""

    tile: Tile
    output_box: Box
    is_only_update: bool = False  # no other step contributes to the tile, so it is never opened or closed


class Step(NamedTuple):
    """One box of input that is read at once, and the tile of each output grid that it updates."""

    input_box: Box
    updates: tuple[TileUpdate, ...]
    closed_tiles: tuple[Tile, ...] = ()  # the tiles that are complete after this step
    next_read_start: tuple[int, ...] = ()  # per axis, the first voxel that a later step along that axis reads
    constant: Array | None = None  # if set, `input_box` holds only this value, is not read and may have any size

    @property
    def reads_input(self) -> bool:
        """Whether the step reads voxels from the inputs."""
        return bool(self.updates) and self.constant is None


class TileSizes(NamedTuple):
    """The sizes of a traversal's tiles and steps on one output grid, in output voxels."""

    tile_shape: Shape
    step_output_shape: Shape
    tile_count: int
    is_multi_step: bool  # a tile may take several steps


class Traversal(Hashable, Protocol):
    """An order in which to process a volume."""

    @property
    def read_shape(self) -> Shape:
        """The largest input shape that one step reads."""

    @property
    def step_count(self) -> int:
        """The number of steps for a dense volume."""

    def has_partial_windows(self, grid_index: int) -> bool:
        """Return whether a window of the given output grid may span several steps."""

    def list_tile_sizes(self) -> list[TileSizes]:
        """Return the tile and step sizes on each output grid."""

    def iter_steps(self, sparsity: Sparsity | None, is_tile_stored: Callable[[Tile], bool]) -> Iterator[Step]:
        """Yield the steps, omitting each tile that an interrupted run wrote, according to `is_tile_stored`."""


class _AxisStep(NamedTuple):
    """The extent of a step along one axis."""

    input_range: range
    output_range: range
    next_read_start: int


class Tiling(NamedTuple):
    """A `Traversal` of one output grid in storage order: column by column, tile by tile, step by step."""

    geometry: Geometry
    order: AxisOrder
    column_shape: Shape  # a box of outputs that is finished before the next begins; it bounds the block cache
    tile_shape: Shape
    step_shape: Shape  # in output voxels, except along `split_axes`, where it is in input voxels
    split_axes: tuple[int, ...] = ()  # the axes along which a window spans several steps
    reads_all_voxels: bool = False  # including those that lie in no window

    @property
    def read_shape(self) -> Shape:
        if not self.geometry.is_axis_aligned:
            return self.geometry.get_max_input_shape(self.step_shape)
        return tuple(
            length if axis in self.split_axes else self.get_max_read_length(axis, length)
            for axis, length in enumerate(self.step_shape)
        )

    @property
    def step_output_shape(self) -> Shape:
        """The largest box of outputs that one step contributes to."""
        output_shape = list(self.step_shape)
        for axis in self.split_axes:
            windows = self.geometry.windows[axis]
            window_count = ceil_div(self.step_shape[axis] * windows.denominator + windows.span, windows.step)
            output_shape[axis] = min(self.tile_shape[axis], window_count)
        return tuple(output_shape)

    @property
    def step_count(self) -> int:
        count = 1
        for axis, windows in enumerate(self.geometry.windows):
            tile_length = self.tile_shape[axis]
            length_to_cover = windows.get_max_input_length(tile_length) if axis in self.split_axes else tile_length
            count *= ceil_div(windows.window_count, tile_length) * ceil_div(length_to_cover, self.step_shape[axis])
        return count

    def has_partial_windows(self, grid_index: int) -> bool:
        return bool(self.split_axes)

    def list_tile_sizes(self) -> list[TileSizes]:
        tile_count = prod(map(ceil_div, self.geometry.output_shape, self.tile_shape, strict=True))
        is_multi_step = bool(self.split_axes) or self.step_shape != self.tile_shape
        return [TileSizes(self.tile_shape, self.step_output_shape, tile_count, is_multi_step)]

    def get_max_read_length(self, axis: int, output_count: int) -> int:
        """Return the most voxels along `axis` that are read for `output_count` consecutive outputs."""
        windows = self.geometry.windows[axis]
        if self.reads_all_voxels:
            return min(
                windows.input_length,
                windows.get_max_input_length(output_count) + 2 * ceil_div(windows.step, windows.denominator),
            )
        if output_count >= windows.window_count:
            return len(self._get_read_range(axis, range(output_count)))
        return windows.get_max_input_length(output_count)

    def _get_read_range(self, axis: int, output_range: range) -> range:
        """Return the voxels along `axis` that are read for `output_range`: its windows, and perhaps a gap after."""
        windows = self.geometry.windows[axis]
        input_range = windows.get_input_range(output_range)
        if output_range.stop >= windows.window_count:
            has_short_remainder = windows.uncovered_count <= _MAX_UNUSED_ROW_FRACTION * windows.input_length
            reads_to_axis_end = len(output_range) >= windows.window_count and has_short_remainder
            if self.reads_all_voxels or reads_to_axis_end:
                return range(input_range.start, windows.input_length)
        elif self.reads_all_voxels:
            next_window_start = windows.get_input_range(range(output_range.stop, output_range.stop + 1)).start
            return range(input_range.start, max(input_range.stop, next_window_start))
        return input_range

    def _list_axis_steps(self, axis: int, tile_range: range, column_range: range) -> list[_AxisStep]:
        """Divide a tile into steps along `axis`. `tile_range` and `column_range` are in output voxels."""
        windows = self.geometry.windows[axis]
        step_length = self.step_shape[axis]
        if axis in self.split_axes:
            input_ranges = [box[0] for box in split_on_grid((self._get_read_range(axis, tile_range),), (step_length,))]
            output_ranges = [
                intersect_ranges(windows.get_output_range(input_range), tile_range) for input_range in input_ranges
            ]
        else:
            starts = tile_range[::step_length]
            output_ranges = [range(start, min(start + step_length, tile_range.stop)) for start in starts]
            input_ranges = [self._get_read_range(axis, output_range) for output_range in output_ranges]
        next_tile_start = _NO_LATER_READ
        if tile_range.stop < column_range.stop:
            next_tile_start = windows.get_input_range(range(tile_range.stop, column_range.stop)).start
        next_read_starts = [min(input_range.start, next_tile_start) for input_range in input_ranges[1:]]
        next_read_starts.append(next_tile_start)
        return list(map(_AxisStep, input_ranges, output_ranges, next_read_starts, strict=True))

    def iter_steps(self, sparsity: Sparsity | None, is_tile_stored: Callable[[Tile], bool]) -> Iterator[Step]:
        shape = self.geometry.output_shape
        stored_chunks = sparsity.stored_chunks if sparsity else None
        required_chunks = stored_chunks if sparsity and sparsity.skips_empty_tiles else None
        # Neighboring tiles differ on one axis only.
        get_axis_steps = lru_cache(_AXIS_STEP_CACHE_SIZE)(self._list_axis_steps)

        def get_input_range(axis: int, tile_index: int) -> range:
            (tile_range,) = get_cell_box((tile_index,), (self.tile_shape[axis],), (shape[axis],))
            return self._get_read_range(axis, tile_range)

        for column_box in split_on_grid(make_full_box(shape), self.column_shape, self.order):
            tile_ranges = find_cell_ranges(column_box, self.tile_shape)
            for tile_index in iter_nonempty_tile_indices(tile_ranges, get_input_range, self.order, required_chunks):
                tile = Tile(grid_index=0, box=get_cell_box(tile_index, self.tile_shape, shape))
                if not is_tile_stored(tile):
                    steps_by_axis = tuple(map(get_axis_steps, range(len(shape)), tile.box, column_box, strict=True))
                    yield from self._iter_tile_steps(tile, steps_by_axis, stored_chunks)

    def _iter_tile_steps(
        self, tile: Tile, steps_by_axis: tuple[Sequence[_AxisStep], ...], stored_chunks: StoredChunks | None
    ) -> Iterator[Step]:
        """Yield the steps of `tile`. The last one closes it, unless the tile is complete in a single step."""
        may_be_single_step = not self.split_axes and prod(map(len, steps_by_axis)) == 1
        is_only_update = False
        pending_step = None  # yielded only once it is known not to be the last
        for axis_steps, constant in _iter_step_combinations(steps_by_axis, self.order, stored_chunks):
            if pending_step:
                yield pending_step
            input_box, output_box, next_read_start = zip(*axis_steps, strict=True)
            if not self.geometry.is_axis_aligned:
                input_box = self.geometry.get_input_box(output_box)
            is_only_update = may_be_single_step and output_box == tile.box
            update = TileUpdate(tile, output_box, is_only_update)
            pending_step = Step(input_box, (update,), next_read_start=next_read_start, constant=constant)
        last_step = pending_step or Step(input_box=(), updates=())
        yield last_step if is_only_update else last_step._replace(closed_tiles=(tile,))


def _iter_step_combinations(
    steps_by_axis: tuple[Sequence[_AxisStep], ...], order: AxisOrder, stored_chunks: StoredChunks | None
) -> Iterator[tuple[tuple[_AxisStep, ...], Array | None]]:
    """Yield, in `order`, each step's extent on every axis, and its constant value if it has one.

    Consecutive steps that overlap none of `stored_chunks` are merged into one constant step.
    """
    if stored_chunks is None or not order:
        for axis_steps in iter_product(steps_by_axis, order):
            yield axis_steps, None
        return
    axis = order[0]
    steps_with_chunks = (
        (axis_step, filter_chunks_by_range(stored_chunks, axis, axis_step.input_range))
        for axis_step in steps_by_axis[axis]
    )
    for has_chunks, group in groupby(steps_with_chunks, key=lambda pair: len(pair[1].indices) > 0):
        if has_chunks:
            for axis_step, step_chunks in group:
                yield from _iter_step_combinations(
                    replace_item(steps_by_axis, axis, [axis_step]), order[1:], step_chunks
                )
        else:
            empty_steps = replace_item(steps_by_axis, axis, [axis_step for axis_step, _ in group])
            yield tuple(map(_merge_axis_steps, empty_steps)), stored_chunks.fill


def _merge_axis_steps(axis_steps: Sequence[_AxisStep]) -> _AxisStep:
    """Return one step that spans the consecutive `axis_steps`."""
    output_ranges = [axis_step.output_range for axis_step in axis_steps if axis_step.output_range] or [range(0)]
    return _AxisStep(
        input_range=range(axis_steps[0].input_range.start, axis_steps[-1].input_range.stop),
        output_range=range(output_ranges[0].start, output_ranges[-1].stop),
        next_read_start=axis_steps[-1].next_read_start,
    )


class PyramidTraversal(NamedTuple):
    """A depth-first `Traversal` of a pyramid in nested tiles, so that each level has one open tile.

    Each level is an output grid, and each step is a tile of level 0.
    """

    geometries: tuple[Geometry, ...]  # for each level
    order: AxisOrder
    tile_input_shapes: tuple[Shape, ...]  # for each level, the input voxels that one tile covers

    @classmethod
    def from_step_shape(
        cls, geometries: Sequence[Geometry], order: AxisOrder, chunk_shape: Shape, step_shape: Shape
    ) -> Self:
        """Give each level the smallest tile that consists of whole chunks and of whole tiles of the finer level."""
        tile_input_shapes = [step_shape]
        for geometry in geometries[1:]:
            axes = zip(tile_input_shapes[-1], chunk_shape, geometry.windows, strict=True)
            tile_input_shape = tuple(
                min(windows.input_length, lcm(finer_length, chunk_length * windows.step))
                for finer_length, chunk_length, windows in axes
            )
            tile_input_shapes.append(tile_input_shape)
        return cls(tuple(geometries), order, tuple(tile_input_shapes))

    @property
    def read_shape(self) -> Shape:
        return self.tile_input_shapes[0]

    @property
    def step_count(self) -> int:
        return self._count_tiles(0)

    def _count_tiles(self, level: int) -> int:
        return prod(map(ceil_div, self.geometries[0].output_shape, self.tile_input_shapes[level], strict=True))

    def has_partial_windows(self, grid_index: int) -> bool:
        return any(
            step_length < windows.input_length and step_length % windows.step
            for step_length, windows in zip(self.read_shape, self.geometries[grid_index].windows, strict=True)
        )

    def list_tile_sizes(self) -> list[TileSizes]:
        return [self._get_level_tile_sizes(level) for level in range(len(self.geometries))]

    def _get_level_tile_sizes(self, level: int) -> TileSizes:
        geometry = self.geometries[level]
        step_output_shape = get_box_shape(geometry.get_output_box(make_full_box(self.read_shape)))
        if self.has_partial_windows(level):  # a step may then start within a window, and so touch one more
            step_output_shape = tuple(
                min(step_length + 1, axis_length)
                for step_length, axis_length in zip(step_output_shape, geometry.output_shape, strict=True)
            )
        return TileSizes(
            tile_shape=get_box_shape(geometry.get_output_box(make_full_box(self.tile_input_shapes[level]))),
            step_output_shape=step_output_shape,
            tile_count=self._count_tiles(level),
            is_multi_step=self.tile_input_shapes[level] != self.read_shape,
        )

    def iter_steps(self, sparsity: Sparsity | None, is_tile_stored: Callable[[Tile], bool]) -> Iterator[Step]:
        stored_chunks = sparsity.stored_chunks if sparsity and sparsity.skips_empty_tiles else None
        shape = self.geometries[0].output_shape
        coarsest_level = len(self.geometries) - 1
        tile_input_shape = self.tile_input_shapes[coarsest_level]

        def get_input_range(axis: int, tile_index: int) -> range:
            return range(tile_index * tile_input_shape[axis], (tile_index + 1) * tile_input_shape[axis])

        tile_ranges = find_cell_ranges(make_full_box(shape), tile_input_shape)
        for tile_index in iter_nonempty_tile_indices(tile_ranges, get_input_range, self.order, stored_chunks):
            input_box = get_cell_box(tile_index, tile_input_shape, shape)
            yield from self._iter_level_steps(coarsest_level, input_box, (), stored_chunks, is_tile_stored)

    def _iter_level_steps(
        self,
        level: int,
        region: Box,
        coarser_updates: tuple[TileUpdate, ...],
        stored_chunks: StoredChunks | None,
        is_tile_stored: Callable[[Tile], bool],
    ) -> Iterator[Step]:
        """Yield the steps for the tiles of `level` in the input box `region`, and for all finer tiles within them.

        `coarser_updates` has an entry for the open tile of each coarser level.
        """
        tile_input_shape = self.tile_input_shapes[level]
        shape = self.geometries[0].output_shape
        for tile_index in iter_product(find_cell_ranges(region, tile_input_shape), self.order):
            input_box = get_cell_box(tile_index, tile_input_shape, shape)
            tile_chunks = stored_chunks and filter_chunks_by_box(stored_chunks, input_box)
            if tile_chunks and not len(tile_chunks.indices):
                if coarser_updates:
                    yield Step(input_box, self._restrict_updates(coarser_updates, input_box), constant=tile_chunks.fill)
                continue
            tile = Tile(level, self.geometries[level].get_output_box(input_box))
            is_single_step = all(
                len(input_range) <= step_length
                for input_range, step_length in zip(input_box, self.read_shape, strict=True)
            )
            is_needed = not is_tile_stored(tile)
            updates = (TileUpdate(tile, tile.box, is_single_step), *coarser_updates) if is_needed else coarser_updates
            if level:
                yield from self._iter_level_steps(level - 1, input_box, updates, tile_chunks, is_tile_stored)
                if is_needed and not is_single_step:
                    yield Step(input_box=(), updates=(), closed_tiles=(tile,))
            elif updates:
                yield Step(input_box, self._restrict_updates(updates, input_box))

    def _restrict_updates(self, updates: Sequence[TileUpdate], input_box: Box) -> tuple[TileUpdate, ...]:
        """Return `updates`, each limited to the outputs whose windows overlap `input_box`."""
        return tuple(
            update._replace(output_box=self.geometries[update.tile.grid_index].get_output_box(input_box))
            for update in updates
        )
