"""Chooses the order, loop and vector width of a reduction's passes, and the shape of a cache block.

Every choice that affects the order of floating-point additions depends only on the windows, never on the tile or
the CPU. That keeps results bit-identical.

A pass has one of these loops, which docs/kernels.md describes: "outer_axis", "scan", "strided_row", "radix4",
"gather" and "horizontal".
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile
from math import prod
from typing import NamedTuple

from poolcli.kernels import abi
from poolcli.kernels.abi import MAX_UNROLLED_TAPS, PassSpec, get_byte_size
from poolcli.kernels.state_specs import StateComponent, strip_value_map
from poolcli.model.boxes import Shape
from poolcli.model.windows import AxisWindows, ceil_div

# Limits on the bytes that one pass writes for a block. The first keeps a block in the L1 cache, which is up to 1.5x
# faster than the L2 cache. The others give that up for less halo, or for longer rows to sort.
BLOCK_BYTES = 10 * 1024
_WHOLE_ROW_BLOCK_BYTES = 32 * 1024  # whole rows are read as one stream; half rows take twice as long
OVERLAP_BLOCK_BYTES = 128 * 1024
WIDE_BLOCK_BYTES = 1024 * 1024
_MAX_TEMPORARY_BYTES = 20 * 1024 * 1024  # of one pass
_MAX_CACHED_INPUT_BYTES = 32 * 1024 * 1024  # a larger input is assumed to come from main memory
_HALOS_PER_BLOCK = 8  # a block's thickness in multiples of its halo, where that fits
# The outputs that a block should have along an axis and the faster ones, to sort or to merge efficiently.
_MIN_SORTED_OUTPUTS = 128
_MIN_MERGED_OUTPUTS = 512
_LONG_ROW_OUTPUTS = 64  # with this many on the faster axes alone, those minimums do not apply
_MIN_BLOCK_COUNT = 8  # fewer leave threads idle

MAX_CHANNEL_COUNT = 8  # up to this many elements on the faster axes count as the channels of one voxel
MAX_GATHER_PASS_TAPS = 4  # in a longer window, the horizontal pass fills its lanes well enough
_MIN_LONG_WINDOW_TAPS = 16
_MAX_STRIDED_PASS_PITCH = 32  # elements between windows; above it, the strided row pass wastes most of its lanes
_MAX_RADIX4_PASS_SPAN = 2**14  # above it, the rows exceed the cache and a scan is faster
_MIN_SLIDING_OVERLAP = 6  # with each voxel in this many windows, sharing partial results is faster
# The lane count of the horizontal pass decides the order of a float sum, so it must not depend on the CPU.
FLOAT_SUM_LANES = 32
_MIN_REGISTER_BYTES = 16
ANY_TAP_COUNT = 65535  # as a finalizer's `taps`: any window size that a kernel can hold


class Stage(NamedTuple):
    """One pass of a pipeline, with its axis and its input."""

    spec: PassSpec
    axis: int
    gathered_taps: int = 0  # the number of taps that it copies to separate rows; 0 if it merges them
    input_number: int = 0  # the input array that it reads, counted from 1; 0 for the previous stage's output
    map_spec: PassSpec | None = None  # for a general pass, the value map that bytecode applies to the voxels


class _InnerAxes(NamedTuple):
    """The axes that vary faster in storage than the axis of a pass."""

    axis_windows: Sequence[AxisWindows]
    element_count: int  # that the pass reads along them, for each voxel of its axis
    is_undivided: bool  # each call covers all of their outputs

    @property
    def channel_count(self) -> int:
        """The product of their lengths in the input volume."""
        return prod(windows.input_length for windows in self.axis_windows)

    @property
    def is_one_pixel(self) -> bool:
        """Whether they are a few channels, all of which every call holds."""
        is_all_read = all(
            windows.get_input_range(range(windows.window_count)) == range(windows.input_length)
            for windows in self.axis_windows
        )
        return self.is_undivided and self.element_count == self.channel_count <= MAX_CHANNEL_COUNT and is_all_read


def _round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def count_tuned_lanes(vector_bytes: int, *element_types: str) -> int:
    """Return the lanes in two registers of the widest of `element_types`, which is enough to hide loop overhead."""
    return max(4, 2 * vector_bytes // max(map(get_byte_size, element_types)))


def count_gather_pass_lanes(state_type: str) -> int:
    """Return the number of windows that the gather pass takes at once. Each needs a register for its address."""
    return 8 if get_byte_size(state_type) <= 4 else 4


def has_high_overlap(windows: AxisWindows) -> bool:
    """Return whether each voxel lies in so many of `windows` that they should share partial results."""
    covered_length = min(windows.max_tap_count, windows.window_count * windows.step)
    return windows.denominator == 1 and covered_length >= _MIN_SLIDING_OVERLAP * windows.step


def has_long_windows(windows: AxisWindows) -> bool:
    """Return whether `windows` shrink their axis so much that its pass should precede those of slower axes."""
    return windows.max_tap_count >= _MIN_LONG_WINDOW_TAPS and not has_high_overlap(windows)


def plan_stages(
    component: StateComponent,
    axis_windows: Sequence[AxisWindows],
    input_shape: Sequence[int],
    output_shape: Sequence[int],
    reduced_axes: Sequence[int],
    input_number: int,
    vector_bytes: int,
) -> list[Stage]:
    """Return the stages that reduce `component` along `reduced_axes`, starting from the array `input_number`.

    The shapes are the largest of one call. Axes are in storage order, after the extra axis 0. `vector_bytes` is
    the width of a register.
    """
    map_spec = component.map_spec
    shape = list(input_shape)  # of what the next pass reads
    stages: list[Stage] = []
    for axis in _order_passes(map_spec, axis_windows, reduced_axes):
        windows = axis_windows[axis]
        spec = (
            strip_value_map(map_spec)._replace(tap_transform=map_spec.tap_transform, from_scratch=True)
            if stages
            else map_spec
        )
        if not axis or (spec.tap_transform != "index" and not windows.is_weighted):
            spec = spec._replace(tap_transform="")
        faster_axes = range(axis + 1, len(axis_windows))
        inner_axes = _InnerAxes(
            axis_windows=axis_windows[axis + 1 :],
            element_count=prod(shape[axis + 1 :]),
            is_undivided=all(output_shape[faster] == axis_windows[faster].window_count for faster in faster_axes),
        )
        lanes = count_tuned_lanes(vector_bytes, spec.state, spec.source)
        spec = _select_loop(spec, windows, inner_axes, lanes, copies_one_tap=component.gathers_taps or not axis)
        tap_count = windows.kernel_size if spec.loop == "strided_row" else windows.max_tap_count
        gathered_taps = tap_count if component.gathers_taps and axis else 0
        stages.append(Stage(spec, axis, gathered_taps, input_number=0 if stages else input_number))
        shape[axis] = min(windows.window_count, ceil_div(shape[axis] * windows.denominator, windows.step))
    return stages


def _order_passes(map_spec: PassSpec, axis_windows: Sequence[AxisWindows], reduced_axes: Sequence[int]) -> list[int]:
    """Return the axes in the order of their passes. A pass over the extra axis 0 only applies the value map."""
    if not reduced_axes:
        return [0]
    # The fastest axis with long windows goes first, which shrinks the block soonest. An axis with only a few channels
    # inside it does not, since most lanes would be empty.
    order = list(reduced_axes)
    for axis in reversed(reduced_axes):
        if (
            has_long_windows(axis_windows[axis])
            and prod(inner.input_length for inner in axis_windows[axis + 1 :]) > MAX_CHANNEL_COUNT
        ):
            order.remove(axis)
            order.insert(0, axis)
            break
    # An expensive value map gets its own pass wherever the first pass would apply it to a voxel several times. A key
    # before dilated windows does not, since a block would then hold their whole halo for a few taps.
    first_windows = axis_windows[order[0]]
    starts_on_fastest_axis = order[0] == len(axis_windows) - 1
    is_expensive = map_spec.is_fractional_power or (map_spec.value_map == "tie_key" and first_windows.dilation == 1)
    if is_expensive and map_spec.source[0] == "f" and first_windows.has_overlap:
        return [0, *order]
    if starts_on_fastest_axis and map_spec.is_fractional_power:
        return [0, *order]
    if starts_on_fastest_axis and first_windows.denominator > 1 and first_windows.max_tap_count <= MAX_GATHER_PASS_TAPS:
        return [0, *order]  # the gather pass reads only scratch memory
    return order


def _select_loop(
    spec: PassSpec, windows: AxisWindows, inner_axes: _InnerAxes, lanes: int, copies_one_tap: bool
) -> PassSpec:
    """Return `spec` with its loop and that loop's parameters, for a pass over `windows` with up to `lanes` lanes.

    With `copies_one_tap`, each call of the pass copies a single tap of every window.
    """
    channel_count = inner_axes.channel_count
    is_regular = windows.denominator == 1 and windows.span <= max(2 * windows.input_length, MAX_UNROLLED_TAPS)
    is_sliding = has_high_overlap(windows) and not copies_one_tap
    is_fastest_axis = not inner_axes.axis_windows

    has_only_channels = channel_count <= MAX_CHANNEL_COUNT and all(
        inner.is_identity for inner in inner_axes.axis_windows
    )
    has_radix4_size = windows.kernel_size > MAX_UNROLLED_TAPS and windows.span <= _MAX_RADIX4_PASS_SPAN
    if is_regular and is_sliding and has_only_channels and has_radix4_size:
        lanes = max(lanes, MAX_CHANNEL_COUNT)
        return spec._replace(loop="radix4", lanes=lanes, channels=channel_count, taps=windows.kernel_size)

    pitch = windows.step * channel_count
    max_kernel_size = windows.max_tap_count if copies_one_tap else MAX_UNROLLED_TAPS
    is_short = windows.kernel_size <= max_kernel_size and pitch <= _MAX_STRIDED_PASS_PITCH
    if is_regular and is_short and inner_axes.is_one_pixel and windows.window_count > 1:
        lanes = min(lanes, max(_round_up_to_power_of_two(windows.input_length * channel_count), lanes // 4))
        return spec._replace(
            loop="strided_row",
            lanes=max(lanes, _round_up_to_power_of_two(pitch)),
            stride=windows.step,
            channels=channel_count,
            taps=1 if copies_one_tap else windows.kernel_size,
            dilation=1 if copies_one_tap else windows.dilation,
        )

    has_few_taps = copies_one_tap or windows.max_tap_count <= MAX_GATHER_PASS_TAPS
    if is_fastest_axis and spec.from_scratch and windows.denominator > 1 and has_few_taps:
        tap_count = 1 if copies_one_tap else _round_up_to_power_of_two(windows.max_tap_count)
        return spec._replace(loop="gather", lanes=count_gather_pass_lanes(spec.state), channels=1, taps=tap_count)

    if is_fastest_axis and windows.dilation == 1 and not copies_one_tap:
        window_lanes = _round_up_to_power_of_two(windows.max_tap_count)
        if windows.max_tap_count > MAX_UNROLLED_TAPS and not has_high_overlap(windows):
            max_lanes = FLOAT_SUM_LANES if spec.state == "f64" else lanes
            return spec._replace(loop="horizontal", lanes=min(max_lanes, window_lanes), channels=1)
        if windows.denominator > 1:
            return spec._replace(loop="horizontal", lanes=window_lanes, channels=1)

    if inner_axes.element_count == 1:
        lanes = 1
    elif inner_axes.element_count < lanes:
        min_lanes = min(lanes, _MIN_REGISTER_BYTES // get_byte_size(spec.state))
        lanes = max(_round_up_to_power_of_two(inner_axes.element_count), min_lanes, 1)
    # If another tile of the job might use the strided row pass, this one must add in the same order, as the
    # outer-axis pass does and a scan does not.
    qualifies_for_strided_pass = channel_count <= MAX_CHANNEL_COUNT and windows.kernel_size <= MAX_UNROLLED_TAPS
    if is_sliding and windows.dilation == 1 and not qualifies_for_strided_pass:
        return spec._replace(loop="scan", lanes=lanes)
    return spec._replace(
        loop="outer_axis", lanes=lanes, taps=1 if copies_one_tap else _count_taps_per_sweep(windows.max_tap_count)
    )


def _count_taps_per_sweep(tap_count: int) -> int:
    """Return the taps that the outer-axis pass unrolls. Two sweeps divide `tap_count` evenly; more are all full."""
    if tap_count > 2 * MAX_UNROLLED_TAPS:
        return MAX_UNROLLED_TAPS
    return tap_count if tap_count <= MAX_UNROLLED_TAPS else ceil_div(tap_count, 2)


def get_first_component_stages(stages: Sequence[Stage]) -> list[Stage]:
    """Return those of a pipeline's `stages` that belong to its first state component."""
    return [stages[0], *takewhile(lambda stage: not stage.input_number, stages[1:])]


