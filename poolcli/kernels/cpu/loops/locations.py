"""Locates the points of a strip of outputs in the source of a sampling kernel, and gathers the voxels around them."""

from typing import Any, NamedTuple

from poolcli.kernels import abi
from poolcli.kernels.abi import SAMPLE_LANES, SAMPLE_LOCATION_BYTES, SampleSpec
from poolcli.kernels.arithmetic.lanes import Lanes, select
from poolcli.kernels.cpu.jit.intrinsics import get_int64_pointer, get_sampled_axis_record, inlined, traced
from poolcli.kernels.cpu.jit.memory import RecordReader, load_lanes, store_lanes, store_prefix
from poolcli.kernels.cpu.jit.vectors import (
    concatenate_vectors,
    is_any_true,
    make_constant,
    make_constant_vector,
    shuffle_lanes,
)
from poolcli.model.geometry import FRACTION_BITS

_MAX_DISPLACEMENT = 2.0**29  # in voxels; a position then stays within 32 bits


class Location(NamedTuple):
    """SAMPLE_LOCATION_BYTES of memory at `address`, which locate one point of each output in a vector.

    It holds the byte offset of each point's voxel, whether the point is inside the source, and three fractions. For
    nearest, that voxel contains the point. Otherwise it is the lowest of the eight around it.
    """

    address: Lanes

    @property
    def outside_address(self) -> Lanes:
        """The address of an integer for each point that is negative if the point is outside."""
        return self.address + 4 * SAMPLE_LANES

    def get_fraction_address(self, axis: Lanes | int) -> Lanes:
        return self.address + axis * (8 * SAMPLE_LANES) + 8 * SAMPLE_LANES

    def load_inside_mask(self) -> Lanes:
        """Load a mask of the points that are inside the source."""
        return load_lanes(self.outside_address, "i32", SAMPLE_LANES) >= 0

    def load_fractions(self, element: str) -> list[Lanes]:
        """Load, for each axis, the distance from the center of each point's voxel to the point."""
        return [load_lanes(self.get_fraction_address(axis), element, SAMPLE_LANES) for axis in range(3)]

    def load_voxel_offset(self, lane: int) -> Lanes:
        """Load the byte offset of the voxel of one point."""
        return load_lanes(self.address + 4 * lane, "u32").to("i64")

    def gather_runs(self, base: Lanes, element: str, run_length: int) -> Lanes:
        """Load `run_length` adjacent values at `base` plus each point's offset, into one vector.

        Scalar loads of the offsets are faster than a gather instruction, or than extracting them from a vector.
        """
        addresses = [base + self.load_voxel_offset(lane) for lane in range(SAMPLE_LANES)]
        return concatenate_vectors([load_lanes(address, element, run_length) for address in addresses])

    def gather_pairs(self, base: Lanes, element: str) -> tuple[Lanes, Lanes]:
        """Load the value at `base` plus each point's offset, and the value after it."""
        pairs = self.gather_runs(base, element, 2)
        return shuffle_lanes(pairs, range(0, 2 * SAMPLE_LANES, 2)), shuffle_lanes(pairs, range(1, 2 * SAMPLE_LANES, 2))


def read_strides(job: RecordReader) -> list[Lanes]:
    """Return the source's stride along each of the three axes, in bytes."""
    return [RecordReader(job.axes + axis * abi.SAMPLED_AXIS.itemsize, abi.SAMPLED_AXIS).stride for axis in range(3)]


@traced
def has_inside_point(location_address: Lanes) -> Lanes:
    """Return whether any point of a location is inside the source."""
    return is_any_true(Location(location_address).load_inside_mask())


@traced
def load_inside_bytes(location_address: Lanes) -> Lanes:
    """Return 1 for each point of a location that is inside the source, and 0 for the others."""
    return Location(location_address).load_inside_mask().to("u8")


@traced
def _store_vector(base: Lanes, index: Lanes, values: Lanes, stop: Lanes | None) -> None:
    store_prefix(base + index * abi.get_byte_size(values.element), values, stop)


@inlined
def store_outputs(base: int, index: int, values: Any, remaining_count: int) -> None:
    """Store `values` at element `index` of the array at `base`, but at most `remaining_count` of them."""
    if remaining_count >= SAMPLE_LANES:
        _store_vector(base, index, values, None)
    else:
        _store_vector(base, index, values, remaining_count)


@traced
def _compute_lane_words(start: Lanes, step: Lanes, shift: Lanes) -> Lanes:
    """Return the 32 bits from bit `shift` of the position in each lane."""
    return ((make_constant_vector(range(SAMPLE_LANES), "i64") * step + start) >> shift).to("u32")


@traced
def _advance_low_words(low_words: Lanes, step: Lanes) -> Lanes:
    return low_words + step.to("u32")


@traced
def _advance_high_words(high_words: Lanes, advanced_low_words: Lanes, step: Lanes) -> Lanes:
    has_carry = advanced_low_words < step.to("u32").broadcast(SAMPLE_LANES)
    return high_words + (step >> FRACTION_BITS).to("u32") + has_carry.to("u32")


