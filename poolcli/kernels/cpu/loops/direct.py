"""The direct kernel, which pools small non-overlapping windows, or small balls, in one loop from voxels to outputs.

Memory transfers then overlap all computation, unlike during the later passes of a block. Taps merge in the same order
as in the passes, so the results are bit-identical.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from itertools import product
from typing import Any

from poolcli.kernels import abi
from poolcli.kernels.abi import DirectSpec, PassSpec, get_byte_size
from poolcli.kernels.arithmetic import reducers
from poolcli.kernels.arithmetic.lanes import BOOL, Lanes, select
from poolcli.kernels.arithmetic.window_states import BufferId, WindowStates, encode_tie_key
from poolcli.kernels.cpu.jit.intrinsics import Kernel, fetch_and_add, get_axis_record, get_job_record, inlined, traced
from poolcli.kernels.cpu.jit.memory import RecordReader, load_lanes, prefetch_bytes
from poolcli.kernels.cpu.jit.vectors import make_constant, make_constant_vector, shuffle_lanes
from poolcli.kernels.cpu.loops import finalizers
from poolcli.kernels.cpu.loops.primitives import PassPrimitives

_PREFETCH_BYTES = 8192  # bytes of input to prefetch; 2048 took up to 1.3x as long
_NEXT_TASK_OFFSET = abi.get_field_offset(abi.JOB, "next_task")
_PLANE, _ROW, _COLUMN = range(3)  # the last three axes; the others are not pooled


class _WindowVector:
    """Adjacent windows of one row, one per lane. Every method runs at compile time and emits instructions.

    `source` is the address that voxel 0 of the last three axes would have, and `position` is the first window's index
    on each. Taps may lie outside the volume only along `checked_axes`.
    """

    def __init__(
        self,
        spec: DirectSpec,
        lanes: int,
        checked_axes: Sequence[int],
        job: RecordReader,
        source: Lanes,
        position: Sequence[Lanes],
    ) -> None:
        self._spec = spec
        self._lanes = lanes
        self._checked_axes = checked_axes
        self._job = job
        self._source = source
        self._constants = RecordReader(job.constants, abi.CONSTANTS)
        self._axes = [RecordReader(job.axes + (job.rank + axis - 3) * abi.AXIS.itemsize, abi.AXIS) for axis in range(3)]
        strides = (1, 1, 1) if spec.ball else spec.taps
        self._corner = [
            index * stride - axis.pad_before for index, stride, axis in zip(position, strides, self._axes, strict=True)
        ]
        self._stride = strides[_COLUMN]
        self._loads_each_tap = lanes == 1 or bool(spec.ball)  # otherwise it shuffles them out of full rows
        box_taps = sorted(product(*map(range, spec.taps)), key=lambda tap: [tap[axis] for axis in spec.c_order])
        self._c_order_taps = spec.ball or box_taps

    def _is_inside(self, axis: int, tap: int) -> Lanes:
        if axis not in self._checked_axes:
            return make_constant(1, BOOL)
        voxel = self._corner[axis] + tap
        record = self._axes[axis]
        return (voxel >= record.in_start) & (voxel < record.in_stop)

    def _extract_column(self, row: Lanes, column: int) -> Lanes:
        """Extract tap `column` of each window from `row`, which contains all columns."""
        if self._stride == 2 and row.kind != "f" and row.bits <= 16:  # fewer instructions than a shuffle
            return (row.view(f"u{2 * row.bits}") >> column * row.bits).to(row.element)
        return shuffle_lanes(row, range(column, row.width, self._stride))

    def _load_row(self, address: Lanes, element: str, column: int | None) -> Lanes:
        """Load the row at `address`: tap `column` of each window, or all columns if that is None."""
        if self._loads_each_tap:
            return load_lanes(address, element, self._lanes)
        length = self._lanes * self._stride
        if not column:
            prefetch_bytes(address + _PREFETCH_BYTES, length * get_byte_size(element))
        row = load_lanes(address, element, length)
        return row if column is None else self._extract_column(row, column)

    def _locate_tap(self, plane: int, row: int, column: int | None) -> tuple[Lanes, Lanes]:
        """Return the address to pass to `_load_row`, and whether the tap is inside the volume."""
        is_inside = self._is_inside(_PLANE, plane) & self._is_inside(_ROW, row) & self._is_inside(_COLUMN, column or 0)
        offset = self._corner[_COLUMN] + ((column or 0) if self._loads_each_tap else 0)
        for axis, tap in ((_PLANE, plane), (_ROW, row)):
            offset = offset + (self._corner[axis] + tap) * self._axes[axis].in_stride
        return select(
            is_inside, self._source + offset * get_byte_size(self._spec.finalizer.source), self._job.source
        ), is_inside

    def _load_states(self, pass_spec: PassSpec, plane: int, row: int, column: int | None) -> Lanes:
        """Load tap (`plane`, `row`, `column`) as states, or all columns if `column` is None."""
        primitives = PassPrimitives(pass_spec)
        address, is_inside = self._locate_tap(plane, row, column)
        mask = None
        if pass_spec.masked:
            mask = self._load_row(primitives.get_mask_address(self._job, address), "u8", column)
        values = self._load_row(address, pass_spec.source, column)
        return select(is_inside, primitives.map_values(self._job, values, mask), 0)

    def _add_index(self, state: Lanes, axis: int, tap: Lanes) -> Lanes:
        """Add the flat index's term for `axis` to `state`. `tap` is the tap that each lane comes from."""
        offsets = tap + make_constant_vector(
            [lane * self._stride if axis == _COLUMN else 0 for lane in range(state.width)], "i64"
        )
        zero = make_constant(0, "i64")
        position = reducers.TapPosition(self._axes[axis], zero, self._corner[axis], offsets, window_edge=zero)
        return reducers.TAP_TRANSFORMS["index"](state, position)

    def _merge_axis(self, pass_spec: PassSpec, axis: int, get_tap_state: Callable[[int], Lanes]) -> Lanes:
        """Merge the states that `get_tap_state` returns for the taps along `axis`."""
        states = [get_tap_state(tap) for tap in range(self._spec.taps[axis])]
        if pass_spec.tap_transform:
            indexed = (self._add_index(state, axis, make_constant(tap, "i64")) for tap, state in enumerate(states))
            states = [select(self._is_inside(axis, tap), state, 0) for tap, state in enumerate(indexed)]
        return reduce(partial(PassPrimitives(pass_spec).merge, self._job), states)

    def _reduce_component(self, pass_spec: PassSpec) -> Lanes:
        """Merge all taps of each window, for the state component of `pass_spec`."""
        if self._spec.ball:
            return reduce(partial(PassPrimitives(pass_spec).merge, self._job), self._load_taps(pass_spec))
        if pass_spec.tap_transform and not (self._checked_axes or self._spec.finalizer.may_be_empty):
            return self._reduce_indexed_extremum(pass_spec)

        def merge_rows(column: int | None) -> Lanes:
            def merge_planes(row: int) -> Lanes:
                return self._merge_axis(
                    pass_spec, _PLANE, lambda plane: self._load_states(pass_spec, plane, row, column)
                )

            return self._merge_axis(pass_spec, _ROW, merge_planes)

        # Widening every second integer takes only a mask or a shift. Otherwise, shuffling last is cheapest.
        widens_pairs = (
            self._stride == 2
            and pass_spec.state[0] != "f"
            and get_byte_size(pass_spec.state) == 2 * get_byte_size(pass_spec.source)
        )
        if widens_pairs or self._lanes == 1:
            return self._merge_axis(pass_spec, _COLUMN, merge_rows)
        return self._merge_axis(pass_spec, _COLUMN, partial(self._extract_column, merge_rows(None)))

    def _reduce_indexed_extremum(self, pass_spec: PassSpec) -> Lanes:
        """Like `_reduce_component` for an extremum with its index, but map only the winning tap to the wide state."""
        bit_widths = [(taps - 1).bit_length() for taps in self._spec.taps]
        shifts = [sum(bit_widths[:axis]) for axis in range(3)]

        def load_candidate(tap: tuple[int, ...]) -> list[Lanes]:
            """Return the keys and values of `tap`, and its position in the window packed into one small integer."""
            value = self._load_row(self._locate_tap(*tap)[0], pass_spec.source, tap[_COLUMN])
            key = encode_tie_key(value, self._constants.key_xor_mask)
            return [key, value, key.constant(sum(map(operator.lshift, tap, shifts, strict=True)), key.element)]

        def select_better(earlier: list[Lanes], later: list[Lanes]) -> list[Lanes]:
            return list(map(partial(select, later[0] > earlier[0]), later, earlier, strict=True))

        _, value, packed_tap = reduce(select_better, map(load_candidate, self._c_order_taps))
        state = PassPrimitives(pass_spec).map_values(self._job, value, None)
        for axis, (width, shift) in enumerate(zip(bit_widths, shifts, strict=True)):
            state = self._add_index(state, axis, (packed_tap >> shift & 2**width - 1).to("i64"))
        return state

    def _load_taps(self, pass_spec: PassSpec) -> list[Lanes]:
        """Load every tap as states, in C order."""
        return [self._load_states(pass_spec, *tap) for tap in self._c_order_taps]

    def _load_buffer(self, buffer: BufferId, element: str) -> Lanes:
        if isinstance(buffer, int):
            return self._reduce_component(self._spec.value_maps[buffer])
        count = make_constant(1, "i32")
        for axis, taps in enumerate(self._spec.taps):
            count = count * reduce(operator.add, (self._is_inside(axis, tap).to("i32") for tap in range(taps)))
        return count.to(element).broadcast(self._lanes)

    def load_votes(self) -> list[finalizers.Vote]:
        """Load the keys and weights of all taps of a mode."""
        finalizer = self._spec.finalizer
        taps = self._load_taps(self._spec.value_maps[0])
        weights = (
            self._load_taps(self._spec.value_maps[1])
            if finalizer.has_count_component
            else [taps[0].constant(1, "u8")] * len(taps)
        )
        return [finalizers.Vote(key, weight.to(finalizer.vote_type)) for key, weight in zip(taps, weights, strict=True)]

    def get_states(self, lacks_majority: bool) -> WindowStates:
        """Return the windows' states. If not `lacks_majority`, a mode is the key of the first tap."""
        finalizer = self._spec.finalizer._replace(lanes=self._lanes)
        make_states = partial(WindowStates, finalizer, self._constants, cache(self._load_buffer))
        if finalizer.loop == "mode":
            select_mode = finalizers.find_mode if lacks_majority else finalizers.take_majority
            key, weight = select_mode(finalizer, self._constants, self.load_votes())
            return make_states((key,), weight)
        if finalizer.loop == "median":
            taps = self._load_taps(self._spec.value_maps[0])
            keys = [finalizers.select_quantile_key(make_states(), taps, make_constant(side, "i64")) for side in (0, 1)]
            return make_states(tuple(keys))
        return make_states()


