"""Kernels that resample label maps: each output gets the label with the most weight among the voxels around it."""

from typing import Any

from poolcli.kernels.abi import (
    SAMPLE_LANES,
    SAMPLE_LOCATION_BYTES,
    SAMPLE_VOTE_BYTES,
    SampleSpec,
    VoteSpec,
    get_byte_size,
)
from poolcli.kernels.arithmetic.lanes import Lanes, select
from poolcli.kernels.cpu.jit.intrinsics import Kernel, get_int64_pointer, get_voting_record, inlined, traced
from poolcli.kernels.cpu.jit.memory import RecordReader, load_lanes, store_lanes
from poolcli.kernels.cpu.jit.vectors import is_any_true, make_constant, shuffle_lanes
from poolcli.kernels.cpu.loops.locations import (
    Location,
    has_inside_point,
    load_inside_bytes,
    make_strip_locator,
    read_strides,
    store_outputs,
)

_VOTE_RESOLUTION = 2**16  # of a fraction, so that weights that differ only by rounding tie

# A vote is a vector of labels, as 64-bit integers, and then a vector of their float64 weights.
_WEIGHTS_OFFSET = 8 * SAMPLE_LANES


@traced
def _make_zero_weights() -> Lanes:
    return make_constant(0, "f64", SAMPLE_LANES)


@traced
def _add_weights(total: Lanes, vote: Lanes) -> Lanes:
    return total + load_lanes(vote + _WEIGHTS_OFFSET, "f64", SAMPLE_LANES)


@traced
def _load_labels(vote: Lanes) -> Lanes:
    return load_lanes(vote, "u64", SAMPLE_LANES)


@traced
def _prefer_uncounted(labels: Lanes, vote: Lanes) -> Lanes:
    """Return the labels of `vote` where it has weight, and otherwise `labels`."""
    weights = load_lanes(vote + _WEIGHTS_OFFSET, "f64", SAMPLE_LANES)
    return select(weights > 0, load_lanes(vote, "u64", SAMPLE_LANES), labels)


@traced
def _take_matching_weights(total: Lanes, labels: Lanes, vote: Lanes) -> Lanes:
    """Move the weights of `vote` for `labels` out of it, and return their sum with `total`."""
    weights = load_lanes(vote + _WEIGHTS_OFFSET, "f64", SAMPLE_LANES)
    matching_weights = select(load_lanes(vote, "u64", SAMPLE_LANES).equals(labels), weights, 0)
    store_lanes(vote + _WEIGHTS_OFFSET, weights - matching_weights)
    return total + matching_weights


@traced
def _select_heavier(weights: Lanes, best_weights: Lanes, candidate: Lanes, best: Lanes) -> Lanes:
    return select(weights > best_weights, candidate, best)


@traced
def _subtract_weights(total: Lanes, weights: Lanes) -> Lanes:
    return total - weights


@traced
def _is_undecided(uncounted_weights: Lanes, best_weights: Lanes) -> Lanes:
    return is_any_true(uncounted_weights > best_weights)


@inlined
def _elect_labels(votes: int, vote_count: int, uncounted_weights: Any) -> Any:
    """Return the first label with the most weight in each lane. Each round counts the first label that is left."""
    votes_stop = votes + vote_count * SAMPLE_VOTE_BYTES
    best_labels = _load_labels(votes)
    best_weights = _make_zero_weights()
    for _ in range(vote_count):
        if not _is_undecided(uncounted_weights, best_weights):
            break
        labels = best_labels
        for vote in range(votes_stop - SAMPLE_VOTE_BYTES, votes - 1, -SAMPLE_VOTE_BYTES):
            labels = _prefer_uncounted(labels, vote)
        weights = _make_zero_weights()
        for vote in range(votes, votes_stop, SAMPLE_VOTE_BYTES):
            weights = _take_matching_weights(weights, labels, vote)
        best_labels = _select_heavier(weights, best_weights, labels, best_labels)
        best_weights = _select_heavier(weights, best_weights, weights, best_weights)
        uncounted_weights = _subtract_weights(uncounted_weights, weights)
    return best_labels


