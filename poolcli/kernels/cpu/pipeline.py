"""The kernel pipeline of one tier: a reduction's passes and finalizer, their scratch memory, and their records."""

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from poolcli.kernels import abi
from poolcli.kernels.abi import FinalizerSpec, get_address, get_byte_size
from poolcli.kernels.arithmetic.window_states import BufferId
from poolcli.kernels.cpu import calls, schedule
from poolcli.kernels.cpu.interpreter import general_specs
from poolcli.kernels.cpu.jit import loader
from poolcli.kernels.cpu.schedule import Stage
from poolcli.kernels.state_specs import StateSpec
from poolcli.model.boxes import Array, AxisOrder, Box, Shape
from poolcli.model.geometry import Geometry
from poolcli.model.values import ReductionSpec
from poolcli.model.windows import AxisWindows, ceil_div

if TYPE_CHECKING:
    from poolcli.kernels.cpu.interpreter.bytecode import Bytecode

_MIN_BYTES_PER_THREAD = 384 * 1024  # less work than this completes before another thread wakes
# A run is the consecutive blocks that a thread claims at once. Long runs keep a thread on its own memory pages, and
# many runs balance the load.
_MAX_BLOCKS_PER_RUN = 64
MIN_RUN_COUNT = 32
_WINDOWS_PER_SCAN_RUN = 4  # each run restarts its scan, so it should be several windows deep
_CACHE_LINE_BYTES = 64
_FIXED_JOB_FIELD_COUNT = (
    abi.get_field_offset(abi.JOB, "output") // 8
)  # the later fields are array addresses, which vary
_AXIS_CACHE_SIZE = 64  # consecutive calls differ on one axis only, so the other axes' records are reused


class CallBounds(NamedTuple):
    """The windows and storage order of a volume, and the largest output and input shapes of one kernel call."""

    geometry: Geometry
    order: AxisOrder
    output_shape: Shape
    input_shape: Shape

    @classmethod
    def from_geometry(cls, geometry: Geometry, order: AxisOrder) -> Self:
        """Return the bounds of a call that covers all of `geometry`."""
        return cls(geometry, order, output_shape=geometry.output_shape, input_shape=geometry.input_shape)


class BoundCall(NamedTuple):
    """A pipeline bound to one pair of boxes. It can run repeatedly, and from several threads."""

    kernel: Callable[[int, int], int]
    job_fields: tuple[Any, ...]  # the values of its JOB record
    referenced_objects: tuple[object, ...]  # keeps alive the memory that `job_fields` points to
    scratch_bytes: int
    max_threads: int
    is_masked: bool  # its sources are the voxels and their mask

    def run(self, sources: Sequence[Array], targets: Sequence[Array], thread_count: int = 1) -> bool:
        """Fill `targets`, the output and an optional index map, and return whether every value was in range."""
        indices_address = get_address(targets[1]) if len(targets) > 1 else 0
        mask_offset = compute_mask_offset(*sources) if self.is_masked else 0
        fixed_fields = self.job_fields[:_FIXED_JOB_FIELD_COUNT]
        fields = (*fixed_fields, get_address(targets[0]), indices_address, mask_offset, *map(get_address, sources))
        job_record = (ctypes.c_int64 * len(fields))(*fields)

        def run_kernel() -> int:
            _buffer, scratch_address = calls.get_thread_scratch(self.scratch_bytes)
            return self.kernel(ctypes.addressof(job_record), scratch_address)

        return not any(calls.run_on_threads(run_kernel, min(thread_count, self.max_threads)))


class _ScratchLayout(NamedTuple):
    """The byte offsets of the regions in one thread's scratch memory. A region that is not needed has offset 0."""

    total_bytes: int
    window_tables: list[int]  # WINDOW records, by axis
    stage_outputs: list[int]  # by stage
    temporaries: list[int]  # by stage, then the finalizer's
    call_records: list[int]  # by stage, then the finalizer's
    components: list[int]  # the finalizer's inputs, by state component
    inside_weights: int  # the weight of each window within the volume
    padded_weights: int  # the same, including the padding
    workspace: int  # the interpreter's


class _CallAxis(NamedTuple):
    """One axis of a bound call."""

    fields: tuple[float, ...]  # the values of its AXIS record
    block_count: int
    has_irregular_blocks: bool  # its blocks differ in size or in their windows


