"""The interface between Python and the compiled kernels: kernel specs, and the records that both sides access.

Element types are strings such as "u8", "i128" and "f32". Addresses, offsets and strides are in bytes unless noted.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_REGISTER_TAPS = 32  # windows up to this size are sorted or compared in registers
MAX_PAIRWISE_TAPS = 128  # up to this size, comparing all pairs of taps finds a mode faster than sorting does
MAX_UNROLLED_TAPS = 8  # the taps that one loop unrolls; more would exhaust the address registers
POSITION_BITS = 12  # the width of a tap's index within its window
MAX_GATHERED_TAPS = 2**POSITION_BITS  # the largest window whose taps a kernel gathers all at once
BUFFER_PADDING_BYTES = 1024  # unused bytes at the end of each scratch buffer, so that stores need no mask
MAX_RANK = 20
DRIVER_BYTES = 2048  # reserved for the driver's per-axis arrays, at the start of each thread's scratch memory
RADIX4_STRIP_BYTES = 4096  # the bytes of rows that the radix-4 pass processes per batch


def get_element_type(dtype: np.dtype[Any]) -> str:
    """Return the element type of a NumPy `dtype`. Booleans are "u8"."""
    kind = "u" if dtype.kind == "b" else dtype.kind
    return f"{kind}{8 * dtype.itemsize}"


def get_bit_width(element_type: str) -> int:
    """Return the width of `element_type` in bits."""
    return int(element_type[1:])


def get_byte_size(element_type: str) -> int:
    """Return the size of `element_type` in bytes, rounded up."""
    return -(-get_bit_width(element_type) // 8)


def get_unsigned_type(min_bits: int) -> str:
    """Return the narrowest unsigned element type that has at least `min_bits` bits."""
    return f"u{max(8, 2 ** (min_bits - 1).bit_length())}"


def get_extremum_type(value_type: str) -> str:
    """Return the 64-bit element type in which a SUMMARY record stores the extrema of `value_type` values."""
    return value_type if get_bit_width(value_type) == 64 else "f64"


class PassSpec(NamedTuple):
    """The spec of a kernel that reduces one axis of a block, for one state component."""

    source: str  # the element type that it reads; equal to `state` unless there is a value map
    state: str = ""  # the element type of the state component
    merge: str = ""  # a key of reducers.MERGES
    value_map: str = ""  # a key of reducers.VALUE_MAPS
    tap_transform: str = ""  # a key of reducers.TAP_TRANSFORMS
    ignored_count: int = 0  # the number of values other than NaN that the value map excludes
    ignore_nan: bool = False
    label_count: int = (
        0  # the number of labels after those values; the map "zero" gives a label 1, and "one" gives it 0
    )
    masked: bool = False  # the value map also excludes the voxels whose mask byte is 0
    key_shift: int = 0  # the number of bits below the key, in a state that also stores an index
    integer_power: int = 0  # the exponent of lp, if it is a small integer
    # The scheduler sets the remaining fields.
    loop: str = ""  # outer_axis, scan, shifted_merge, strided_row, horizontal, gather or radix4
    lanes: int = 0
    stride: int = 0
    channels: int = 0  # set for loops whose lanes run along the reduced axis
    taps: int = 0  # the number of unrolled taps
    dilation: int = 0
    from_scratch: bool = False  # the source is the scratch buffer of an earlier stage
    general: bool = False  # it accepts any windows, and bytecode applies the value map

    @property
    def is_fractional_power(self) -> bool:
        """Whether the value map evaluates a logarithm and an exponential."""
        return self.value_map.endswith("power") and not self.integer_power


class FinalizerSpec(NamedTuple):
    """The spec of a kernel that converts states to output values."""

    source: str  # the element type of the input voxels
    target: str  # the element type of the output
    finalizer: str = ""  # a key of reducers.FINALIZERS, or "state" to merge into states in memory
    loop: str = "elementwise"  # or "median" or "mode", which select among all taps of a window
    components: tuple[str, ...] = ()  # the element type of each state component
    merge: str = ""  # the merge of the first component
    has_count_component: bool = False  # the last component is the total weight of the valid voxels
    has_window_weights: bool = False  # the driver computes each window's weight from its position
    weight_type: str = "f64"  # the float type of those weights, in which a mean is also divided
    may_be_empty: bool = False
    has_squares: bool = False  # the second component sums squares; a window needs more than CONSTANTS.ddof voxels
    affine: bool = False  # CONSTANTS.gain, bias and offset apply to the result
    padded: bool = False  # padding counts toward the divisor
    divides_exactly: bool = False  # no float represents these sums exactly, so an integer mean uses long division
    downscaled: bool = False  # the state is the true sum times CONSTANTS.downscale
    clamped: bool = False  # the state may have been clamped to stay in range, and is then invalid
    index_type: str = ""  # the element type of the index map
    key_shift: int = 0  # as in PassSpec
    integer_power: int = 0  # as in PassSpec
    boolean: bool = False  # the output holds only 0 and 1
    checks_overflow: bool = False  # a float that overflows `target` is reported as out of range
    vote_type: str = ""  # for mode, the element type that stores a tap's weight and position
    taps: int = 0  # the gathered taps per window, if at most MAX_REGISTER_TAPS; else the upper bound 128, 255 or 65535
    lanes: int = 0
    general: bool = False  # it only selects keys, and bytecode finalizes them


class DirectSpec(NamedTuple):
    """The spec of a kernel that pools small non-overlapping windows, or small balls, in one loop without passes."""

    value_maps: tuple[PassSpec, ...]  # one per state component
    finalizer: FinalizerSpec
    taps: tuple[int, ...]  # along each of the last three axes
    c_order: tuple[int, ...]  # those three axes in the user's axis order; empty unless that order breaks ties
    has_edges: bool  # some rows of windows have taps outside the volume
    ball: tuple[tuple[int, ...], ...] = ()  # the ball's taps in the user's C order; balls have stride 1
    loop: str = "direct"


class ControlSpec(NamedTuple):
    """The spec of a loop that calls other kernels. It is independent of element types, so one serves every job."""

    loop: str


DRIVER = ControlSpec("drive")
INTERPRETER = ControlSpec("interpret")


class InstructionSpec(NamedTuple):
    """The spec of a kernel that applies one `Lanes` operation to arrays."""

    name: str
    result: str  # an element type
    operands: tuple[str, ...]  # element types
    immediates: tuple[int, ...]  # integers that are compiled into the kernel


class ScatterSpec(NamedTuple):
    """The spec of the unpooling kernel."""

    value: str  # an element type
    index_type: str
    indexed: tuple[bool, ...]  # for each axis, whether the flat indices include it
    dilated: bool
    general: bool = False  # `indexed` is read from each UNPOOL_AXIS record at run time


class CountSpec(NamedTuple):
    """The spec of the kernel that counts each distinct value in windows of any size."""

    value: str  # an element type
    loop: str = "count"  # specs compare as tuples, so this keeps different kinds of spec unequal


class SlidingHistogramSpec(NamedTuple):
    """The spec of the sliding-histogram kernel, which finds each window's mode or a quantile."""

    is_mode: bool
    loop: str = "slide"


