"""Walks the rows of an oblique grid through a box of voxels, and copies the voxels on them."""

from typing import Any

from poolcli.kernels import abi
from poolcli.kernels.abi import SAMPLE_LANES, SampleSpec, get_byte_size
from poolcli.kernels.arithmetic.lanes import Lanes
from poolcli.kernels.cpu.jit.intrinsics import Kernel, get_sampled_axis_record, get_sampling_record, inlined, traced
from poolcli.kernels.cpu.jit.memory import RecordReader, fill_bytes, gather_lanes, store_lanes
from poolcli.kernels.cpu.jit.vectors import make_constant_vector
from poolcli.model.geometry import FRACTION_BITS

_fill_memory = traced(fill_bytes)


@inlined
def get_row_start(axis: Any, plane: int, row: int) -> Any:
    """Return the fixed-point position on `axis` of the first point in `row` of `plane`."""
    return axis.start + plane * axis.per_plane + row * axis.per_row


@inlined
def clip_columns(axis: Any, position: int, start: int, stop: int) -> tuple[int, int]:
    """Clip the columns [start, stop) of a row that begins at `position` to those inside the source on `axis`."""
    step = axis.per_column
    last = (axis.length << FRACTION_BITS) - 1
    if 0 <= position + start * step <= last and 0 <= position + (stop - 1) * step <= last:
        return start, stop
    if not step:
        return start, start
    if step < 0:
        position = last - position
        step = -step
    start = min(max(start, -(position // step)), stop)
    return start, max(start, min(stop, (last - position) // step + 1))


def _make_sampler(element: str, width: int) -> Any:
    """Return a function that copies the voxels at `width` adjacent points, or at one point if `width` is 0."""

    def copy_samples(job: RecordReader, target: Lanes, position_0: Lanes, position_1: Lanes, position_2: Lanes) -> None:
        address = job.source
        for axis_index, position in enumerate((position_0, position_1, position_2)):
            axis = RecordReader(job.axes + axis_index * abi.SAMPLED_AXIS.itemsize, abi.SAMPLED_AXIS)
            positions = position + make_constant_vector(range(width), "i64") * axis.per_column if width else position
            # Both factors fit in 32 bits, so the vector multiplication is one instruction.
            address = address + (positions.view("u64") >> FRACTION_BITS) * axis.stride.to("u32").to("u64")
        store_lanes(target, gather_lanes(address, element))

    return traced(copy_samples)


def build_row_copy_kernel(spec: SampleSpec) -> Kernel:
    """Build the kernel for nearest voxels without displacements or clamping. It runs one SAMPLING record.

    It clips each row to the source first, so its loop has no tests. That matters where reducers supersample a grid.
    """
    sample_vector = _make_sampler(spec.value, SAMPLE_LANES)
    sample_scalar = _make_sampler(spec.value, 0)
    item_size = get_byte_size(spec.value)

    def kernel(address: int, _: int) -> int:
        job = get_sampling_record(address, 0)
        axis_0 = get_sampled_axis_record(job.axes, 0)
        axis_1 = get_sampled_axis_record(job.axes, 1)
        axis_2 = get_sampled_axis_record(job.axes, 2)
        step_0 = axis_0.per_column
        step_1 = axis_1.per_column
        step_2 = axis_2.per_column
        column_count = job.columns
        target = job.target
        inside = job.inside
        for plane in range(job.planes):
            for row in range(job.rows):
                start_0 = get_row_start(axis_0, plane, row)
                start_1 = get_row_start(axis_1, plane, row)
                start_2 = get_row_start(axis_2, plane, row)
                start, stop = clip_columns(axis_0, start_0, 0, column_count)
                start, stop = clip_columns(axis_1, start_1, start, stop)
                start, stop = clip_columns(axis_2, start_2, start, stop)
                vector_stop = start + ((stop - start) & -SAMPLE_LANES)
                for i in range(start, vector_stop, SAMPLE_LANES):
                    sample_vector(
                        job, target + i * item_size, start_0 + i * step_0, start_1 + i * step_1, start_2 + i * step_2
                    )
                for i in range(vector_stop, stop):
                    sample_scalar(
                        job, target + i * item_size, start_0 + i * step_0, start_1 + i * step_1, start_2 + i * step_2
                    )
                if stop - start < column_count:
                    _fill_memory(target, 0, start * item_size)
                    _fill_memory(target + stop * item_size, 0, (column_count - stop) * item_size)
                if inside:
                    if stop - start < column_count:
                        _fill_memory(inside, 0, column_count)
                    _fill_memory(inside + start, 1, stop - start)
                    inside += column_count
                target += column_count * item_size
        return 0

    return kernel
