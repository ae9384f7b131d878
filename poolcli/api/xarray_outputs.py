"""Labels results as xarrays: their dimensions, and their coordinates on the output grid."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import xarray

from poolcli.api.streaming import ArrayJob
from poolcli.api.xarray_inputs import is_temporal
from poolcli.jobs.requests import list_step_keywords
from poolcli.model.axis_options import Selection
from poolcli.model.boxes import Array, AxisMapping, make_slices
from poolcli.model.volume import COORDINATE_AXIS, VolumeMetadata
from poolcli.model.windows import AxisWindows
from poolcli.model.world import compute_common_world_affine
from poolcli.options.parsing import MILLIMETERS_PER_UNIT
from poolcli.options.records import INPUT_AXIS
from poolcli.options.table import Keywords

_MAX_PARALLEL_SINE = 1e-6  # of the angle between an output axis and the input axis whose coordinates it continues


class GridLabels(NamedTuple):
    """The dimensions and coordinates of a grid. Each method returns them for a derived grid."""

    dimensions: tuple[Hashable, ...]
    coordinates: xarray.Dataset  # without data variables

    @classmethod
    def from_array(cls, array: Any) -> Self:
        """Return the labels of the xarray `array`."""
        return cls(array.dims, array.coords.to_dataset())

    @classmethod
    def from_stack(cls, members: Sequence[Any], dimension: Hashable, axis: int, rank: int) -> Self:
        """Return the labels of xarrays that are stacked along a new `dimension`, at `axis` of `rank` axes.

        Scalar coordinates that differ between the `members` become coordinates along that dimension.
        """
        first = members[0]
        if first.ndim == rank:  # the new dimension replaces one of length 1
            members = [member.isel({first.dims[axis]: 0}, missing_dims="ignore") for member in members]
            dimension = first.dims[axis]
        dimensions, coordinates = cls.from_array(members[0])
        for name in [name for name, variable in coordinates.variables.items() if not variable.dims]:
            scalars = [member.coords.variables.get(name) for member in members]
            if any(scalar is None or scalar.dims for scalar in scalars):
                coordinates = coordinates.drop_vars([name])
            elif name == dimension or any(scalar.chunks or not scalar.equals(scalars[0]) for scalar in scalars):
                coordinates = coordinates.assign_coords({name: xarray.Variable.concat(scalars, dimension)})
        return cls((*dimensions[:axis], dimension, *dimensions[axis:]), coordinates)

    def apply_selection(self, selection: Selection) -> GridLabels:
        """Return the labels of `selection`. A dropped dimension leaves scalar coordinates."""
        indexers = {
            dimension: axis_slice.start if axis in selection.dropped_axes else axis_slice
            for axis, (dimension, axis_slice) in enumerate(
                zip(self.dimensions, make_slices(selection.box), strict=True)
            )
        }
        dimensions = tuple(dimension for dimension, indexer in indexers.items() if isinstance(indexer, slice))
        return GridLabels(dimensions, self.coordinates.isel(indexers, missing_dims="ignore"))

    def drop_coordinates(self, dimensions: Sequence[Hashable]) -> GridLabels:
        """Return the labels without the coordinates that vary along any of `dimensions`."""
        return self._replace(coordinates=self.coordinates.drop_dims(dimensions, errors="ignore"))

    def unmap_axes(self, mapping: AxisMapping) -> GridLabels:
        """Return the labels in the stored axis order of `mapping`, without the dimensions that it omits."""
        dimensions = mapping.unmap_values(self.dimensions, None)
        omitted_dimensions = [dimension for dimension in self.dimensions if dimension not in dimensions]
        return self.drop_coordinates(omitted_dimensions)._replace(dimensions=dimensions)

    def pool_grid(self, windows: Sequence[AxisWindows], has_partial_blocks: bool) -> GridLabels:
        """Return the labels of the outputs of `windows`, which has one item for each dimension.

        Adjacent windows of whole voxels get the mean of their coordinates, as in `coarsen`; with `has_partial_blocks`,
        so does a short last one. Any other window gets the coordinate at its center.
        """
        blocks = {}
        centers = {}
        for dimension, axis_windows in zip(self.dimensions, windows, strict=True):
            if axis_windows.keeps_grid:
                continue
            if _are_adjacent_blocks(axis_windows) and (axis_windows.are_all_full or has_partial_blocks):
                blocks[dimension] = axis_windows
            else:
                centers[dimension] = axis_windows.scale * np.arange(axis_windows.window_count) + axis_windows.shift
        return self._resample_coordinates(blocks, centers)

    def unpool_grid(self, windows: Sequence[AxisWindows]) -> GridLabels:
        """Return the labels of the inputs of `windows`. A dimension with a single window loses its coordinates."""
        changed_windows = {
            dimension: axis_windows
            for dimension, axis_windows in zip(self.dimensions, windows, strict=True)
            if not axis_windows.keeps_grid
        }
        centers = {
            dimension: (np.arange(axis_windows.input_length) - axis_windows.shift) / axis_windows.scale
            for dimension, axis_windows in changed_windows.items()
        }
        return self._resample_coordinates({}, centers)

    def _resample_coordinates(
        self, blocks: Mapping[Hashable, AxisWindows], centers: Mapping[Hashable, Array]
    ) -> GridLabels:
        """Average the coordinates over `blocks`, and interpolate them at the fractional indices `centers`."""
        changed_dimensions = [*blocks, *centers]
        resampled_variables = {
            name: _resample_variable(variable.to_base_variable(), blocks, centers)
            for name, variable in self.coordinates.variables.items()
            if set(variable.dims) & set(changed_dimensions)
        }
        coordinates = self.drop_coordinates(changed_dimensions).coordinates.assign_coords(
            {name: variable for name, variable in resampled_variables.items() if variable is not None}
        )
        return self._replace(coordinates=coordinates)

    def apply_reference_grid(
        self, input_volume: VolumeMetadata, output_volume: VolumeMetadata, mapping: AxisMapping
    ) -> GridLabels:
        """Return the labels of `output_volume`, whose spatial grid is its own, in the units of `input_volume`.

        `mapping` gives the output's stored axes. An axis that is oblique to the input's gets no coordinates.
        """
        input_axes = input_volume.spatial_axes
        labels = self.drop_coordinates([self.dimensions[axis] for axis in input_axes]).unmap_axes(mapping)
        dimensions = list(labels.dimensions)
        parallel_axes = _find_parallel_axes(input_volume, output_volume)
        named_axes = [
            input_volume.find_named_axis(output_volume.axes[axis].name) for axis in output_volume.spatial_axes
        ]
        matched_axes = [axis and axis.input_axis for axis in parallel_axes]
        for candidate_axes in (matched_axes, named_axes):
            if set(candidate_axes) == set(input_axes):
                for output_axis, input_axis in zip(output_volume.spatial_axes, candidate_axes, strict=True):
                    dimensions[output_axis] = self.dimensions[input_axis or 0]
                break
        variables = {}
        for output_axis, parallel_axis in zip(output_volume.spatial_axes, parallel_axes, strict=True):
            dimension = dimensions[output_axis]
            is_continued = parallel_axis and self.dimensions[parallel_axis.input_axis] == dimension
            if parallel_axis and is_continued and dimension in self.coordinates.variables:
                variables[dimension] = (dimension, parallel_axis.positions, self.coordinates[dimension].attrs)
        return GridLabels(tuple(dimensions), labels.coordinates.assign_coords(variables))

    def label_array(self, data: Any, name: Hashable, attributes: Mapping[Any, Any]) -> xarray.DataArray:
        """Return the NumPy or dask array `data` as an xarray. An additional last axis holds an index's coordinates."""
        dimensions = (*self.dimensions, COORDINATE_AXIS)[: data.ndim]
        labeled = xarray.DataArray(data, self.coordinates.coords, dimensions, attrs=attributes)
        labeled.name = name  # the constructor replaces None with the name of a dask array
        return labeled