class SampleSpec(NamedTuple):
    """The spec of a kernel that interpolates a volume at each point of an oblique or warped grid."""

    value: str  # an element type: a float for linear, cubic and area, and otherwise unsigned
    method: str  # a value of --interpolation, or row_copy, which is nearest without displacements or clamping
    loop: str = "sample"


class VoteSpec(NamedTuple):
    """The spec of the kernel that finds the label with the most weight in each window of a parallel grid."""

    value: str  # an unsigned element type
    loop: str = "vote"


class FilterSpec(NamedTuple):
    """The spec of a kernel that computes weighted sums along one axis."""

    value: str  # a float element type
    is_along_rows: bool  # the axis is the contiguous one
    loop: str = "filter"


class DistributeSpec(NamedTuple):
    """The spec of the kernel that splits input voxels among the output voxels of an oblique grid."""

    loop: str = "distribute"


class SummarizeSpec(NamedTuple):
    """The spec of the kernel that computes a SUMMARY record for each region."""

    value: str  # an element type
    loop: str = "summarize"


class SummaryMergeSpec(NamedTuple):
    """The spec of the kernel that merges the partial summaries of each region."""

    extremum_type: str  # the element type of a summary's minimum and maximum
    loop: str = "join"


type KernelSpec = (
    PassSpec
    | FinalizerSpec
    | DirectSpec
    | ControlSpec
    | InstructionSpec
    | ScatterSpec
    | CountSpec
    | SlidingHistogramSpec
    | SampleSpec
    | VoteSpec
    | FilterSpec
    | DistributeSpec
    | SummarizeSpec
    | SummaryMergeSpec
)