def count_gathered_taps(stages: Sequence[Stage]) -> int:
    """Return the number of rows into which `stages` gather the first component's taps; 1 if they merge them."""
    return prod(stage.gathered_taps or 1 for stage in get_first_component_stages(stages))


def reads_whole_axis(windows: AxisWindows, output_count: int) -> bool:
    """Return whether a block of `output_count` windows reads its axis to the end, and so stays contiguous."""
    return output_count >= windows.window_count and 2 * windows.uncovered_count <= windows.input_length


def compute_buffer_sizes(
    stages: Sequence[Stage], axis_windows: Sequence[AxisWindows], input_shape: Sequence[int], block: Sequence[int]
) -> tuple[list[int], list[int]]:
    """Return the output bytes and the temporary bytes of each of `stages`, for outputs of the shape `block`.

    `input_shape` is the largest input of one call.
    """
    pass_axes = {stage.axis for stage in stages}
    block_input_shape = list(block)
    for axis in pass_axes:
        windows = axis_windows[axis]
        if reads_whole_axis(windows, block[axis]):
            block_input_shape[axis] = input_shape[axis]
        else:
            block_input_shape[axis] = min(input_shape[axis], windows.get_max_input_length(block[axis]))
    output_sizes = []
    temporary_sizes = []
    shape = block_input_shape  # of the latest stage's output
    for stage in stages:
        spec = stage.spec
        windows = axis_windows[stage.axis]
        state_size = get_byte_size(spec.state)
        shape = list(block_input_shape if stage.input_number else shape)
        if stage.axis:
            shape[stage.axis] = block[stage.axis]
        shape[0] *= stage.gathered_taps or 1
        output_sizes.append(prod(shape) * state_size)
        if spec.loop == "scan":
            slice_elements = prod(shape) // block[stage.axis]
            row_count = slice_elements // _count_scan_row_elements(stage.axis, axis_windows, shape, block)
            padded_elements = slice_elements + row_count * spec.lanes  # each row is padded to whole vectors
            slice_count = min(windows.max_tap_count, block_input_shape[stage.axis]) + 2
            temporary_sizes.append(slice_count * padded_elements * state_size)
        elif spec.loop == "radix4":
            row_bytes = ((block[stage.axis] - 1) * windows.step + windows.span) * spec.channels * state_size
            buffer_count = windows.kernel_size.bit_length() // 2 + 2
            temporary_sizes.append(
                buffer_count * (max(row_bytes, abi.RADIX4_STRIP_BYTES) + 2 * abi.BUFFER_PADDING_BYTES)
            )
        else:
            temporary_sizes.append(0)
    return output_sizes, temporary_sizes