def label_results(
    results: Sequence[Any], members: Sequence[Any], job: ArrayJob, keywords: Keywords
) -> list[xarray.DataArray]:
    """Return the `results` of `job` as xarrays. `members` are its input xarrays, and `keywords` its options.

    The values keep the name and the attributes of the first input, and an index map keeps the name.
    """
    first = members[0]
    main_input = job.main_input
    labels = GridLabels.from_array(first)
    if stack_name := INPUT_AXIS if keywords.get("across") else keywords.get("stack"):
        volume = main_input.full_source.volume
        labels = GridLabels.from_stack(members, stack_name, volume.storage_order[0], len(volume.shape))
    if main_input.selection:
        labels = labels.apply_selection(main_input.selection)
    steps = zip(job.chain.setups, job.chain.step_sources, list_step_keywords(keywords), strict=True)
    for setup, source, step_keywords in steps:
        if step_keywords.get("like") is not None or not setup.geometry.is_axis_aligned:
            labels = labels.apply_reference_grid(source.volume, setup.output_volume, setup.axis_mapping)
        else:
            labels = labels.pool_grid(setup.geometry.windows, has_partial_blocks=bool(step_keywords.get("ceil")))
            labels = labels.unmap_axes(setup.axis_mapping)
    values, *index_maps = results
    return [
        labels.label_array(values, first.name, first.attrs),
        *(labels.label_array(indices, first.name, {}) for indices in index_maps),
    ]