def get_address(array: NDArray[Any]) -> int:
    """Return the memory address of the first element of `array`."""
    return array.ctypes.data


def _define_record(integers: Sequence[str], floats: Sequence[str] = ()) -> np.dtype[Any]:
    """Return a structured dtype with the int64 fields `integers`, followed by the float64 fields `floats`."""
    return np.dtype([(name, "i8") for name in integers] + [(name, "f8") for name in floats])


def get_field_offset(record: np.dtype[Any], name: str) -> int:
    """Return the byte offset of the field `name` in `record`."""
    assert record.fields is not None
    return int(record.fields[name][1])


def pack_fields(record: np.dtype[Any], **fields: float) -> tuple[float, ...]:
    """Return the values of `fields` in the field order of `record`. Omitted fields are 0."""
    values = tuple([fields.pop(name, 0) for name in record.names or ()])
    assert not fields, fields
    return values


# The run-time constants of a reducer. An affine result is (gain * sum + bias * count) / divisor + offset.
CONSTANTS = _define_record(
    integers=[
        "key_xor_mask",  # see encode_key
        "max_numeric_key",  # larger keys are NaNs
        "match_values",  # the address of the values to ignore, followed by the labels
        "empty_value",  # the output bits of an empty window
        "has_empty_value",  # if 0, an empty window is out of range
        "index_limit",  # the number of distinct flat indices
        "network",  # the address of a sorting network
        "comparator_count",
        "tap_count",  # the gathered taps per window
        "tap_rows",  # the address of a list: the buffer row of each tap, in C order
        "leading_mask",  # the bits of a float64 that sum exactly
    ],
    floats=[
        "slope",  # real value = stored value * slope + intercept
        "intercept",
        "power",
        "root",  # 1 / power
        "gain",
        "bias",
        "offset",
        "divisor",
        "downscale",  # a power of two that keeps a float64 sum from overflowing
        "upscale",  # 1 / downscale
        "ddof",
        "noise_floor",  # squared deviations below this fraction of the sum of squares are rounding error
        "quantile",
    ],
)

# One axis of a job. The fields up to `snap` are those of its AxisWindows.
AXIS = _define_record(
    [
        "length",
        "step",
        "span",
        "unit",
        "pad_before",
        "pad_after",
        "dilation",
        "weighted",
        "snap",
        "in_start",  # the input array covers the voxels [in_start, in_stop)
        "in_stop",
        "out_start",  # the outputs [out_start, out_stop) are requested
        "out_stop",
        "block_length",  # in outputs
        "block_count",
        "index_weight",  # the axis's stride in flat indices
        "shifts_last_block",  # a short last block overlaps the previous one, and so keeps its shape
        "reads_to_end",  # a block includes the voxels after the last window, and so stays contiguous
        "is_reduced",  # the input is already in output coordinates
        "has_window_weights",  # the axis contributes a factor to each window's weight
        "window_table",  # the scratch offset of the current block's WINDOW records, or 0
        "in_stride",  # in elements
        "out_stride",  # in elements
    ]
)

