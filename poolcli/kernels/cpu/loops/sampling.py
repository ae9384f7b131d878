"""Kernels that interpolate a volume at the points of an oblique or warped grid.

Each works on a strip of adjacent outputs: it first locates their points in the source, and then gathers the voxels.
"""

from typing import Any

from poolcli.kernels.abi import SAMPLE_LANES, SAMPLE_LOCATION_BYTES, SampleSpec, get_byte_size
from poolcli.kernels.arithmetic.interpolation import compute_spline_weights, interpolate_linearly
from poolcli.kernels.arithmetic.lanes import Lanes, select
from poolcli.kernels.cpu.jit.intrinsics import Kernel, get_sampling_record, inlined, traced
from poolcli.kernels.cpu.jit.memory import RecordReader, fill_bytes, load_lanes, store_lanes
from poolcli.kernels.cpu.jit.vectors import concatenate_vectors, make_constant, shuffle_lanes
from poolcli.kernels.cpu.loops.locations import (
    Location,
    has_inside_point,
    load_inside_bytes,
    make_strip_locator,
    read_strides,
    store_outputs,
)
from poolcli.kernels.cpu.loops.oblique_rows import build_row_copy_kernel
from poolcli.kernels.cpu.loops.voting import make_label_writer

_fill_memory = traced(fill_bytes)


def _interpolate_trilinear(job: RecordReader, location: Location, element: str) -> Lanes:
    """Interpolate a source whose last axis is contiguous, and that can be read one voxel past each axis."""
    plane_stride, row_stride, _ = read_strides(job)
    plane_fraction, row_fraction, column_fraction = location.load_fractions(element)

    def interpolate_row(base: Lanes) -> Lanes:
        return interpolate_linearly(*location.gather_pairs(base, element), column_fraction)

    def interpolate_plane(base: Lanes) -> Lanes:
        return interpolate_linearly(interpolate_row(base), interpolate_row(base + row_stride), row_fraction)

    lower = interpolate_plane(job.source)
    return interpolate_linearly(lower, interpolate_plane(job.source + plane_stride), plane_fraction)


def _evaluate_spline(job: RecordReader, location: Location, element: str) -> Lanes:
    """Evaluate B-spline coefficients whose last axis is contiguous, and that can be read from -1 to 2 past an axis."""
    plane_stride, row_stride, _ = read_strides(job)
    plane_weights, row_weights, column_weights = map(compute_spline_weights, location.load_fractions(element))
    first_tap_base = job.source - (plane_stride + row_stride + get_byte_size(element))
    plane_weight_pairs = [concatenate_vectors(plane_weights[plane : plane + 2]) for plane in (0, 2)]
    column_sums = []  # for each point, the sums over planes and rows in its four columns
    for lane in range(SAMPLE_LANES):
        first_tap = first_tap_base + location.load_voxel_offset(lane)
        pair_sums = []  # each vector holds the four columns of two planes
        for first_plane, weight_pair in zip((0, 2), plane_weight_pairs, strict=True):
            terms = []
            for row, weights in enumerate(row_weights):
                address = first_tap + plane_stride * first_plane + row_stride * row
                planes = [load_lanes(address, element, 4), load_lanes(address + plane_stride, element, 4)]
                terms.append(concatenate_vectors(planes) * shuffle_lanes(weights, [lane] * 8))
            lane_weights = shuffle_lanes(weight_pair, [lane] * 4 + [SAMPLE_LANES + lane] * 4)
            pair_sums.append(_add_four(terms) * lane_weights)
        total = pair_sums[0] + pair_sums[1]
        column_sums.append(shuffle_lanes(total, range(4)) + shuffle_lanes(total, range(4, 8)))
    all_sums = concatenate_vectors(column_sums)
    columns = [shuffle_lanes(all_sums, range(column, 4 * SAMPLE_LANES, 4)) for column in range(4)]
    return _add_four([sums * weights for sums, weights in zip(columns, column_weights, strict=True)])


def _add_four(terms: list[Lanes]) -> Lanes:
    return (terms[0] + terms[1]) + (terms[2] + terms[3])