def _make_pool_function(spec: DirectSpec, lanes: int, checked_axes: Sequence[int]) -> Any:
    """Return a function that pools `lanes` windows to `output_index`, and returns whether a value is out of range."""
    target_size = get_byte_size(spec.finalizer.target)
    index_size = get_byte_size(spec.finalizer.index_type or "u0")

    def make_writer(lacks_majority: bool) -> Any:
        def pool_and_store(
            job: RecordReader, source: Lanes, output_index: Lanes, plane: Lanes, row: Lanes, column: Lanes
        ) -> Lanes:
            windows = _WindowVector(spec, lanes, checked_axes, job, source, (plane, row, column))
            states = windows.get_states(lacks_majority)
            target = job.output + output_index * target_size
            return finalizers.store_results(states, target, job.indices + output_index * index_size, None)

        return traced(pool_and_store)

    pool_any = make_writer(lacks_majority=True)
    pool_majority = make_writer(lacks_majority=False)
    if spec.finalizer.loop != "mode" or checked_axes:
        return pool_any

    @traced
    def lacks_majority(job: RecordReader, source: Lanes, plane: Lanes, row: Lanes, column: Lanes) -> Lanes:
        windows = _WindowVector(spec, lanes, checked_axes, job, source, (plane, row, column))
        return finalizers.lacks_majority(windows.load_votes())

    def pool_mode(job: Any, source: int, output_index: int, plane: int, row: int, column: int) -> Any:
        if lacks_majority(job, source, plane, row, column):
            return pool_any(job, source, output_index, plane, row, column)
        return pool_majority(job, source, output_index, plane, row, column)

    return inlined(pool_mode)