# One window on one axis, in coordinates relative to its block.
WINDOW = _define_record(
    integers=[
        "first",  # the voxel of the first tap
        "tap_count",
        "edge",  # the window's start, in 1/unit of a voxel
    ],
    floats=["inside_weight", "padded_weight"],  # without and with padding
)

# One stage of a job: a pass, or last of all the finalizer.
STAGE = _define_record(
    [
        "kernel",
        "axis",
        "gathered_taps",  # if not 0, the stage copies this many taps to separate rows instead of merging them
        "input_number",  # the job's input that it reads, counted from 1; 0 for the previous stage's output
        "source_size",
        "target_size",
        "buffer",  # the scratch offset of its output
        "temp_buffer",  # a scratch offset
        "call",  # the scratch offset of its CALL record
        "bytecode",  # the address of the BYTECODE record that maps or finalizes for a general stage, or 0
    ]
)

# One invocation of the driver. Buffers are offsets in each thread's scratch memory, or 0.
JOB = _define_record(
    [
        "rank",
        "axes",
        "stages",
        "stage_count",
        "constants",
        "index_size",
        "weight_size",
        "components",  # the address of a list of buffers, one per state component
        "inside_weights",
        "padded_weights",
        "workspace",
        "task_count",  # threads claim tasks: `blocks_per_task` consecutive blocks along `inner_axis`
        "inner_axis",
        "blocks_per_task",
        "next_task",  # an atomic counter
        # The remaining fields change with every invocation.
        "output",
        "indices",
        "mask",  # as in CALL
        "source",  # the addresses of any further inputs follow this field
    ]
)

# The arguments of one pass or finalizer. The source has `row_count` rows of `length` voxels along the reduced axis,
# and each voxel is `run_length` contiguous elements.
CALL = _define_record(
    [
        "constants",
        "axis",
        "table",  # the address of the WINDOW records
        "temp_buffer",
        "tap",  # the tap to gather, or -1 to merge all taps
        "source",
        "target",
        "row_count",
        "source_row_stride",
        "target_row_stride",
        "source_step",  # the stride along the reduced axis
        "target_step",
        "run_length",
        "length",
        "output_count",
        "origin",  # the block's first voxel on the reduced axis
        "first_output",
        "scratch",
        "components",
        "inside_weights",
        "padded_weights",
        "indices",
        "index_row_stride",
        "pitch",  # the elements between the rows of consecutive gathered taps
        "bytecode",
        "workspace",
        "source_size",
        "mask",  # a voxel's mask byte is at its address / its size + `mask`
        # The state that a scan pass saves for its next call.
        "next_output",
        "last_base",
        "pivot",
        "scan_end",
        # Private to the driver. `loop_count` LOOP records follow the CALL record.
        "loop_count",
        "call_count",
        "tap_size",  # the bytes between the targets of consecutive gathered taps
    ]
)

# One loop of the driver around a kernel call. Strides are in elements.
LOOP = _define_record(["length", "source_stride", "target_stride"])
CALL_BYTES = CALL.itemsize + MAX_RANK * LOOP.itemsize

# A bytecode program. Each instruction is its kernel's address, then MAX_OPERANDS OPERAND records, the result first.
BYTECODE = _define_record(
    [
        "interpreter",
        "instructions",
        "instruction_count",
        "ports",
        "port_count",
        "batch_length",  # the maximum number of elements per run of the instructions
        "out_of_range_flags",  # the workspace offset of one flag per element, or 0
    ]
)

# An operand is at `offset` from the frame entry `base`. `index_mask` has all bits set, or is 0 for a constant.
OPERAND = _define_record(["base", "offset", "index_mask"])
MAX_OPERANDS = 4
INSTRUCTION_BYTES = 8 + MAX_OPERANDS * OPERAND.itemsize

