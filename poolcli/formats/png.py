"""Renders slices as 8-bit images, in anatomical orientation and with the true aspect ratio, and writes PNG."""

import math
import re
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFont, ImageOps, PngImagePlugin

from poolcli.errors import Option, PoolError, format_shape
from poolcli.formats.base import BlockEncoder, FileSink, SinkRequest
from poolcli.formats.locations import Output
from poolcli.formats.metadata.attributes import LABEL_COLOR_COUNT, RECORD_KEY, STAMP_KEY, get_label_color
from poolcli.model.boxes import Array, Box, Shape, compute_grid_shape
from poolcli.model.values import decode_values
from poolcli.model.volume import VolumeMetadata, compute_direction_cosines
from poolcli.model.windows import ceil_div
from poolcli.options.parsing import WORLD_AXIS_CODES

_MIN_SHEAR_COSINE = 1e-3  # rounding in a header changes the cosine of a right angle by less
_IMAGE_TO_FONT_SIZE_RATIO = 32
_MIN_FONT_SIZE = 14
_LETTER_MARGIN_PIXELS = 4

type DisplayRange = tuple[float, float]  # the real values that are displayed as black and at full brightness
LABEL_PALETTE = np.rint(np.multiply(list(map(get_label_color, range(LABEL_COLOR_COUNT + 1))), 255)).astype(np.uint8)
_MAX_PERCENTILE_SAMPLES = 2**20  # per plane
_STRIP_PIXELS = 2**18  # rendered at a time, which bounds the temporary float arrays
# By channel count. Green and magenta are distinguishable with color blindness too.
_DEFAULT_CHANNEL_COLORS = {2: ("lime", "magenta"), 3: ("red", "lime", "blue"), 4: ("red", "lime", "blue", "gray")}

_MAX_PIXEL_COUNT = 2**24
_MAX_VALUE_BYTES = 2**25  # of the values that are kept until the image is rendered
_MIN_SIDE_PIXELS = 512  # of the longer side
_MAX_SIDE_PIXELS = 2**15
_RENDER_BYTES_PER_PIXEL = 32
_MAX_RENDER_BYTES = 2**24  # rendering proceeds in strips
_COLOR_MEMORY_FACTOR = 8  # four bytes per pixel, and twice as many images in memory


class SliceView(NamedTuple):
    """The array axes that run rightward and downward in an image. None stands for an extent of one pixel."""

    horizontal_axis: int | None
    vertical_axis: int | None
    flips_horizontally: bool = False
    flips_vertically: bool = False
    edge_letters: str = ""  # the anatomical directions at the left, right, top and bottom, if they are known

    def orient_slice(self, values: Array) -> Array:
        """Return `values`, which has length 1 on every axis that is not displayed, as rows of pixels."""
        displayed_axes = [axis for axis in (self.vertical_axis, self.horizontal_axis) if axis is not None]
        row_count = 1 if self.vertical_axis is None else values.shape[self.vertical_axis]
        plane = np.moveaxis(values, displayed_axes, range(len(displayed_axes))).reshape(row_count, -1)
        return plane[:: -1 if self.flips_vertically else 1, :: -1 if self.flips_horizontally else 1]

    def compute_outline(self, volume: VolumeMetadata) -> SliceOutline:
        """Return the outline of a slice of `volume`, in the unit of `_get_display_spacings`."""
        spacings = _get_display_spacings(
            volume, [axis for axis in (self.horizontal_axis, self.vertical_axis) if axis is not None]
        )
        edge_lengths = [
            min(spacings.values(), default=1.0) if axis is None else spacings[axis] * volume.shape[axis]
            for axis in (self.horizontal_axis, self.vertical_axis)
        ]
        return SliceOutline(self._compute_edge_directions(volume) * edge_lengths)

    def _compute_edge_directions(self, volume: VolumeMetadata) -> Array:
        """Return the unit vectors of the top and left edges, as columns.

        Under shear, the edge that is closer to a world axis stays parallel to the image border.
        """
        if not self.edge_letters or volume.affine is None:
            return np.eye(2)
        columns = [volume.world_axes.index(axis or 0) for axis in (self.horizontal_axis, self.vertical_axis)]
        horizontal, vertical = compute_direction_cosines(volume.affine)[:, columns].T
        cosine = float(horizontal @ vertical) * (1 if self.flips_horizontally == self.flips_vertically else -1)
        if abs(cosine) < _MIN_SHEAR_COSINE:
            return np.eye(2)
        sine = math.sqrt(max(1 - cosine**2, _MIN_SHEAR_COSINE))
        if abs(horizontal).max() >= abs(vertical).max():
            return np.array([[1, cosine], [0, sine]])
        return np.array([[sine, 0], [cosine, 1]])