def _make_vote_writer(element: str) -> Any:
    """Return write_votes(), which writes the votes of all points, and returns their total weight."""

    @traced
    def write_vote(
        job: RecordReader, location_address: Lanes, corner: Lanes, inside_counts: Lanes | None, vote: Lanes
    ) -> None:
        """Write the vote of the `corner` with one bit for each axis. A center has the others' `inside_counts`."""
        location = Location(location_address)
        is_voting = location.load_inside_mask()
        if inside_counts is not None:
            is_voting = is_voting & inside_counts.equals(0)
        weights = select(is_voting, make_constant(1, "f64", SAMPLE_LANES), 0)
        base = job.source
        for axis, (stride, fraction) in enumerate(zip(read_strides(job), location.load_fractions("f32"), strict=True)):
            is_upper = (corner >> axis & 1) > 0
            upper_weights = (fraction * _VOTE_RESOLUTION).round_to_even()
            weights = weights * select(is_upper, upper_weights, upper_weights * -1 + _VOTE_RESOLUTION).to("f64")
            base = base + select(is_upper, stride, 0)
        store_lanes(vote, location.gather_runs(base, element, 1).to("u64"))
        store_lanes(vote + _WEIGHTS_OFFSET, weights)

    @traced
    def exclude_invalid(job: RecordReader, location_address: Lanes, corner: Lanes, vote: Lanes) -> None:
        base = job.source + job.validity_offset
        for axis, stride in enumerate(read_strides(job)):
            base = base + (corner >> axis & 1) * stride
        validity = Location(location_address).gather_runs(base, element, 1).to("u8").to("f64")
        store_lanes(vote + _WEIGHTS_OFFSET, load_lanes(vote + _WEIGHTS_OFFSET, "f64", SAMPLE_LANES) * validity)

    @traced
    def count_inside(counts: Lanes, location_address: Lanes) -> Lanes:
        return select(Location(location_address).load_inside_mask(), counts + 1, counts)

    def write_votes(job: Any, center: int, point_stride: int) -> Any:
        vote = job.votes
        total_weights = _make_zero_weights()
        inside_counts = _make_zero_weights()
        for point in range(1, job.point_count + 1):
            is_center = point == job.point_count  # it comes last, and votes only where no other point is inside
            location = center if is_center else center + point * point_stride
            for position in range(8):
                corner = job.corner_order >> 4 * position & 7
                if is_center:
                    write_vote(job, location, corner, inside_counts, vote)
                else:
                    write_vote(job, location, corner, None, vote)
                if job.validity_offset:
                    exclude_invalid(job, location, corner, vote)
                total_weights = _add_weights(total_weights, vote)
                vote += SAMPLE_VOTE_BYTES
            inside_counts = count_inside(inside_counts, location)
        return total_weights

    return inlined(write_votes)