# An array that bytecode reads or writes: one of the call's arrays, or the buffer at `offset` in scratch memory.
# Short rows are copied to or from `register`, an offset in the workspace.
PORT = _define_record(["array", "offset", "size", "is_output", "register"])
SOURCE, TARGET, INDICES, MASK, BUFFER = range(5)  # the values of PORT.array

# The entries of the interpreter's frame: the number of elements to process, and then the base addresses.
COUNT, ABSOLUTE, WORKSPACE, FIRST_PORT = range(4)
MAX_INSTRUCTION_LANES = 64  # an instruction rounds its element count up to a multiple of its own lane count
REGISTER_BYTES = 4096  # the few registers that are live at once stay in the L1 cache
MAX_REGISTERS = 24
MAPPED_STRIP_BYTES = 4096  # the mapped states that a general pass buffers per tap
GENERAL_TAPS = 2  # the taps that a general outer-axis pass merges per sweep

# A workspace contains the CALL record that runs a pass's value map, the frame, the mapped states and the registers.
FRAME_OFFSET = 1024
MAPPED_OFFSET = 2048
REGISTERS_OFFSET = MAPPED_OFFSET + GENERAL_TAPS * MAPPED_STRIP_BYTES + BUFFER_PADDING_BYTES
REGISTER_PITCH = REGISTER_BYTES + 192  # avoids 4K aliasing between registers
WORKSPACE_BYTES = REGISTERS_OFFSET + MAX_REGISTERS * REGISTER_PITCH

# One axis of an unpooling: `count` windows, the first at `edge`, are scattered into the voxels [in_start, in_stop).
UNPOOL_AXIS = _define_record(
    integers=["count", "value_stride", "index_stride", "position", "indexed"],
    floats=[
        "length",
        "step",
        "span",
        "unit",
        "dilation",
        "edge",
        "in_start",
        "in_stop",
        "target_stride",  # in elements
        "inverse_weight",  # 1 / the axis's stride in flat indices
        "inverse_length",
        "inverse_dilation",
    ],
)

# One call of the counting kernel. It appends up to `capacity` ENTRY records to `entries`, and looks them up in a
# hash table of 2**slot_bits `slots`. `source` is the address that voxel 0 of every axis would have.
COUNTING = _define_record(
    ["rank", "axes", "source", "slots", "slot_bits", "entries", "capacity", "entry_count", "masked", "mask"]
)

# One axis of a COUNTING call.
COUNTING_AXIS = _define_record(
    [
        "window_count",
        "coverage",  # the address of one COVERAGE record per window
        "stride",
        "dilation",
        "unit",
        "weighted",
        "index_weight",  # the axis's stride in flat voxel indices
        "window_weight",  # the axis's stride in flat window indices
        "window",  # `window` and `tap` are the position at which the kernel resumes
        "tap",
    ]
)

# The taps of one window that the input covers. `start` and `stop` are the window's edges, in 1/unit of a voxel.
COVERAGE = _define_record(["first", "tap_count", "start", "stop"])

# One distinct value in one window: its total weight and its lowest flat index. Masked voxels have `is_valid` 0.
ENTRY = _define_record(["window", "label", "weight", "first_index", "is_valid"])

# One call of the sliding-histogram kernel. Offsets and strides are in elements of `voxels`.
SLIDING = _define_record(
    integers=[
        "voxels",  # int32 ranks
        "corners",  # the offset of the first window of each line
        "line_count",
        "window_count",  # per line
        "step",  # in taps along a line
        "stride",  # between taps along a line
        "rows",  # a window, as TAP_ROW records along the line
        "row_count",
        "tie_rows",  # for the mode: the same window, as TAP_ROW records whose taps are in C order
        "tie_stride",  # between the taps of those
        "tap_count",
        "counts",  # the histogram
        "bucket_totals",  # one int64 per 2**bucket_bits ranks for a quantile, or per frequency for the mode
        "bucket_bits",
        "max_count",  # an upper bound of `counts`
        "nan_rank",  # or 0
        "selected_indices",  # two int32 for each nonempty window: its lower and its upper rank, counted from 0
        "voxel_counts",  # an int32 for each window: its number of valid voxels
    ],
    floats=["quantile"],
)