def _count_scan_row_elements(
    scan_axis: int, axis_windows: Sequence[AxisWindows], shape: Sequence[int], block: Sequence[int]
) -> int:
    """Return a lower bound on the contiguous elements in a row of a scan whose output has `shape`."""
    row_elements = 1
    for axis in range(len(block) - 1, scan_axis, -1):
        row_elements *= shape[axis]
        windows = axis_windows[axis]
        if row_elements > MAX_CHANNEL_COUNT or not windows.is_identity or block[axis] < windows.window_count:
            break
    return row_elements


@lru_cache(256)  # it takes most of the planning time, and a batch or a loop plans the same job many times
def choose_block_shape(
    stages: tuple[Stage, ...], axis_windows: tuple[AxisWindows, ...], output_shape: Shape, input_shape: Shape
) -> Shape:
    """Return the output shape of one cache block, for calls of at most `output_shape` and `input_shape`.

    A block takes whole rows, planes and so on while they fit the cache, but is never thin relative to its halo.
    """
    is_sorting = any(stage.gathered_taps for stage in stages)
    specs_by_axis = {stage.axis: stage.spec for stage in stages}

    def is_within_limit(block: Sequence[int], max_bytes: int) -> bool:
        output_sizes, temporary_sizes = compute_buffer_sizes(stages, axis_windows, input_shape, block)
        return max(output_sizes) <= max_bytes and max(temporary_sizes) <= _MAX_TEMPORARY_BYTES

    # The smallest block holds all channels of the passes whose lanes run along their axis.
    min_block = [1] * len(output_shape)
    for axis, spec in specs_by_axis.items():
        if spec.channels:
            min_block[axis + 1 :] = output_shape[axis + 1 :]

    # Make the block thick on the axes with a halo, then halve it until it fits.
    block = list(min_block)
    halo_axes = _list_halo_axes(stages, axis_windows, is_sorting)
    for axis in halo_axes:
        windows = axis_windows[axis]
        halo_outputs = ceil_div(windows.span - windows.step, windows.step)
        block[axis] = max(block[axis], min(output_shape[axis], _HALOS_PER_BLOCK * halo_outputs))
    while not is_within_limit(block, WIDE_BLOCK_BYTES):
        shrinkable_axes = [axis for axis in halo_axes if block[axis] > min_block[axis]]
        if not shrinkable_axes:
            break
        axis = max(shrinkable_axes, key=lambda axis: block[axis] / axis_windows[axis].span)
        is_mostly_halo = block[axis] * axis_windows[axis].step < axis_windows[axis].span
        if is_mostly_halo and (not is_sorting or is_within_limit(block, _MAX_TEMPORARY_BYTES)):
            break  # a thinner block would cost more than the cache misses
        block[axis] = ceil_div(block[axis], 2)

    # Double the block along each axis while it fits, starting with the fastest.
    default_bytes = _choose_block_bytes(stages, axis_windows, input_shape)
    min_outputs = _MIN_SORTED_OUTPUTS if is_sorting else _MIN_MERGED_OUTPUTS
    fastest_axis = len(output_shape) - 1
    for axis in reversed(range(len(output_shape))):
        while block[axis] < output_shape[axis]:
            grown = [*block[:axis], min(output_shape[axis], 2 * block[axis]), *block[axis + 1 :]]
            # A block should fill many vectors, and a sort at least one, even if it then exceeds the cache.
            is_too_short = prod(block[axis:]) < min_outputs and prod(block[axis + 1 :]) < _LONG_ROW_OUTPUTS
            has_min_block_count = prod(map(ceil_div, output_shape, grown, strict=True)) >= _MIN_BLOCK_COUNT
            max_bytes = default_bytes
            if is_too_short and (has_min_block_count or is_within_limit(grown, BLOCK_BYTES)):
                max_bytes = WIDE_BLOCK_BYTES
            if axis == fastest_axis and is_within_limit([*block[:axis], output_shape[axis]], _WHOLE_ROW_BLOCK_BYTES):
                max_bytes = max(max_bytes, _WHOLE_ROW_BLOCK_BYTES)
            if not is_within_limit(grown, max_bytes):
                break
            block = grown
        block_count = ceil_div(output_shape[axis], block[axis])
        block[axis] = ceil_div(output_shape[axis], block_count)  # so that the last block is not much shorter
    return tuple(block)