class _ParallelAxis(NamedTuple):
    """An output axis that is parallel to `input_axis`. `positions` are those of its voxels, in that axis's unit."""

    input_axis: int
    positions: Array


def _find_parallel_axes(input_volume: VolumeMetadata, output_volume: VolumeMetadata) -> list[_ParallelAxis | None]:
    """Return an item for each spatial axis of `output_volume`; None if it is oblique. `input_volume` has no affine."""
    input_affine = compute_common_world_affine(input_volume, output_volume)
    output_affine = compute_common_world_affine(output_volume, input_volume)
    input_axes_by_row = {
        int(np.abs(input_affine[:3, column]).argmax()): axis for column, axis in enumerate(input_volume.spatial_axes)
    }
    parallel_axes: list[_ParallelAxis | None] = []
    for column, output_axis in enumerate(output_volume.spatial_axes):
        step_lengths = np.abs(output_affine[:3, column])
        row = int(step_lengths.argmax())
        if np.sort(step_lengths)[-2] > _MAX_PARALLEL_SINE * step_lengths[row] or row not in input_axes_by_row:
            parallel_axes.append(None)
            continue
        input_axis = input_axes_by_row[row]
        unit = input_volume.axes[input_axis].unit
        reference_axis = output_volume.axes[output_axis]
        if reference_axis.coordinates and reference_axis.unit == unit and output_volume.affine is None:
            positions = reference_axis.coordinates.values  # exactly equal, so that xarray aligns the two arrays
        else:
            indices = np.arange(output_volume.shape[output_axis])
            millimeters = output_affine[row, column] * indices + output_affine[row, 3]
            positions = millimeters / MILLIMETERS_PER_UNIT.get(unit or "", 1.0)
        parallel_axes.append(_ParallelAxis(input_axis, positions))
    return parallel_axes


def _are_adjacent_blocks(windows: AxisWindows) -> bool:
    """Return whether `windows` follow each other from voxel 0, and consist of whole voxels."""
    is_contiguous = windows.denominator == windows.dilation == 1 and windows.padding_before == 0
    return is_contiguous and (windows.step == windows.span or windows.window_count == 1)


def _resample_variable(
    variable: xarray.Variable, blocks: Mapping[Hashable, AxisWindows], centers: Mapping[Hashable, Array]
) -> xarray.Variable | None:
    """Return the coordinate `variable` on the new grid, or None if its values do not determine it, as text may not."""
    attributes = variable.attrs
    is_numeric = variable.dtype.kind in "biuf" or is_temporal(variable)
    own_blocks = {dimension: windows for dimension, windows in blocks.items() if dimension in variable.dims}
    if own_blocks:
        if not is_numeric:
            return None
        covered_slices = {
            dimension: slice(windows.window_count * windows.span) for dimension, windows in own_blocks.items()
        }
        block_lengths = {dimension: windows.span for dimension, windows in own_blocks.items()}
        variable = variable.isel(covered_slices).coarsen(block_lengths, "mean", boundary="pad")
    for dimension in [name for name in variable.dims if name in centers]:
        indices = centers[dimension]
        length = variable.sizes[dimension]
        if np.array_equal(indices, indices.round().clip(0, length - 1)):
            variable = variable.isel({dimension: indices.astype(int)})
        elif is_numeric and length > 1:
            variable = _interpolate_variable(variable, dimension, indices)
        else:
            return None
    return xarray.Variable(variable.dims, variable.data, attributes)


def _interpolate_variable(variable: xarray.Variable, dimension: Hashable, indices: Array) -> xarray.Variable:
    """Return `variable` at the fractional `indices` along `dimension`, by linear interpolation and extrapolation."""
    if variable.dtype.kind in "biu":
        variable = variable.astype(float)
    elif variable.dtype.kind in "mM" and np.datetime_data(variable.dtype)[0] == "s":
        variable = variable.astype(f"{variable.dtype.kind}8[us]")  # a center may lie between whole seconds
    lower_indices = np.floor(indices).astype(int).clip(0, variable.sizes[dimension] - 2)
    lower_values = variable.isel({dimension: lower_indices}).data
    steps = variable.isel({dimension: lower_indices + 1}).data - lower_values
    fractions = (indices - lower_indices).reshape([-1 if name == dimension else 1 for name in variable.dims])
    return xarray.Variable(variable.dims, lower_values + steps * fractions)