# Consecutive taps of a window: the offsets from its corner of the first tap, and of the one after the last.
TAP_ROW = _define_record(["start", "stop"])

FILTER_VECTOR_BYTES = 128  # of the values that a filter kernel sums at once

# One call of a filter kernel. It filters lines of the source into lines of the target.
FILTERING = _define_record(
    [
        "source",
        "target",
        "line_count",
        "source_offsets",  # these two lists have the byte offset of each line
        "target_offsets",
        "source_stride",  # these two are the bytes between the voxels of a line
        "target_stride",
        "run_length",  # each voxel of a line starts a run of this many contiguous values, which are filtered alike
        "input_count",  # voxels in a line of the source
        "output_count",
        "taps",  # a TAPS record for each output
        "weights",  # of the values' type
        "workspace",  # along rows: FILTER_VECTOR_BYTES for each input and output of a line
    ]
)

# One output of a filter: `pivot + scale * sum(weight * (voxel - pivot))`, which keeps a constant input exact.
TAPS = _define_record(["first_voxel", "tap_count", "pivot_voxel", "first_weight"], ["scale"])

SAMPLE_LANES = 8  # the outputs that a sampling kernel computes at once
SAMPLE_LOCATION_BYTES = 32 * SAMPLE_LANES  # an offset, an outside flag and three fractions for each lane
SAMPLE_VOTE_BYTES = 16 * SAMPLE_LANES  # a label and a weight for each lane

# One call of a sampling kernel: a contiguous box of outputs, and a SAMPLED_AXIS record for each axis of the source.
# Each output has `point_count` points: its center, and then any that area and label use in its place. The other
# methods write a box for each point.
SAMPLING = _define_record(
    [
        "source",
        "target",
        "inside",  # optional; receives a byte for each output, which is 0 if it has no value
        "planes",
        "rows",
        "columns",
        "axes",
        "point_count",
        "point_offsets",  # for each point, its fixed-point offset from the center along each of three axes
        "displacements",  # optional: float32 by component, point and output, and SAMPLE_LANES more to read
        "strip_length",  # the outputs that are located at once; a multiple of SAMPLE_LANES
        "workspace",  # for the locations of one strip; for area, twice that; for label, that for each point
        # The rest are for label only.
        "validity_offset",  # optional: the bytes from a voxel to an equally wide one that is 1 if it is valid, else 0
        "corner_order",  # eight groups of four bits: the voxels around a point, as a bit for each axis, in tie order
        "votes",  # SAMPLE_VOTE_BYTES for each of those voxels of each point
    ],
    ["fill"],  # for floats, the value of an output outside the source; otherwise that is 0
)

# One axis of the source: the first output's position on it, and the increment per plane, row and column of the box.
# Positions are fixed-point numbers with FRACTION_BITS fractional bits, in which voxel i spans [i, i + 1).
SAMPLED_AXIS = _define_record(
    [
        *("start", "per_plane", "per_row", "per_column", "length", "stride"),
        "inside_start",  # a point in the voxels from here to `inside_stop` is inside, and is clamped to `length`
        "inside_stop",
    ],
    ["per_component_0", "per_component_1", "per_component_2"],  # voxels for each unit of a displacement
)