def _make_point_sampler(spec: SampleSpec) -> Any:
    """Return sample_points(), which gives the values at a location, with the fill value for points outside."""
    element = spec.value

    def make_fill(job: RecordReader) -> Lanes:
        fill = make_constant(0, element) if spec.method == "nearest" else job.fill.to(element)
        return fill.broadcast(SAMPLE_LANES)

    @traced
    def gather_values(job: RecordReader, location_address: Lanes) -> Lanes:
        location = Location(location_address)
        if spec.method == "nearest":
            values = location.gather_runs(job.source, element, 1)
        elif spec.method == "linear":
            values = _interpolate_trilinear(job, location, element)
        else:
            values = _evaluate_spline(job, location, element)
        return select(location.load_inside_mask(), values, make_fill(job))

    traced_make_fill = traced(make_fill)

    def sample_points(job: Any, location_address: int) -> Any:
        return gather_values(job, location_address) if has_inside_point(location_address) else traced_make_fill(job)

    return inlined(sample_points)


def _make_sample_writer(spec: SampleSpec) -> Any:
    """Return write_strip() for the sample of each point of each output."""
    locate_strip = make_strip_locator(spec)
    sample_points = _make_point_sampler(spec)

    def write_strip(job: Any, plane: int, row: int, column: int, count: int, output: int) -> None:
        target = job.target
        inside = job.inside
        for point in range(job.point_count):
            location = job.workspace
            locate_strip(job, plane, row, column, count, point, location)
            for offset in range(0, count, SAMPLE_LANES):
                store_outputs(target, output + offset, sample_points(job, location), count - offset)
                if inside:
                    store_outputs(inside, output + offset, load_inside_bytes(location), count - offset)
                location += SAMPLE_LOCATION_BYTES
            output += job.planes * job.rows * job.columns

    return inlined(write_strip)


def _make_mean_writer(spec: SampleSpec) -> Any:
    """Return write_strip() for the mean of the points inside the source, or the center's sample if there is none."""
    linear_spec = spec._replace(method="linear")
    locate_strip = make_strip_locator(linear_spec)
    sample_points = _make_point_sampler(linear_spec)
    counts_offset = 8 * SAMPLE_LANES  # after the float64 totals

    @traced
    def add_samples(sums_address: Lanes, samples: Lanes, location_address: Lanes) -> None:
        is_inside = Location(location_address).load_inside_mask()
        for address, terms in ((sums_address, samples), (sums_address + counts_offset, samples.constant(1, "f32"))):
            store_lanes(address, load_lanes(address, "f64", SAMPLE_LANES) + select(is_inside, terms, 0).to("f64"))

    @traced
    def compute_means(sums_address: Lanes, center_samples: Lanes, center_address: Lanes) -> Lanes:
        counts = load_lanes(sums_address + counts_offset, "f64", SAMPLE_LANES)
        means = load_lanes(sums_address, "f64", SAMPLE_LANES) / counts
        return select(Location(center_address).load_inside_mask() & (counts > 0), means.to(spec.value), center_samples)

    def write_strip(job: Any, plane: int, row: int, column: int, count: int, output: int) -> None:
        strip_bytes = job.strip_length // SAMPLE_LANES * SAMPLE_LOCATION_BYTES
        _fill_memory(job.workspace + strip_bytes, 0, strip_bytes)  # the sums follow the locations
        for point in range(job.point_count - 1, -1, -1):  # the center last
            location = job.workspace
            locate_strip(job, plane, row, column, count, point, location)
            for offset in range(0, count, SAMPLE_LANES):
                samples = sample_points(job, location)
                if point:
                    add_samples(location + strip_bytes, samples, location)
                else:
                    means = compute_means(location + strip_bytes, samples, location)
                    store_outputs(job.target, output + offset, means, count - offset)
                location += SAMPLE_LOCATION_BYTES

    return inlined(write_strip)


def build_sampling_kernel(spec: SampleSpec) -> Kernel:
    """Build the kernel that runs one SAMPLING record."""
    if spec.method == "row_copy":
        return build_row_copy_kernel(spec)
    write_strip = {"area": _make_mean_writer, "label": make_label_writer}.get(spec.method, _make_sample_writer)(spec)

    def kernel(address: int, _: int) -> int:
        job = get_sampling_record(address, 0)
        for plane in range(job.planes):
            for row in range(job.rows):
                first_output = (plane * job.rows + row) * job.columns
                for column in range(0, job.columns, job.strip_length):
                    count = min(job.strip_length, job.columns - column)
                    write_strip(job, plane, row, column, count, first_output + column)
        return 0

    return kernel
