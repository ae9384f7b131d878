"""The geometry of several operations that are applied in turn, each to the result of the one before."""

from collections.abc import Sequence
from functools import reduce
from math import prod

from poolcli.model.boxes import Box, Shape
from poolcli.model.geometry import Geometry
from poolcli.model.windows import AxisWindows


def compose_windows(first: AxisWindows, second: AxisWindows) -> AxisWindows:
    """Return windows that contain every input of `first` that a window of `second`, over its outputs, depends on."""
    if first.is_identity:
        return second
    if second.is_identity:
        return first
    rounding = second.denominator - 1  # a window of `second` includes the whole of each voxel that it overlaps
    return AxisWindows(
        input_length=first.input_length,
        window_count=second.window_count,
        step=first.step * second.step,
        span=(second.span - 1 + rounding) * first.step + first.span * second.denominator,
        denominator=first.denominator * second.denominator,
        padding_before=(second.padding_before + rounding) * first.step + first.padding_before * second.denominator,
    )


class ChainGeometry(Geometry):
    """The composition of `geometries`, which have the same axes. All but the first must be axis-aligned.

    `item_sizes` has the bytes per voxel of each result but the last.
    """

    is_separable = False

    def __init__(self, geometries: Sequence[Geometry], item_sizes: Sequence[int] = ()) -> None:
        self._geometries = geometries
        self._item_sizes = item_sizes
        self.pooled_axes = tuple(sorted({axis for geometry in geometries for axis in geometry.pooled_axes}))
        if self.is_axis_aligned:
            windows_by_axis = zip(*(geometry.windows for geometry in geometries), strict=True)
            self.windows = tuple(reduce(compose_windows, axis_windows) for axis_windows in windows_by_axis)
        else:
            self.windows = tuple(map(AxisWindows.make_identity, geometries[-1].output_shape))

    @property
    def is_axis_aligned(self) -> bool:
        return self._geometries[0].is_axis_aligned

    @property
    def reads_on_demand(self) -> bool:
        return self._geometries[0].reads_on_demand

    @property
    def input_shape(self) -> Shape:
        return self._geometries[0].input_shape

    def list_boxes(self, output_box: Box) -> list[Box]:
        """Return the input box of each geometry that `output_box` depends on, and then that box. Some may be empty."""
        boxes = [output_box]
        for geometry in reversed(self._geometries):
            boxes.insert(0, geometry.get_input_box(boxes[0]) if all(boxes[0]) else (range(0),) * len(output_box))
        return boxes

    def list_max_shapes(self, output_shape: Shape) -> list[Shape]:
        """Return an upper bound on the shape of each of `list_boxes`, for any box of `output_shape`."""
        shapes = [output_shape]
        for geometry in reversed(self._geometries):
            shapes.insert(0, geometry.get_max_input_shape(shapes[0]))
        return shapes

    def get_input_box(self, output_box: Box) -> Box:
        if self.is_axis_aligned:
            return tuple(map(AxisWindows.get_input_range, self.windows, output_box, strict=True))
        return self.list_boxes(output_box)[0]

    def get_max_input_shape(self, output_shape: Shape) -> Shape:
        if self.is_axis_aligned:
            return tuple(map(AxisWindows.get_max_input_length, self.windows, output_shape, strict=True))
        return self.list_max_shapes(output_shape)[0]

    def count_intermediate_bytes(self, output_shape: Shape) -> int:
        shapes = self.list_max_shapes(output_shape)[1:]
        return sum(prod(shape) * item_size for shape, item_size in zip(shapes, self._item_sizes, strict=False))

    @property
    def reads_each_output_voxel(self) -> bool:
        """Whether the input has the shape of the output, and the input box of any output box contains that box."""
        return self.is_axis_aligned and all(
            windows.window_count == windows.input_length
            and windows.step == windows.denominator
            and 0 <= windows.padding_before < windows.span
            for windows in self.windows
        )