# One call of the voting kernel. Each tap of a row of outputs is a row of the source, with a label for each output.
# Those rows, and those of `column_weights`, can be read SAMPLE_LANES elements past their end.
VOTING = _define_record(
    [
        "source",
        "target",
        "rows",
        "columns",
        "tap_count",
        "row_offsets",  # by row and tap, in bytes
        "row_weights",  # float64 by row and tap
        "column_weights",  # float64 rows, by which `row_weights` are multiplied
        "column_weight_offsets",  # by tap, in bytes
        "votes",  # SAMPLE_VOTE_BYTES for each tap
    ]
)

# One call of the distribution kernel: a box of sub-voxels, and a SAMPLED_AXIS record for each axis of `totals`.
DISTRIBUTION = _define_record(
    [
        "values",
        "totals",
        "axes",
        "overlap_tables",
        "planes",
        "rows",
        "columns",
        "plane_offsets",  # these three lists map a sub-voxel's indices to its element of `values`
        "row_offsets",
        "column_offsets",
    ]
)

# The statistics of one region at one position on the non-spatial axes.
SUMMARY = _define_record(
    integers=[
        "label",
        "position",
        "values_offset",  # the index of the region's first value, if the values are copied
        "minimum",  # the bits of a value of the extremum type
        "maximum",
    ],
    floats=[
        "count",
        "sum",
        "sum_error",  # the rounding error of `sum`
        "squares",
        "squares_error",
        "peak_index",  # the flat index of the maximum, counted backwards
        "index_sum_0",  # the sum of the voxels' indices on each spatial axis
        "index_sum_1",
        "index_sum_2",
        "squared_deviations",
    ],
)
# A SUMMARY, followed by the half-open bounding box of its voxels on each spatial axis.
BOUNDED_SUMMARY = np.dtype(
    SUMMARY.descr + [(f"{bound}_{axis}", "i8") for bound in ("start", "stop") for axis in range(3)]
)
SUMMARY_LANES = 8

# One call of the summary kernel, on `position_count` arrays of `voxel_count` values.
SUMMARIZING = _define_record(
    integers=[
        "values",
        "voxel_count",
        "position_count",
        "mask",  # or 0
        "mask_pitch",
        "starts",  # of the runs
        "lengths",
        "bounds",  # region n has the runs [bounds[n], bounds[n + 1])
        "region_count",
        "region_indices",  # if not 0, a uint16 for each voxel, which replaces the runs
        "summaries",
        "summary_size",  # in bytes: that of SUMMARY, or of BOUNDED_SUMMARY to compute bounding boxes
        "lane_summaries",  # working memory: one summary per lane
        "copies",  # receives the valid values, unless it is 0
        "needs_squares",
        "needs_extrema",
        "needs_coordinates",
        # The remaining fields describe the box on the spatial axes, in storage order. No run spans two rows.
        "rows",
        "columns",
    ],
    floats=["corner_0", "corner_1", "corner_2", "weight_0", "weight_1", "weight_2", "index_limit"],
)

# One call of the summary-merging kernel. It reads `count` summaries in `order`, and returns the number in `merged`.
SUMMARY_MERGE = _define_record(
    ["summaries", "summary_size", "order", "count", "merged", "leading_mask"], ["noise_floor"]
)


@cache
def build_sorting_network(length: int) -> NDArray[np.uint32]:
    """Return the index pairs that Batcher's merge exchange compares to sort `length` items.

    See Knuth, volume 3, algorithm 5.2.2M.
    """
    pairs = [np.empty((0, 2), np.uint32)]
    top_bit = (1 << (max(length, 1) - 1).bit_length()) // 2
    bit = top_bit
    while bit:
        upper_bit = top_bit
        required_bit = 0
        distance = bit
        while distance:
            lower_indices = np.flatnonzero(np.arange(max(0, length - distance)) & bit == required_bit)
            pairs.append(np.stack([lower_indices, lower_indices + distance], axis=1).astype(np.uint32))
            distance = upper_bit - bit
            upper_bit //= 2
            required_bit = bit
        bit //= 2
    return np.concatenate(pairs)