def make_label_writer(spec: SampleSpec) -> Any:
    """Return write_strip() for a source whose last axis is contiguous, and that can be read one voxel past each axis.

    Votes are counted only for a vector of outputs in which the voxels of some output do not all agree.
    """
    element = spec.value
    locate_strip = make_strip_locator(spec)
    write_votes = _make_vote_writer(element)

    @traced
    def gather_labels(job: RecordReader, location_address: Lanes) -> Lanes:
        return Location(location_address).gather_runs(job.source, element, 1)

    @traced
    def make_labels(value: Lanes) -> Lanes:
        return value.to(element).broadcast(SAMPLE_LANES)

    @traced
    def has_other_value(job: RecordReader, location_address: Lanes, base: Lanes, expected: Lanes) -> Lanes:
        """Return whether a voxel around a point, in the array at `base`, differs from that lane of `expected`."""
        plane_stride, row_stride, _ = read_strides(job)
        expected_pairs = shuffle_lanes(expected, [lane // 2 for lane in range(2 * SAMPLE_LANES)])
        differences = make_constant(0, element, 2 * SAMPLE_LANES)
        for row_base in (base, base + row_stride, base + plane_stride, base + plane_stride + row_stride):
            differences = differences | Location(location_address).gather_runs(row_base, element, 2) ^ expected_pairs
        return is_any_true(~differences.equals(0))

    @traced
    def find_weighted_outputs(center: Lanes, total_weights: Lanes) -> Lanes:
        return (Location(center).load_inside_mask() & (total_weights > 0)).to("u8")

    @traced
    def clear_empty_outputs(labels: Lanes, has_value: Lanes) -> Lanes:
        return select(has_value > 0, labels.to(element), 0)

    @inlined
    def is_contested(job: Any, center: int, point_stride: int, labels: Any) -> bool:
        for point in range(job.point_count):
            location = center + point * point_stride
            if has_other_value(job, location, job.source, labels):
                return True
            if job.validity_offset and has_other_value(job, location, job.source + job.validity_offset, make_labels(1)):
                return True
        return False

    def write_strip(job: Any, plane: int, row: int, column: int, count: int, output: int) -> None:
        point_stride = job.strip_length // SAMPLE_LANES * SAMPLE_LOCATION_BYTES
        for point in range(job.point_count):
            locate_strip(job, plane, row, column, count, point, job.workspace + point * point_stride)
        center = job.workspace
        for offset in range(0, count, SAMPLE_LANES):
            labels = gather_labels(job, center)
            has_value = load_inside_bytes(center)
            if has_inside_point(center) and is_contested(job, center, point_stride, labels):
                total_weights = write_votes(job, center, point_stride)
                has_value = find_weighted_outputs(center, total_weights)
                labels = clear_empty_outputs(_elect_labels(job.votes, 8 * job.point_count, total_weights), has_value)
            store_outputs(job.target, output + offset, clear_empty_outputs(labels, has_value), count - offset)
            store_outputs(job.inside, output + offset, has_value, count - offset)
            center += SAMPLE_LOCATION_BYTES

    return inlined(write_strip)


def build_voting_kernel(spec: VoteSpec) -> Kernel:
    """Build the kernel that runs one VOTING record. Votes are counted only for a vector in which some taps differ."""
    element = spec.value
    item_size = get_byte_size(element)

    @traced
    def load_labels(address: Lanes) -> Lanes:
        return load_lanes(address, element, SAMPLE_LANES)

    @traced
    def add_differences(differences: Lanes | None, labels: Lanes, address: Lanes) -> Lanes:
        tap_differences = load_lanes(address, element, SAMPLE_LANES) ^ labels
        return tap_differences if differences is None else differences | tap_differences

    @traced
    def has_difference(differences: Lanes) -> Lanes:
        return is_any_true(~differences.equals(0))

    @traced
    def write_vote(labels_address: Lanes, row_weight_address: Lanes, column_weights: Lanes, vote: Lanes) -> None:
        store_lanes(vote, load_lanes(labels_address, element, SAMPLE_LANES).to("u64"))
        weights = load_lanes(column_weights, "f64", SAMPLE_LANES) * load_lanes(row_weight_address, "f64")
        store_lanes(vote + _WEIGHTS_OFFSET, weights)

    @traced
    def narrow_labels(labels: Lanes) -> Lanes:
        return labels.to(element)

    @inlined
    def count_votes(job: Any, first_tap: int, column: int) -> Any:
        total_weights = _make_zero_weights()
        for tap in range(job.tap_count):
            vote = job.votes + tap * SAMPLE_VOTE_BYTES
            labels_address = job.source + get_int64_pointer(job.row_offsets)[first_tap + tap] + column * item_size
            column_weights = job.column_weights + get_int64_pointer(job.column_weight_offsets)[tap] + column * 8
            write_vote(labels_address, job.row_weights + (first_tap + tap) * 8, column_weights, vote)
            total_weights = _add_weights(total_weights, vote)
        return narrow_labels(_elect_labels(job.votes, job.tap_count, total_weights))

    def kernel(address: int, _: int) -> int:
        job = get_voting_record(address, 0)
        row_offsets = get_int64_pointer(job.row_offsets)
        for row in range(job.rows):
            first_tap = row * job.tap_count
            for column in range(0, job.columns, SAMPLE_LANES):
                source = job.source + column * item_size
                labels = load_labels(source + row_offsets[first_tap])
                differences = add_differences(None, labels, source + row_offsets[first_tap])
                for tap in range(first_tap + 1, first_tap + job.tap_count):
                    differences = add_differences(differences, labels, source + row_offsets[tap])
                if has_difference(differences):
                    labels = count_votes(job, first_tap, column)
                store_outputs(job.target, row * job.columns + column, labels, job.columns - column)
        return 0

    return kernel