class SliceOutline(NamedTuple):
    """The parallelogram that a slice covers in an image, in a physical unit. A `scale` is in pixels per unit."""

    edges: Array  # 2x2; the columns are the vectors (rightward, downward) of the top and the left edge

    @property
    def size(self) -> Array:
        """The width and height of the bounding box."""
        size: Array = abs(self.edges).sum(axis=1)
        return size

    def compute_pixel_size(self, scale: float) -> tuple[int, int]:
        """Return the width and height of the bounding box at `scale`, in pixels."""
        width, height = (max(1, round(length * scale)) for length in self.size)
        return width, height

    def compute_edge_transform(self, scale: float) -> Array:
        """Return the 2x3 affine from pixel coordinates at `scale` to the fraction, 0 to 1, along each edge."""
        top_left_corner = -np.minimum(self.edges, 0).sum(axis=1)
        pixels_to_units = np.column_stack([np.diag(self.size / self.compute_pixel_size(scale)), -top_left_corner])
        return np.linalg.solve(self.edges, pixels_to_units)

    def warp_image(self, image: Image.Image, scale: float) -> Image.Image:
        """Warp `image` of the slice onto the outline at `scale`. Nearest-neighbor sampling keeps the voxels visible."""
        pixels_to_voxels = np.diag(image.size) @ self.compute_edge_transform(scale)
        return image.transform(
            self.compute_pixel_size(scale), Image.Transform.AFFINE, pixels_to_voxels.ravel().tolist()
        )


def _get_display_spacings(volume: VolumeMetadata, indices: Sequence[int]) -> dict[int, float]:
    """Return the spacing of the axes at `indices`: in mm or another common unit if possible, else in source voxels."""
    axes = {index: volume.axes[index] for index in indices}
    if all(axis.spacing_mm for axis in axes.values()):
        return {index: axis.spacing_mm or 0 for index, axis in axes.items()}
    has_common_unit = len({axis.unit for axis in axes.values()}) == 1 and all(axis.spacing for axis in axes.values())
    return {index: abs(axis.spacing or 0) if has_common_unit else axis.scale for index, axis in axes.items()}


def choose_slice_view(volume: VolumeMetadata, axes: Sequence[int], is_radiological: bool = False) -> SliceView:
    """Return the view of up to two `axes`, with superior or anterior up.

    The subject's right is on the right, or if `is_radiological` on the left.
    """
    if len(axes) < 2:
        return SliceView(axes[0] if axes else None, None)
    nearest_axes = volume.find_nearest_axes()
    world_axes = sorted(world_axis for world_axis, (axis, _) in nearest_axes.items() if axis in axes)
    if len(world_axes) == 2:
        horizontal_world_axis, vertical_world_axis = world_axes
        horizontal_axis, points_right = nearest_axes[horizontal_world_axis]
        vertical_axis, points_up = nearest_axes[vertical_world_axis]
        is_mirrored = is_radiological and WORLD_AXIS_CODES[horizontal_world_axis] == "LR"
        horizontal_letters = "RL" if is_mirrored else WORLD_AXIS_CODES[horizontal_world_axis]
        return SliceView(
            horizontal_axis,
            vertical_axis,
            flips_horizontally=points_right == is_mirrored,
            flips_vertically=points_up,
            edge_letters=horizontal_letters + WORLD_AXIS_CODES[vertical_world_axis][::-1],
        )
    names = [volume.axes[axis].name or "" for axis in axes]
    is_first_horizontal = volume.has_explicit_axis_names and set(names) <= {"x", "y", "z"} and names[0] < names[1]
    horizontal_axis, vertical_axis = axes if is_first_horizontal else axes[::-1]
    return SliceView(horizontal_axis, vertical_axis, flips_vertically=volume.is_y_up)