@inlined
def _get_full_window_range(axis: Any) -> tuple[int, int]:
    """Return the range [start, stop) of the windows whose taps are all inside the input."""
    first = (axis.in_start + axis.pad_before + axis.step - 1) // axis.step
    return first, (axis.in_stop + axis.pad_before - axis.span) // axis.step + 1


@inlined
def _get_task_range(axis: Any, task: int) -> tuple[int, int, int]:
    """Return the start and stop of the outputs of `task` on `axis`, and the task's index on the slower axes."""
    start = axis.out_start + task % axis.block_count * axis.block_length
    return start, min(start + axis.block_length, axis.out_stop), task // axis.block_count


def build_direct_kernel(spec: DirectSpec) -> Kernel:
    """Build the direct kernel. Threads claim tasks from an atomic counter. It returns 1 if a value is out of range."""
    lanes = spec.finalizer.lanes
    source_size = get_byte_size(spec.finalizer.source)
    has_edges = spec.has_edges
    pool_full = _make_pool_function(spec, lanes, ())
    pool_at_edge = _make_pool_function(spec, lanes, (_PLANE, _ROW))
    pool_scalar = _make_pool_function(spec, 1, (_PLANE, _ROW, _COLUMN))

    @inlined
    def run_task(job: Any, task: int) -> bool:
        plane_axis = get_axis_record(job.axes, job.rank - 3)
        row_axis = get_axis_record(job.axes, job.rank - 2)
        column_axis = get_axis_record(job.axes, job.rank - 1)
        first_column, end_column, task = _get_task_range(column_axis, task)
        first_row, end_row, task = _get_task_range(row_axis, task)
        first_plane, end_plane, task = _get_task_range(plane_axis, task)
        input_offset = (
            -plane_axis.in_start * plane_axis.in_stride - row_axis.in_start * row_axis.in_stride - column_axis.in_start
        )
        output_offset = (
            -plane_axis.out_start * plane_axis.out_stride
            - row_axis.out_start * row_axis.out_stride
            - column_axis.out_start
        )
        for axis_index in range(job.rank - 4, -1, -1):
            axis = get_axis_record(job.axes, axis_index)
            position, _, task = _get_task_range(axis, task)
            input_offset += (position - axis.in_start) * axis.in_stride
            output_offset += (position - axis.out_start) * axis.out_stride
        full_planes = _get_full_window_range(plane_axis)
        full_rows = _get_full_window_range(row_axis)
        vector_start, vector_stop = _get_full_window_range(column_axis)
        # Columns [vector_start, vector_stop) use vectors, of which the last overlaps its predecessor.
        # The other columns are pooled one at a time.
        vector_start = max(vector_start, first_column)
        vector_stop = min(vector_stop, end_column)
        if vector_stop - vector_start < lanes:
            vector_start = vector_stop = end_column
        source = job.source + input_offset * source_size
        out_of_range = False
        plane_stride = plane_axis.out_stride
        row_stride = row_axis.out_stride
        for plane in range(first_plane, end_plane):
            for row in range(first_row, end_row):
                output_index = output_offset + plane * plane_stride + row * row_stride
                if has_edges and not (full_planes[0] <= plane < full_planes[1] and full_rows[0] <= row < full_rows[1]):
                    for start in range(vector_start, vector_stop, lanes):
                        column = min(start, vector_stop - lanes)
                        out_of_range |= pool_at_edge(job, source, output_index + column, plane, row, column)
                else:
                    for start in range(vector_start, vector_stop, lanes):
                        column = min(start, vector_stop - lanes)
                        out_of_range |= pool_full(job, source, output_index + column, plane, row, column)
                for scalar_index in range(first_column, end_column - (vector_stop - vector_start)):
                    column = scalar_index if scalar_index < vector_start else scalar_index + vector_stop - vector_start
                    out_of_range |= pool_scalar(job, source, output_index + column, plane, row, column)
        return out_of_range

    def kernel(address: int, _: int) -> int:
        job = get_job_record(address, 0)
        out_of_range = False
        while True:
            task = fetch_and_add(address + _NEXT_TASK_OFFSET, 1)
            if task >= job.task_count:
                return 1 if out_of_range else 0
            out_of_range |= run_task(job, task)

    return kernel
