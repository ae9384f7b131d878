"""The value rules of operations that compute weighted means in floating point, or that copy selected voxels."""

import math
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from poolcli.kernels.cpu.pipeline import CallBounds
from poolcli.model.boxes import Array, AxisOrder, Box, DType, Shape, invert_permutation
from poolcli.model.geometry import WindowGeometry
from poolcli.model.values import UNSCALED, ReductionSpec, compute_valid_mask, get_float_dtype, get_integer_limits
from poolcli.model.windows import AxisWindows
from poolcli.operations.separable import SeparableReducer
from poolcli.options.reducers import REDUCERS


class ThreadBuffers:
    """Named buffers that each thread reuses from step to step, which saves their page faults."""

    def __init__(self) -> None:
        self._thread_state = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return ThreadBuffers, ()

    def release_buffers(self) -> None:
        """Free this thread's buffers."""
        vars(self._thread_state).clear()

    def get_array(self, name: str, shape: Shape, dtype: DType, order: AxisOrder, spare_count: int = 0) -> Array:
        """Return an uninitialized array, contiguous in `order`, that stays valid until `name` is requested again.

        `spare_count` more elements after its end may be read.
        """
        buffers: dict[str, Array] = vars(self._thread_state)
        element_count = math.prod(shape)
        byte_count = (element_count + spare_count) * dtype.itemsize
        if name not in buffers or len(buffers[name]) < byte_count:
            buffers.pop(name, None)  # freed first, so that the old and new buffers never coexist
            buffers[name] = np.empty(byte_count, np.uint8)
        elements = buffers[name][: element_count * dtype.itemsize].view(dtype)
        return elements.reshape([shape[axis] for axis in order]).transpose(invert_permutation(order))


def make_converter(reduction: ReductionSpec, bounds: CallBounds) -> SeparableReducer:
    """Return the operation that applies the value rules of `reduction` to single voxels on the output grid of `bounds`.

    It is the maximum of one voxel, and so it rounds, checks the range, and fills masked and ignored voxels.
    """
    geometry = bounds.geometry
    identity = WindowGeometry(tuple(map(AxisWindows.make_identity, geometry.output_shape)), geometry.pooled_axes)
    identity_bounds = bounds._replace(geometry=identity, input_shape=bounds.output_shape)
    return SeparableReducer(reduction._replace(reducer=REDUCERS["max"]), identity_bounds)


def find_valid_voxels(reduction: ReductionSpec, stored: Array, mask: Array | None) -> Array:
    """Return whether each of the `stored` voxels is inside the optional `mask` and is not ignored by `reduction`."""
    is_valid = compute_valid_mask(stored, reduction.ignored_values)
    if mask is not None:
        is_valid &= mask
    return is_valid


def copy_labels(stored: Array, target: Array) -> None:
    """Copy `stored` to `target`, for a kernel that compares bit patterns. So -0.0 becomes 0.0."""
    if target.dtype.kind == "f":
        np.add(stored, 0, out=target)
    else:
        np.copyto(target, stored)