class _LinkedRecords(NamedTuple):
    """The driver kernel and the records that it reads. Their addresses are valid only in this process."""

    driver: Callable[[int, int], int]
    stages: Array
    constants: Array
    component_offsets: Array
    referenced_arrays: list[Array]  # keeps alive the memory that those records point to
    describe_axis: Callable[[int, range, range, int, int], _CallAxis]  # memoized


class KernelPipeline:
    """Runs the passes of each state component, then the finalizer, on the kernels of one tier.

    Internally, axes are in storage order after one extra axis in front, which the driver uses.
    """

    def __init__(
        self,
        state: StateSpec,
        reduction: ReductionSpec,
        bounds: CallBounds,
        reduced_axes: Sequence[int],
        is_general: bool,
        vector_bytes: int,
    ) -> None:
        """Schedule the passes over `reduced_axes`. On the other axes, the input is in output coordinates already.

        `vector_bytes` is the register width that the passes are scheduled for.
        """
        if is_general:
            state = general_specs.widen_mode_weights(state)
        self._state = state
        self._order = bounds.order
        self._is_general = is_general
        self._compared_values = list_compared_values(reduction)
        self._windows = self._to_storage_order(bounds.geometry.windows, AxisWindows.make_identity(1))
        self._index_weights = self._to_storage_order(
            bounds.geometry.get_index_strides(reduction.index_format or "flat"), 0
        )
        output_shape = self._to_storage_order(bounds.output_shape, 1)
        input_shape = self._to_storage_order(bounds.input_shape, 1) if reduced_axes else output_shape
        pass_axes = sorted(1 + bounds.order.index(axis) for axis in reduced_axes)
        self._stages: list[Stage] = []
        for component_number, component in enumerate(state.components, 1):
            # Components with a value map all read the voxels. Without one, each reads its own array of states.
            input_number = 1 if component.map_spec.value_map else component_number
            stages = schedule.plan_stages(
                component, self._windows, input_shape, output_shape, pass_axes, input_number, vector_bytes
            )
            self._stages += general_specs.generalize_stages(stages) if is_general else stages
        self._gathered_taps = schedule.count_gathered_taps(self._stages) if state.components[0].gathers_taps else 0
        self._finalizer_kernel: FinalizerSpec | None  # None if bytecode does all of the finalizer's work
        if is_general:
            self._finalizer, self._finalizer_kernel = general_specs.split_finalizer(
                state.finalizer, self._gathered_taps
            )
        else:
            self._finalizer = specialize_finalizer(state.finalizer, self._gathered_taps, vector_bytes)
            self._finalizer_kernel = self._finalizer
        self._block_shape = schedule.choose_block_shape(tuple(self._stages), self._windows, output_shape, input_shape)
        self._scratch = self._plan_scratch(input_shape)
        self._linked_records: _LinkedRecords | None = None
        self._bytecode_by_stage: dict[int, Bytecode] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_linked_records": None}

    @property
    def scratch_bytes(self) -> int:
        """The working memory of each thread that runs it."""
        return self._scratch.total_bytes

    @property
    def _finalizer_lanes(self) -> int:
        return self._finalizer_kernel.lanes if self._finalizer_kernel else 0

    @property
    def _scan_axis(self) -> int:
        """The axis of the first stage if that is a scan, or else 0."""
        first_stage = self._stages[0]
        return first_stage.axis if first_stage.spec.loop == "scan" else 0

    def list_specs(self) -> list[abi.KernelSpec]:
        """Return the specs of all kernels that it needs."""
        instruction_specs = (spec for bytecode in self._get_bytecode().values() for spec in bytecode.specs)
        return [*self._list_stage_specs(), *instruction_specs, abi.DRIVER]

    def count_blocks(self, output_shape: Shape) -> int:
        """Return the number of blocks that threads can divide among them in a call for `output_shape`."""
        return prod(map(ceil_div, self._to_storage_order(output_shape, 1), self._block_shape, strict=True))

    def bind_boxes(self, input_box: Box, output_box: Box, source: Array, target: Array) -> BoundCall:
        """Prepare a call from `input_box` to `output_box`, for arrays with the strides of `source` and `target`."""
        linked = self._link_records()
        finalizer = self._finalizer
        axis_arguments = (
            range(len(self._windows)),
            self._to_storage_order(input_box, range(1)),
            self._to_storage_order(output_box, range(1)),
            self._to_storage_order(get_element_strides(source), 0),
            self._to_storage_order(get_element_strides(target), 0),
        )
        call_axes = list(map(linked.describe_axis, *axis_arguments, strict=True))
        axis_records = np.array([axis.fields for axis in call_axes], np.int64)
        block_counts = [axis.block_count for axis in call_axes]
        run_axis, blocks_per_run = self._plan_runs(block_counts, [axis.has_irregular_blocks for axis in call_axes])
        run_count = prod(block_counts) // block_counts[run_axis] * ceil_div(block_counts[run_axis], blocks_per_run)
        job_fields = abi.pack_fields(
            abi.JOB,
            rank=len(call_axes),
            axes=get_address(axis_records),
            stages=get_address(linked.stages),
            stage_count=len(linked.stages),
            constants=get_address(linked.constants),
            index_size=get_byte_size(finalizer.index_type or "u0"),
            weight_size=get_byte_size(finalizer.weight_type),
            components=get_address(linked.component_offsets),
            inside_weights=self._scratch.inside_weights,
            padded_weights=self._scratch.padded_weights,
            workspace=self._scratch.workspace,
            task_count=run_count,
            inner_axis=run_axis,
            blocks_per_task=blocks_per_run,
        )
        bytes_per_tap = max(8 if finalizer.has_window_weights else 0, get_byte_size(finalizer.components[0]))
        work_bytes = max(source.nbytes, target.size * max(self._gathered_taps, 1) * bytes_per_tap)
        return BoundCall(
            kernel=linked.driver,
            job_fields=job_fields,
            referenced_objects=(linked, axis_records),
            scratch_bytes=self.scratch_bytes,
            max_threads=min(run_count, count_useful_threads(work_bytes)),
            is_masked=self._state.components[0].map_spec.masked,
        )

    def _to_storage_order[T](self, values_by_axis: Sequence[T], extra_axis_value: T) -> tuple[T, ...]:
        return (extra_axis_value, *(values_by_axis[axis] for axis in self._order))

    def _list_stage_specs(self) -> list[abi.KernelSpec]:
        """Return the kernel of each stage, then the finalizer's."""
        pass_specs = [stage.spec for stage in self._stages]
        kernel_specs = map(general_specs.get_kernel_spec, pass_specs) if self._is_general else pass_specs
        return [*kernel_specs, self._finalizer_kernel or abi.INTERPRETER]

    def _get_bytecode(self) -> dict[int, Bytecode]:
        """Return the bytecode of the stages that have any, by stage index, recording it on the first call."""
        if self._is_general and self._bytecode_by_stage is None:
            from poolcli.kernels.cpu.interpreter.bytecode import record_finalizer, record_value_map

            constants = self._state.constants
            compared_values = [value.tobytes() for value in self._compared_values]
            bytecode_by_stage = {
                index: record_value_map(stage.map_spec, constants, compared_values)
                for index, stage in enumerate(self._stages)
                if stage.map_spec
            }
            bytecode_by_stage[len(self._stages)] = record_finalizer(self._finalizer, constants)
            self._bytecode_by_stage = bytecode_by_stage
        return self._bytecode_by_stage or {}

    def _has_window_weights(self, axis: int) -> bool:
        """Return whether `axis` contributes to the window weights that the driver computes."""
        return self._finalizer.has_window_weights and not self._windows[axis].is_identity

    def _plan_scratch(self, input_shape: Sequence[int]) -> _ScratchLayout:
        """Lay out one thread's scratch memory, for calls that read at most `input_shape`."""
        stages = self._stages
        finalizer = self._finalizer
        total_bytes = abi.DRIVER_BYTES

        def reserve_bytes(byte_count: int, slack_bytes: int = abi.BUFFER_PADDING_BYTES) -> int:
            nonlocal total_bytes
            offset = total_bytes
            total_bytes += ceil_div(byte_count, _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES + slack_bytes
            return offset

        table_axes = {stage.axis for stage in stages if stage.spec.loop not in ("strided_row", "radix4", "bytecode")}
        window_tables = []
        for axis, window_count in enumerate(self._block_shape):
            needs_table = axis in table_axes or self._has_window_weights(axis)
            window_tables.append(reserve_bytes(window_count * abi.WINDOW.itemsize) if needs_table else 0)

        # Stages alternate between two buffers. The last stage of each component has its own, for the finalizer.
        output_sizes, temporary_sizes = schedule.compute_buffer_sizes(
            stages, self._windows, input_shape, self._block_shape
        )
        stage_indices = range(len(stages))
        last_stages = [index for index in stage_indices if index + 1 == len(stages) or stages[index + 1].input_number]
        alternating_buffers = []
        for parity in (0, 1):
            sizes = [output_sizes[index] for index in stage_indices[parity::2] if index not in last_stages]
            alternating_buffers.append(reserve_bytes(max(sizes, default=0)))
        stage_outputs = [
            reserve_bytes(output_sizes[index]) if index in last_stages else alternating_buffers[index % 2]
            for index in stage_indices
        ]

        bytes_per_tap = get_byte_size(finalizer.components[0]) + get_byte_size(finalizer.vote_type or "u0")
        selection_bytes = self._gathered_taps * self._finalizer_lanes * bytes_per_tap
        temporaries = [reserve_bytes(byte_count) for byte_count in (*temporary_sizes, selection_bytes)]
        call_records = [reserve_bytes(abi.CALL_BYTES, slack_bytes=0) for _ in temporaries]

        outputs_per_block = prod(self._block_shape)
        weight_bytes = outputs_per_block * get_byte_size(finalizer.weight_type)
        inside_weights = reserve_bytes(weight_bytes) if finalizer.has_window_weights else 0
        padded_weights = reserve_bytes(weight_bytes) if finalizer.padded else 0
        components = [stage_outputs[index] for index in last_stages]
        if self._is_general and self._finalizer_kernel:  # it passes what it selects to the bytecode in two buffers
            selected_bytes = outputs_per_block * get_byte_size(finalizer.vote_type or finalizer.components[0])
            components += [reserve_bytes(selected_bytes) for _ in range(2)]
        workspace = reserve_bytes(abi.WORKSPACE_BYTES) if self._is_general else 0
        return _ScratchLayout(
            total_bytes=total_bytes,
            window_tables=window_tables,
            stage_outputs=stage_outputs,
            temporaries=temporaries,
            call_records=call_records,
            components=components,
            inside_weights=inside_weights,
            padded_weights=padded_weights,
            workspace=workspace,
        )

    def _link_records(self) -> _LinkedRecords:
        """Return the records that all calls share, loading the kernels and building them on the first call."""
        if self._linked_records is None:
            kernel_addresses = loader.load_kernels(self.list_specs())
            constants, constant_arrays = self._build_constants()
            bytecode_addresses, bytecode_arrays = self._assemble_bytecode(kernel_addresses)
            stage_kernels = [kernel_addresses[spec] for spec in self._list_stage_specs()]
            self._linked_records = _LinkedRecords(
                driver=loader.wrap_kernel(kernel_addresses[abi.DRIVER]),
                stages=self._build_stage_records(stage_kernels, bytecode_addresses),
                constants=constants,
                component_offsets=np.array(self._scratch.components, np.int64),
                referenced_arrays=[*constant_arrays, *bytecode_arrays],
                describe_axis=lru_cache(_AXIS_CACHE_SIZE)(self._describe_axis),
            )
        return self._linked_records

    def _assemble_bytecode(self, kernel_addresses: dict[abi.KernelSpec, int]) -> tuple[dict[int, int], list[Array]]:
        """Return the address of each stage's assembled bytecode, and the arrays that those addresses depend on."""
        if not self._is_general:
            return {}, []
        from poolcli.kernels.cpu.interpreter.bytecode import assemble_bytecode

        scratch = self._scratch
        buffer_offsets: dict[BufferId, int] = {
            "inside_weights": scratch.inside_weights,
            "padded_weights": scratch.padded_weights,
        }
        buffer_offsets.update(enumerate(scratch.components))
        addresses_by_stage = {}
        referenced_arrays = []
        for stage_index, bytecode in self._get_bytecode().items():
            assembled = assemble_bytecode(bytecode, kernel_addresses, buffer_offsets)
            addresses_by_stage[stage_index] = get_address(assembled.record)
            referenced_arrays += [assembled.record, *assembled.referenced_arrays]
        return addresses_by_stage, referenced_arrays

    def _build_stage_records(self, kernel_addresses: Sequence[int], bytecode_addresses: dict[int, int]) -> Array:
        """Return a STAGE record for each stage and for the finalizer. Both arguments are by stage index."""
        scratch = self._scratch
        pass_records = [
            abi.pack_fields(
                abi.STAGE,
                kernel=kernel_addresses[index],
                bytecode=bytecode_addresses.get(index, 0),
                axis=stage.axis,
                gathered_taps=stage.gathered_taps,
                input_number=stage.input_number,
                source_size=get_byte_size((stage.map_spec or stage.spec).source),
                target_size=get_byte_size(stage.spec.state),
                buffer=scratch.stage_outputs[index],
                temp_buffer=scratch.temporaries[index],
                call=scratch.call_records[index],
            )
            for index, stage in enumerate(self._stages)
        ]
        finalizer_record = abi.pack_fields(
            abi.STAGE,
            kernel=kernel_addresses[-1],
            bytecode=bytecode_addresses.get(len(self._stages), 0),
            source_size=1,  # so that its source is an index into the block, valid for every component
            target_size=get_byte_size(self._finalizer.target),
            temp_buffer=scratch.temporaries[-1],
            call=scratch.call_records[-1],
        )
        return np.array([*pass_records, finalizer_record], abi.STAGE)

    def _build_constants(self) -> tuple[Array, list[Array]]:
        """Return the CONSTANTS record, and the arrays that it points to."""
        row_bytes = self._finalizer_lanes * get_byte_size(self._finalizer.components[0])
        comparator_offsets = abi.build_sorting_network(self._gathered_taps) * row_bytes
        arrays = {
            "match_values": self._compared_values,
            "network": comparator_offsets,
            "tap_rows": self._list_tap_rows(),
        }
        values = self._state.constants | {name: get_address(array) for name, array in arrays.items()}
        values |= {"comparator_count": len(comparator_offsets), "tap_count": self._gathered_taps}
        return make_constants_record(values), list(arrays.values())

    def _list_tap_rows(self) -> Array:
        """Return the buffer row of each tap of a window, with taps in C order of the user's axes.

        Each stage gathers its taps over all rows so far, so the last stage's tap varies slowest between rows.
        """
        first_component_stages = schedule.get_first_component_stages(self._stages)
        gathering_stages = [stage for stage in reversed(first_component_stages) if stage.gathered_taps]
        rows = np.arange(max(self._gathered_taps, 1), dtype=np.int64)
        rows = rows.reshape([stage.gathered_taps for stage in gathering_stages])
        user_axes = [self._order[stage.axis - 1] for stage in gathering_stages]
        return rows.transpose(np.argsort(user_axes).tolist()).flatten()

    def _describe_axis(
        self, axis: int, input_range: range, output_range: range, input_stride: int, output_stride: int
    ) -> _CallAxis:
        """Return the AXIS record of `axis` for one call. Strides are in elements."""
        windows = self._windows[axis]
        block_count = ceil_div(len(output_range), self._block_shape[axis])
        block_length = ceil_div(len(output_range), block_count)
        # A short last block is shifted back to overlap the previous one, so that it keeps its length. That is not
        # possible in a scan, which continues from the previous block, nor where states would take a voxel twice.
        shifts_last_block = axis != self._scan_axis and self._finalizer.finalizer != "state"
        has_short_block = len(output_range) % block_length and not shifts_last_block
        has_edge_windows = (
            windows.has_overlap or windows.padding_before or windows.window_count * windows.step > windows.input_length
        )
        fields = abi.pack_fields(
            abi.AXIS,
            length=windows.input_length,
            step=windows.step,
            span=windows.span,
            unit=windows.denominator,
            pad_before=windows.padding_before,
            pad_after=windows.padding_after,
            dilation=windows.dilation,
            weighted=windows.is_weighted,
            snap=windows.snap_tolerance,
            in_start=input_range.start,
            in_stop=input_range.stop,
            out_start=output_range.start,
            out_stop=output_range.stop,
            block_length=block_length,
            block_count=block_count,
            index_weight=self._index_weights[axis],
            shifts_last_block=shifts_last_block,
            reads_to_end=schedule.reads_whole_axis(windows, self._block_shape[axis]),
            is_reduced=all(stage.axis != axis for stage in self._stages),
            has_window_weights=self._has_window_weights(axis),
            window_table=self._scratch.window_tables[axis],
            in_stride=input_stride,
            out_stride=output_stride,
        )
        return _CallAxis(fields, block_count, has_irregular_blocks=bool(has_edge_windows or has_short_block))

    def _plan_runs(self, block_counts: Sequence[int], is_irregular: Sequence[bool]) -> tuple[int, int]:
        """Return the axis along which a thread claims a run of blocks, and the number of blocks in a run.

        Runs follow the storage order if all blocks are alike. Otherwise they follow the slowest axis, on which
        neighboring blocks share their halo and their window tables. Both arguments are by axis.
        """
        divided_axes = [axis for axis, block_count in enumerate(block_counts) if block_count > 1] or [0]
        run_axis = divided_axes[0] if any(is_irregular[axis] for axis in divided_axes[1:]) else divided_axes[-1]
        blocks_per_run = min(_MAX_BLOCKS_PER_RUN, prod(block_counts) // MIN_RUN_COUNT)
        if self._scan_axis:
            run_axis = self._scan_axis
            min_scan_blocks = (
                _WINDOWS_PER_SCAN_RUN * self._windows[run_axis].max_tap_count // self._block_shape[run_axis]
            )
            blocks_per_run = max(blocks_per_run, min_scan_blocks)
        runs_along_axis = ceil_div(block_counts[run_axis], max(blocks_per_run, 1))
        return run_axis, ceil_div(block_counts[run_axis], runs_along_axis)


def get_element_strides(array: Array) -> list[int]:
    """Return the strides of `array` in elements."""
    return [stride // array.itemsize for stride in array.strides]


def count_useful_threads(work_bytes: int) -> int:
    """Return the number of threads that are worth waking for a call that processes `work_bytes`."""
    return max(1, work_bytes // _MIN_BYTES_PER_THREAD)


def list_compared_values(reduction: ReductionSpec) -> Array:
    """Return the values that the value map compares voxels with: the ignored ones except NaN, then the labels."""
    ignored_values = [value for value in reduction.ignored_values if not math.isnan(value)]
    labels = reduction.label_filter.values if reduction.label_filter else ()
    return np.array([*ignored_values, *labels], reduction.input_dtype)


def make_constants_record(values: Mapping[str, float]) -> Array:
    """Return a CONSTANTS record with `values`, by field name. Integers wrap around to int64."""
    constants = np.zeros(1, abi.CONSTANTS)
    for name, value in values.items():
        constants[name] = value if abi.CONSTANTS[name].kind == "f" else (value + 2**63) % 2**64 - 2**63
    return constants


def compute_mask_offset(data: Array, mask: Array) -> int:
    """Return the offset that, added to a voxel's address divided by its size, gives the address of its mask byte.

    `data` and `mask` must have the same strides in elements.
    """
    return get_address(mask) - get_address(data) // data.itemsize


def specialize_finalizer(finalizer: FinalizerSpec, tap_count: int, vector_bytes: int) -> FinalizerSpec:
    """Return `finalizer` for registers of `vector_bytes`, and with the `tap_count` that it selects from."""
    element_types = [finalizer.components[0], *filter(None, (finalizer.index_type, finalizer.vote_type))]
    if finalizer.finalizer == "midpoint":
        element_types.append("f32")
    elif finalizer.finalizer not in ("state", "selected") and (finalizer.affine or finalizer.finalizer != "extremum"):
        element_types.append(finalizer.weight_type)
    if tap_count > abi.MAX_REGISTER_TAPS:  # the kernel is then specialized only for an upper bound
        tap_limit = 255 if finalizer.loop == "median" else abi.MAX_PAIRWISE_TAPS
        tap_count = tap_limit if tap_count <= tap_limit else schedule.ANY_TAP_COUNT
    return finalizer._replace(lanes=schedule.count_tuned_lanes(vector_bytes, *element_types), taps=tap_count)