def _choose_block_bytes(stages: Sequence[Stage], axis_windows: Sequence[AxisWindows], input_shape: Shape) -> int:
    """Return the default limit on the bytes that one pass writes for a block."""
    has_many_taps = count_gathered_taps(stages) > abi.MAX_REGISTER_TAPS
    has_overlap = any(windows.has_overlap for windows in axis_windows)
    max_bytes = OVERLAP_BLOCK_BYTES if has_many_taps or has_overlap else BLOCK_BYTES
    input_bytes = prod(input_shape) * get_byte_size(stages[0].spec.source)
    if max_bytes == BLOCK_BYTES and input_bytes > _MAX_CACHED_INPUT_BYTES:
        return max_bytes // 2  # shorter pauses between reads from main memory keep the hardware prefetcher active
    return max_bytes


def _list_halo_axes(stages: Sequence[Stage], axis_windows: Sequence[AxisWindows], is_sorting: bool) -> list[int]:
    """Return the axes on which a thin block would spend much of its time on its halo."""
    # The first pass reads its halo from the input. For later passes, the earlier ones must compute it.
    exempt_axis = 0 if stages[0].spec.channels else stages[0].axis
    halo_axes = []
    for axis in dict.fromkeys(stage.axis for stage in stages):
        windows = axis_windows[axis]
        # Sorting takes far longer than copying a halo, unless dilation makes the halo many times the taps.
        is_negligible = is_sorting and windows.dilation == 1
        if axis != exempt_axis and windows.span > windows.step and not is_negligible:
            halo_axes.append(axis)
    return halo_axes