class WorkingValues:
    """Converts stored voxels to floats, and weighted means of those to the output type of `reduction`.

    If voxels can be excluded, the same weights are applied to two channels: the values with 0 for an excluded voxel,
    and 1 for each valid voxel. Their quotient is the renormalized mean.

    With `is_spline`, weights are negative too and cannot be renormalized. So an excluded voxel becomes NaN, which
    empties each output that weights it, and a result beyond the range of an integer output type becomes its limit.
    """

    def __init__(self, reduction: ReductionSpec, bounds: CallBounds, is_spline: bool) -> None:
        self._reduction = reduction
        self._order = bounds.order
        self._scaling = UNSCALED if reduction.keeps_scaling else reduction.scaling
        float_types = map(get_float_dtype, (reduction.input_dtype, reduction.output_dtype))
        self.dtype = np.result_type(np.float32, *float_types)
        self._excludes_as_nan = reduction.drops_voxels and is_spline
        self.channel_count = 2 if reduction.drops_voxels and not is_spline else 1
        self.may_have_nan = self._excludes_as_nan or reduction.input_dtype.kind == "f"
        self.empty_value = math.nan if reduction.empty_value is None else reduction.empty_value
        self._clips = is_spline and reduction.output_dtype.kind != "f"
        self._converter = None
        self.scratch_bytes = (self.channel_count - 1) * math.prod(bounds.output_shape) * (self.dtype.itemsize + 1)
        self.scratch_bytes += self._excludes_as_nan * math.prod(bounds.output_shape)
        if reduction.output_dtype != self.dtype:
            conversion = ReductionSpec(reduction.reducer, self.dtype, reduction.output_dtype)
            self._converter = make_converter(conversion, bounds)
            self.scratch_bytes += self._converter.scratch_bytes + math.prod(bounds.output_shape) * (
                self.dtype.itemsize + reduction.output_dtype.itemsize
            )

    @property
    def fill_values(self) -> list[float]:
        """What each channel must hold for an output outside the input."""
        outside_value = self._reduction.outside_value
        return [math.nan if outside_value is None else outside_value, 1][: self.channel_count]

    @property
    def loaded_bytes_per_voxel(self) -> int:
        """The memory for loading one input voxel."""
        return self.channel_count * self.dtype.itemsize + 2 * self._reduction.drops_voxels

    def load_kernels(self) -> None:
        """Load the kernels that convert results."""
        if self._converter:
            self._converter.load_kernels()

    def needs_loading(self, stored: Array) -> bool:
        """Return False if the `stored` voxels are the only channel as they are."""
        return stored.dtype != self.dtype or self._scaling != UNSCALED or self._reduction.drops_voxels

    def load_channels(self, stored: Array, mask: Array | None, channels: Sequence[Array]) -> None:
        """Fill `channels` from the `stored` voxels and their optional `mask`."""
        values = channels[0]
        np.copyto(values, stored, casting="unsafe")
        slope, intercept = self._scaling
        if slope != 1:
            values *= slope
        if intercept:
            values += intercept
        if self._excludes_as_nan:
            np.copyto(values, np.nan, where=~find_valid_voxels(self._reduction, stored, mask))
        elif self.channel_count > 1:
            is_valid = find_valid_voxels(self._reduction, stored, mask)
            np.copyto(channels[1], is_valid)
            # Multiplying the bit patterns also zeroes a NaN, and is several times faster than a masked copy.
            bit_patterns = values.view(f"u{values.itemsize}")
            np.multiply(bit_patterns, is_valid, out=bit_patterns)

    def get_result_channels(self, result: Array, buffers: ThreadBuffers) -> list[Array]:
        """Return an uninitialized array for each channel's means. The first is `result` itself if it has their type."""
        get_buffer = partial(buffers.get_array, shape=result.shape, dtype=self.dtype, order=self._order)
        values = get_buffer("means") if self._converter else result
        return [values] if self.channel_count == 1 else [values, get_buffer("mean weights")]

    def finalize_result(self, channels: Sequence[Array], output_box: Box, result: Array) -> None:
        """Fill `result`, which covers `output_box`, from its `get_result_channels`."""
        values = channels[0]
        if self.channel_count > 1:
            with np.errstate(all="ignore"):
                values /= channels[1]
            np.copyto(values, self.empty_value, where=channels[1] <= 0)
        elif self._excludes_as_nan:
            np.copyto(values, self.empty_value, where=np.isnan(values))
        if self._clips:
            minimum, maximum = get_integer_limits(self._reduction.output_dtype)
            upper_bound = self.dtype.type(maximum)
            values.clip(
                minimum, np.nextafter(upper_bound, 0) if int(upper_bound) > maximum else upper_bound, out=values
            )
        if self._converter:
            (result[...],) = self._converter.compute_outputs([values], output_box, output_box)


class SelectedValues:
    """Converts voxels that were copied from the input to the output type of `reduction`."""

    def __init__(self, reduction: ReductionSpec, bounds: CallBounds) -> None:
        is_unscaled = reduction.keeps_scaling or reduction.scaling == UNSCALED
        has_same_type = reduction.input_dtype == reduction.output_dtype
        self._padding_value = reduction.padding_value
        self._converter = None
        self.scratch_bytes = math.prod(bounds.output_shape) * (1 if reduction.padding_value is None else 2)
        if not (is_unscaled and has_same_type and not reduction.drops_voxels and reduction.empty_value == 0):
            self._converter = make_converter(reduction._replace(is_masked=True), bounds)
            self.scratch_bytes += self._converter.scratch_bytes
            self.scratch_bytes += math.prod(bounds.output_shape) * reduction.input_dtype.itemsize

    def load_kernels(self) -> None:
        """Load the kernels that convert results."""
        if self._converter:
            self._converter.load_kernels()

    def finalize_results(self, stored: Array, has_value: Array, output_box: Box) -> Array:
        """Return the outputs in `output_box`. `stored` must be 0 for an output outside the input."""
        if self._converter is None:
            return stored
        (result,) = self._converter.compute_outputs([stored, has_value], output_box, output_box)
        if self._padding_value is not None:
            np.copyto(result, np.array(self._padding_value, result.dtype), where=~has_value)
        return result
