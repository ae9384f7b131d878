"""Calls the sampling kernels, which interpolate one spatial volume at the points of a box of outputs."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product

import numpy as np

from poolcli.kernels import abi
from poolcli.kernels.abi import get_address
from poolcli.kernels.cpu.calls import call_kernel, make_record
from poolcli.kernels.cpu.jit import loader
from poolcli.model.boxes import Array, AxisOrder, Box, DType, Shape, get_box_shape, iter_product, make_slices
from poolcli.model.geometry import FRACTION_BITS
from poolcli.model.oblique import PointGrid

LOOP_NAMES = ("column", "row", "plane")  # of the kernels' loops, from the innermost to the outermost
_OFFSET_LIMIT = 2**31  # exclusive, in bytes; the kernels compute offsets in 32 bits
_UNBOUNDED_INDEX = 2**30
_MAX_STRIP_LENGTH = 256  # outputs, whose locations then fit the L1 cache


def make_sampleable(array: Array) -> Array:
    """Return `array` if the nearest-voxel kernel can read it in place, or else a copy that it can read."""
    max_offset = math.sumprod(array.strides, array.shape)
    is_readable = array.dtype.isnative and min(array.strides) >= 0 and max_offset < _OFFSET_LIMIT
    return array if is_readable else np.array(array, array.dtype.newbyteorder("="), order="C")


def iter_volume_indices(shape: Shape, spatial_axes: Sequence[int]) -> Iterator[tuple[int | slice, ...]]:
    """Yield the NumPy index of each spatial volume in an array of `shape`."""
    return iter_product([[slice(None)] if axis in spatial_axes else range(length) for axis, length in enumerate(shape)])


def read_broadcast_box(array: Array, array_box: Box, box: Box) -> Array:
    """Return `box` of `array`, which covers `array_box` or broadcasts to it, and which may be read on demand."""
    axis_slices = zip(make_slices(box, array_box), array.shape, strict=True)
    voxels = array[tuple(slice(0, 1) if length == 1 else axis_slice for axis_slice, length in axis_slices)]
    return np.broadcast_to(voxels, get_box_shape(box))


class VolumeSampler:
    """Samples spatial volumes at `points`, into boxes of outputs that are contiguous in storage `order`.

    `method` is that of a `SampleSpec`. Arrays and boxes have the spatial axes only.
    Along `unbounded_axes`, no point counts as outside.
    """

    def __init__(self, points: PointGrid, order: AxisOrder, method: str, unbounded_axes: Sequence[int] = ()) -> None:
        self.points = points
        self._method = method
        self._unbounded_axes = unbounded_axes
        spatial_axes = points.centers.axes
        self.spatial_order = tuple(spatial_axes.index(axis) for axis in order if axis in spatial_axes)
        self.point_count = len(points.point_offsets)
        strip_count = {"label": self.point_count, "area": 2}.get(method, 1)
        vector_count = max(1, _MAX_STRIP_LENGTH // abi.SAMPLE_LANES // strip_count)
        self._strip_length = vector_count * abi.SAMPLE_LANES
        self._workspace_bytes = strip_count * vector_count * abi.SAMPLE_LOCATION_BYTES
        self._vote_bytes = 8 * self.point_count * abi.SAMPLE_VOTE_BYTES if method == "label" else 0
        self.scratch_bytes = self._workspace_bytes + self._vote_bytes + points.point_offsets.nbytes

    def _get_spec(self, dtype: DType) -> abi.SampleSpec:
        kind = "f" if self._method in ("linear", "cubic", "area") else "u"
        return abi.SampleSpec(f"{kind}{8 * dtype.itemsize}", self._method)

    def load_kernels(self, *dtypes: DType) -> None:
        """Load the kernels for sources of `dtypes`."""
        loader.load_kernels([self._get_spec(dtype) for dtype in dtypes])

    @cached_property
    def _corner_order(self) -> int:
        """The field of that name. Labels tie in the order of the output's axes, whatever the input's orientation."""
        steps = np.zeros((3, len(self.spatial_order)))  # by the kernel's axis and the output's
        steps[-len(self.spatial_order) :] = [self.points.centers.steps[axis] for axis in self.spatial_order]
        nearest_axes = abs(steps).argmax(axis=1)
        axes = sorted(range(3), key=lambda axis: (nearest_axes[axis], *-abs(steps[axis])))
        reversed_bits = sum(1 << axis for axis in range(3) if steps[axis, nearest_axes[axis]] < 0)
        corners = (sum(bits) ^ reversed_bits for bits in product(*((0, 1 << axis) for axis in axes)))
        return sum(corner << 4 * position for position, corner in enumerate(corners))

    def _describe_axis(self, axis: int, source: Array, source_range: range, position: int) -> tuple[float, ...]:
        """Return the SAMPLED_AXIS fields of a spatial `axis`, along which the first output is at `position`."""
        centers = self.points.centers
        steps = centers.steps[axis]
        is_unbounded = axis in self._unbounded_axes
        loop_steps = zip(LOOP_NAMES, reversed(self.spatial_order), strict=False)
        return abi.pack_fields(
            abi.SAMPLED_AXIS,
            start=position - (source_range.start << FRACTION_BITS),
            length=len(source_range),
            stride=source.strides[axis],
            inside_start=-_UNBOUNDED_INDEX if is_unbounded else -source_range.start,
            inside_stop=_UNBOUNDED_INDEX if is_unbounded else centers.input_lengths[axis] - source_range.start,
            **{f"per_{loop_name}": steps[output_axis] for loop_name, output_axis in loop_steps},
            **{f"per_component_{index}": factor for index, factor in enumerate(self.points.displacement_matrix[axis])},
        )

    def sample_volume(
        self,
        source: Array,
        source_box: Box,
        spatial_outputs: Box,
        target: Array,
        *,
        has_value: Array | None = None,
        displacements: Array | None = None,
        validity: Array | None = None,
        fill_value: float = 0,
    ) -> None:
        """Fill `target` with the samples of `source`, which covers `source_box`, for the box `spatial_outputs`.

        Args:
            source: Except for nearest, it is in `spatial_order`, and can be read as far beyond it as the kernel does.
            source_box: The voxels of all points that are inside the volume.
            spatial_outputs: The outputs to compute.
            target: For linear with several points, it has a leading axis for them.
            has_value: Receives whether each output got a voxel. Only for nearest and, required, for label.
            displacements: By component, point and output. SAMPLE_LANES more elements must be readable.
            validity: Only for label: 1 or 0 for each voxel, with the type and strides of `source`.
            fill_value: Only for floats: the value of an output outside the volume.
        """
        position = self.points.centers.get_position([indices.start for indices in spatial_outputs])
        axes = list(self.spatial_order)
        missing_axis = abi.pack_fields(abi.SAMPLED_AXIS, length=1, inside_stop=1)
        axis_fields = [self._describe_axis(axis, source, source_box[axis], position[axis]) for axis in axes]
        axis_records = np.array([missing_axis] * (3 - len(axes)) + axis_fields, abi.SAMPLED_AXIS)
        point_offsets = np.zeros((self.point_count, 3), np.int64)
        point_offsets[:, -len(axes) :] = self.points.point_offsets[:, axes]
        workspace = np.empty(self._workspace_bytes + self._vote_bytes, np.uint8)
        loop_lengths = (1, 1, *(len(spatial_outputs[axis]) for axis in self.spatial_order))[-3:]
        assert target.size == math.prod(loop_lengths) * (self.point_count if self._method == "linear" else 1)
        assert source.nbytes < _OFFSET_LIMIT, source.shape
        arguments = make_record(
            abi.SAMPLING,
            source=get_address(source),
            target=get_address(target),
            inside=0 if has_value is None else get_address(has_value),
            planes=loop_lengths[0],
            rows=loop_lengths[1],
            columns=loop_lengths[2],
            axes=get_address(axis_records),
            point_count=self.point_count,
            point_offsets=get_address(point_offsets),
            displacements=0 if displacements is None else get_address(displacements),
            strip_length=self._strip_length,
            validity_offset=0 if validity is None else get_address(validity) - get_address(source),
            workspace=get_address(workspace),
            corner_order=self._corner_order,
            votes=get_address(workspace) + self._workspace_bytes,
            fill=fill_value,
        )
        call_kernel(self._get_spec(source.dtype), arguments)