def _displace_position(
    job: RecordReader, axis: RecordReader, index: Lanes, fraction: Lanes, displacement_index: Lanes
) -> tuple[Lanes, Lanes]:
    """Add the displacements from `displacement_index` on to the positions `index + fraction` along `axis`."""
    component_length = job.point_count * job.planes * job.rows * job.columns
    for component_index in range(3):
        address = job.displacements + (component_length * component_index + displacement_index) * 4
        voxels_per_unit = getattr(axis, f"per_component_{component_index}").to(fraction.element)
        fraction = fraction + load_lanes(address, "f32", SAMPLE_LANES).to(fraction.element) * voxels_per_unit
    fraction = fraction.minimum(_MAX_DISPLACEMENT).maximum(-_MAX_DISPLACEMENT)
    whole_voxels = fraction.floor()
    return index + whole_voxels.to("i32"), fraction - whole_voxels


def make_strip_locator(spec: SampleSpec) -> Any:
    """Return locate_strip(), which writes the locations of one point of `count` outputs to the address `target`.

    It goes axis by axis, so that each loop's constants fit in registers.
    """
    fraction_type = "f64" if spec.value == "f64" else "f32"
    fraction_bits = 31 if spec.value == "f64" else 24  # those that convert exactly

    @traced
    def clear_location(address: Lanes) -> None:
        store_lanes(address, make_constant(0, "i32", SAMPLE_LANES))
        store_lanes(Location(address).outside_address, make_constant(0, "i32", SAMPLE_LANES))

    @traced
    def add_axis(
        job: RecordReader,
        axis_index: Lanes,
        high_words: Lanes,
        low_words: Lanes,
        displacement_index: Lanes | None,
        address: Lanes,
    ) -> None:
        """Add one axis to the location at `address`, given the two words of the fixed-point positions on it."""
        location = Location(address)
        axis = RecordReader(job.axes + axis_index * abi.SAMPLED_AXIS.itemsize, abi.SAMPLED_AXIS)
        index = high_words.view("i32")
        fraction = (low_words >> FRACTION_BITS - fraction_bits).view("i32").to(fraction_type) * 2.0**-fraction_bits
        if displacement_index is not None:
            index, fraction = _displace_position(job, axis, index, fraction, displacement_index)
        # Not a comparison, which LLVM would turn into a masked store; that is slow on AMD.
        outside_signs = index - axis.inside_start.to("i32") | ~index + axis.inside_stop.to("i32")
        store_lanes(location.outside_address, load_lanes(location.outside_address, "i32", SAMPLE_LANES) | outside_signs)
        last_index = (axis.length - 1).to("i32")
        if spec.method != "nearest":
            is_before_center = fraction < 0.5
            index = select(is_before_center, index - 1, index)
            fraction = select(is_before_center, fraction + 0.5, fraction - 0.5)
            is_unclamped = index.view("u32") < last_index.view("u32")
            store_lanes(location.get_fraction_address(axis_index), select(is_unclamped, fraction, 0))
        offsets = index.maximum(0).minimum(last_index) * axis.stride.to("i32")
        store_lanes(address, load_lanes(address, "i32", SAMPLE_LANES) + offsets)

    @inlined
    def add_axis_to_strip(
        job: Any, axis_index: int, start: int, count: int, displacement_index: int, is_displaced: bool, target: int
    ) -> None:
        step = get_sampled_axis_record(job.axes, axis_index).per_column
        high_words = _compute_lane_words(start, step, FRACTION_BITS)
        low_words = _compute_lane_words(start, step, 0)
        for offset in range(0, count, SAMPLE_LANES):
            if is_displaced:
                add_axis(job, axis_index, high_words, low_words, displacement_index + offset, target)
            else:
                add_axis(job, axis_index, high_words, low_words, None, target)
            low_words = _advance_low_words(low_words, step * SAMPLE_LANES)
            high_words = _advance_high_words(high_words, low_words, step * SAMPLE_LANES)
            target += SAMPLE_LOCATION_BYTES

    def locate_strip(job: Any, plane: int, row: int, column: int, count: int, point: int, target: int) -> None:
        for offset in range(0, count, SAMPLE_LANES):
            clear_location(target + offset * (SAMPLE_LOCATION_BYTES // SAMPLE_LANES))
        for axis_index in range(3):
            axis = get_sampled_axis_record(job.axes, axis_index)
            start = axis.start + plane * axis.per_plane + row * axis.per_row + column * axis.per_column
            start += get_int64_pointer(job.point_offsets)[point * 3 + axis_index]
            if job.displacements:  # a constant argument gives each case its own loop
                displacement_index = ((point * job.planes + plane) * job.rows + row) * job.columns + column
                add_axis_to_strip(job, axis_index, start, count, displacement_index, True, target)
            else:
                add_axis_to_strip(job, axis_index, start, count, 0, False, target)

    return inlined(locate_strip)