def draw_orientation_letters(image: Image.Image, view: SliceView) -> None:
    """Draw the letter of the anatomical direction at each edge of `image`, if `view` has an orientation."""
    if not view.edge_letters:
        return
    font = ImageFont.load_default(max(_MIN_FONT_SIZE, max(image.size) // _IMAGE_TO_FONT_SIZE_RATIO))
    width, height = image.size
    positions_by_anchor = {
        "lm": (_LETTER_MARGIN_PIXELS, height // 2),
        "rm": (width - _LETTER_MARGIN_PIXELS, height // 2),
        "mt": (width // 2, _LETTER_MARGIN_PIXELS),
        "mb": (width // 2, height - _LETTER_MARGIN_PIXELS),
    }
    text_color = "white" if image.mode == "RGB" else 255
    stroke_color = "black" if image.mode == "RGB" else 0
    canvas = ImageDraw.Draw(image)
    for letter, (anchor, position) in zip(view.edge_letters, positions_by_anchor.items(), strict=True):
        canvas.text(position, letter, text_color, font, anchor=anchor, stroke_width=2, stroke_fill=stroke_color)


class DisplayMapping(NamedTuple):
    """The mapping from voxel values to pixels. The default is for a label map."""

    ranges: Sequence[DisplayRange] = ()  # one per channel; none for a label map
    channel_colors: Sequence[str] = ()
    channel_axis: int | None = None

    @classmethod
    def from_planes(
        cls, planes: Sequence[Array], volume: VolumeMetadata, axis: int | None, requested_range: DisplayRange | None
    ) -> Self:
        """Return the mapping for `planes`, which are slices of the intensity image `volume` with channels on `axis`.

        Without `requested_range`, the display range of each channel comes from its values.
        """
        if axis is None:
            return cls([requested_range or _compute_display_range(planes, volume)])
        if volume.has_color_axis and volume.dtype == np.uint8:
            return cls([requested_range or (0, 255)] * 3, _DEFAULT_CHANNEL_COLORS[3], axis)
        channel_count = volume.shape[axis]
        ranges = [
            requested_range or _compute_display_range([plane.take([channel], axis) for plane in planes], volume)
            for channel in range(channel_count)
        ]
        colors = [f"#{channel.color}" for channel in volume.axes[axis].channels]
        are_distinct = len(set(colors)) == channel_count
        are_valid = all(re.fullmatch("#[0-9A-Fa-f]{6}", color) for color in colors)
        return cls(ranges, colors if are_distinct and are_valid else _DEFAULT_CHANNEL_COLORS[channel_count], axis)

    def render_slice(self, values: Array, view: SliceView, volume: VolumeMetadata) -> Image.Image:
        """Return an image of `values`, a slice of `volume`, oriented by `view` and with one pixel per voxel."""
        if not self.ranges:
            image = _render_plane(view.orient_slice(values), volume, None)
            image.putpalette(LABEL_PALETTE.tobytes())
            return image
        axis = self.channel_axis
        if axis is None:
            return _render_plane(view.orient_slice(values), volume, self.ranges[0])

        def render_channel(channel: int) -> Image.Image:
            plane = view.orient_slice(values.take([channel], axis))
            grayscale = _render_plane(plane, volume, self.ranges[channel])
            return ImageOps.colorize(grayscale, "black", self.channel_colors[channel])

        return reduce(ImageChops.add, map(render_channel, range(len(self.ranges))))


def _compute_display_range(planes: Sequence[Array], volume: VolumeMetadata) -> DisplayRange:
    """Return the 0.5 and 99.5 percentiles of `planes`, or min and max if those are equal, as in a sparse image."""
    samples = np.concatenate([decode_values(_subsample_plane(plane), volume) for plane in planes])
    samples = samples[np.isfinite(samples)]
    if not samples.size:
        return 0.0, 1.0
    lower, upper = np.percentile(samples, [0.5, 99.5])
    return (float(lower), float(upper)) if lower < upper else (float(samples.min()), float(samples.max()))


def _subsample_plane(plane: Array) -> Array:
    stride = (1 + plane.size // _MAX_PERCENTILE_SAMPLES) | 1  # odd, since row lengths are often powers of two
    return plane.reshape(-1)[::stride]


def compute_palette_indices(labels: Array) -> Array:
    """Return the index into LABEL_PALETTE of each of `labels`, as uint8."""
    with np.errstate(all="ignore"):
        integers = np.nan_to_num(labels).astype(np.int64).view(np.uint64)
        return np.where(integers == 0, 0, (integers - 1) % LABEL_COLOR_COUNT + 1).astype(np.uint8)


def _render_plane(plane: Array, volume: VolumeMetadata, display_range: DisplayRange | None) -> Image.Image:
    """Return the 2-D `plane` as an 8-bit image: gray levels in `display_range`, or palette indices if that is None."""
    pixels = np.empty(plane.shape, np.uint8)
    rows_per_strip = max(1, _STRIP_PIXELS // plane.shape[1])
    for start in range(0, len(plane), rows_per_strip):
        rows = slice(start, start + rows_per_strip)
        if display_range is None:
            pixels[rows] = compute_palette_indices(plane[rows])
            continue
        lower, upper = display_range
        with np.errstate(all="ignore"):
            normalized = (decode_values(plane[rows], volume) - lower) / (upper - lower or 1)
            pixels[rows] = np.rint(255 * np.nan_to_num(normalized).clip(0, 1))
    return Image.fromarray(pixels)


def _subsample_block(strides: Shape, box: Box, values: Array) -> tuple[tuple[slice, ...], Array]:
    """Select the `values` of `box` whose indices in the volume are multiples of `strides`.

    Return their slices in the subsampled volume, and a copy of them.
    """
    output_slices = []
    block_slices = []
    for index_range, stride in zip(box, strides, strict=True):
        output_slices.append(slice(ceil_div(index_range.start, stride), ceil_div(index_range.stop, stride)))
        block_slices.append(slice(-index_range.start % stride, None, stride))
    return tuple(output_slices), values[tuple(block_slices)].copy()


def _find_output_channel_axis(volume: VolumeMetadata, nonsingleton_axes: list[int]) -> int | None:
    """Return the one of three `nonsingleton_axes` that holds channels. If unnamed, it is an unpooled outer axis."""
    if len(nonsingleton_axes) != 3:
        return None
    outer_axes = (nonsingleton_axes[0], nonsingleton_axes[-1])
    candidate_axes = [
        axis
        for axis in nonsingleton_axes
        if volume.axes[axis].name or (axis in outer_axes and not volume.axes[axis].is_pooled)
    ]
    return volume.find_channel_axis(candidate_axes)


class PngSink(FileSink):
    """Writes a PNG. A result that exceeds the size limits is subsampled."""

    def __init__(self, output: Output, volume: VolumeMetadata, request: SinkRequest) -> None:
        super().__init__(output, volume, volume.storage_order, request)
        nonsingleton_axes = [axis for axis, length in enumerate(volume.shape) if length > 1]
        self._channel_axis = _find_output_channel_axis(volume, nonsingleton_axes)
        displayed_axes = [axis for axis in nonsingleton_axes if axis != self._channel_axis]
        if len(displayed_axes) > 2:
            raise PoolError(
                t"a PNG has two axes and up to four channels, but the result is {format_shape(volume.shape)}; "
                t"project along an axis with {Option('global_', True)} and {Option('axes')}, "
                t"take one slice with {Option('select')}, or use poolcli preview"
            )
        self._view = choose_slice_view(volume, displayed_axes)
        pixel_count = math.prod(volume.shape[axis] for axis in displayed_axes)
        memory_factor = 1 if self._channel_axis is None else _COLOR_MEMORY_FACTOR
        self._max_pixel_count = _MAX_PIXEL_COUNT // memory_factor
        oversize_factor = max(pixel_count / self._max_pixel_count, volume.nbytes / _MAX_VALUE_BYTES)
        stride = math.ceil(max(math.sqrt(oversize_factor), max(volume.shape) / _MAX_SIDE_PIXELS, 1))
        self._strides = tuple(stride if axis in displayed_axes else 1 for axis in range(len(volume.shape)))
        self._subsampled_shape = compute_grid_shape(volume.shape, self._strides)
        value_bytes = math.prod(self._subsampled_shape) * volume.dtype.itemsize
        image_bytes = 2 * memory_factor * pixel_count // stride**2
        self.resident_bytes = value_bytes + image_bytes
        self.finish_bytes = min(pixel_count * _RENDER_BYTES_PER_PIXEL, _MAX_RENDER_BYTES)

    def read_stamp(self) -> str:
        with Image.open(self.location.path) as image:
            return str(image.info[STAMP_KEY])

    def estimate_disk_bytes(self, stored_fraction: float) -> int:
        return self.resident_bytes

    def start_output(self, fill: Array | None) -> BlockEncoder:
        self._temporary_path, self._stamp = self.stage_file()
        self._values = np.zeros(self._subsampled_shape, self.volume.dtype)
        return partial(_subsample_block, self._strides)

    def write_encoded(self, encoded: Any) -> None:
        output_slices, values = encoded
        self._values[output_slices] = values

    def _choose_display_mapping(self) -> DisplayMapping:
        reducer = self.request.reducer
        requested_range = self.request.storage.range
        is_label_map = self.volume.is_label_map or bool(reducer and reducer.is_categorical)
        if is_label_map and self._channel_axis is None and not requested_range:
            return DisplayMapping()
        return DisplayMapping.from_planes([self._values], self.volume, self._channel_axis, requested_range)

    def _choose_scale(self, image: Image.Image, outline: SliceOutline) -> float:
        """Return the pixels per unit of `outline`: at least one per pixel of `image`, within the size limits.

        A small image is enlarged for viewing, unless the volume has neither spacing nor orientation.
        """
        edge_lengths = np.linalg.norm(outline.edges, axis=0)
        scale = float((image.size / edge_lengths).max())
        is_oriented = bool(self._view.edge_letters)
        if is_oriented or all(self.volume.axes[axis].spacing for axis in self.volume.spatial_axes):
            scale *= math.ceil(_MIN_SIDE_PIXELS / max(outline.compute_pixel_size(scale)))
        size = outline.size
        if is_oriented:
            scale = max(scale, _MIN_SIDE_PIXELS / size.max())
        return float(min(scale, math.sqrt(self._max_pixel_count / size.prod()), _MAX_SIDE_PIXELS / size.max()))

    def finish_output(self) -> None:
        image = self._choose_display_mapping().render_slice(self._values, self._view, self.volume)
        outline = self._view.compute_outline(self.volume)
        image = outline.warp_image(image, self._choose_scale(image, outline))
        draw_orientation_letters(image, self._view)
        text_chunks = PngImagePlugin.PngInfo()
        text_chunks.add_text(RECORD_KEY, self.request.record)
        if self._stamp:
            text_chunks.add_text(STAMP_KEY, self._stamp)
        image.save(self._temporary_path, "PNG", pnginfo=text_chunks, compress_level=1)


make_sink = PngSink
