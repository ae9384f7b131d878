"""The image that the pages of a TIFF file form, with the axes and calibration of plain and ImageJ files."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from fractions import Fraction
from itertools import permutations
from math import prod
from typing import Any, NamedTuple

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC

from poolcli.errors import PoolError, format_shape
from poolcli.formats.base import iterate_parts
from poolcli.formats.metadata import affines
from poolcli.formats.metadata.attributes import LABELS_KEY, parse_length_unit, parse_time_unit
from poolcli.formats.raw import RawArrayLayout, make_truncated_error, read_raw_box
from poolcli.formats.tiff import ifds
from poolcli.formats.tiff.ifds import Tag, TagValue
from poolcli.formats.tiff.pages import PageAxes, Pages, PageTable, is_raw, read_page
from poolcli.model.boxes import Array, Box, DType, Shape, allocate_array
from poolcli.model.values import cast_scalar
from poolcli.model.volume import RGBA_COLORS, Axis, Channel, Scaling, VolumeMetadata
from poolcli.options.parsing import MILLIMETERS_PER_UNIT, find_unit_symbol
from poolcli.storage.inputs import InputFile

_MILLIMETERS_PER_RESOLUTION_UNIT = {0: 0.0, 1: 0.0, 2: 25.4, 3: 10.0, 4: 1.0, 5: 1e-3}  # 0.0 means no unit
_DISPLAY_RESOLUTIONS = (1, 72, 96, 120, 144, 150, 300, 600)  # dots per inch of screens and printers
_JPEG_COMPRESSIONS = (6, 7, 33007, 34892)  # whose decoder converts YCbCr to RGB
# In the others, stored samples are not linear in the values that they encode.
_LINEAR_PHOTOMETRICS = (0, 1, 2, 3, 4, 5, 6, 9, 10, 32803, 34892, 51177, 52527)
_CALIBRATED_VENDORS = ("stk", "fluoview", "nih", "sis")

type Fields = Mapping[str, Any]

CALIBRATED_TYPES = ("uint8", "uint16", "int16")  # ImageJ ignores the calibration function of any other
_INT16_SHIFT = 2**15  # ImageJ adds this to signed values before it applies the function
_LINEAR_FUNCTION, _NO_FUNCTION = 0, 20
_DIMENSION_FIELDS = {"C": "channels", "Z": "slices", "T": "frames"}
_DIMENSION_ORDERS = {"".join(order) for order in permutations("czt")}
CENTIMETER = 3  # as a ResolutionUnit
_DEFAULT_COLORS = ("FF0000", "00FF00", "0000FF", "FFFFFF", "00FFFF", "FF00FF", "FFFF00")
# By the value of cf: the coefficient count, and the function of the stored values and the coefficients.
_FUNCTIONS: dict[int, tuple[int, Callable[..., Array]]] = {
    **{degree - 1: (degree + 1, lambda x, *terms: np.polyval(terms[::-1], x)) for degree in range(1, 5)},
    4: (2, lambda x, a, b: a * np.exp(b * x)),
    7: (4, lambda x, a, b, c, d: d + (a - d) / (1 + np.where(x > 0, (x / c) ** b, 0))),
    11: (3, lambda x, a, b, c: a * np.exp(-b * x) + c),
    13: (3, lambda x, a, b, c: a * (1 - np.exp(-b * x)) + c),
}


class TiffHeader(NamedTuple):
    """The fields of a source that only a TIFF output can hold."""

    value_unit: str | None = None
    is_y_inverted: bool = False  # ImageJ reports the negated y coordinate
    is_z_descending: bool = False  # OME's PositionZ is the negated z coordinate


def validate_layout(keyframe: Any) -> None:
    """Raise PoolError unless the samples of `keyframe` have one meaning."""
    if keyframe.dtype is None:
        raise PoolError(
            f"has BitsPerSample {keyframe.bitspersample} with SampleFormat {keyframe.sampleformat}, which is not "
            "an integer or float type; save it with 8, 16 or 32 bits per sample"
        )
    if keyframe.photometric not in _LINEAR_PHOTOMETRICS:
        name = getattr(keyframe.photometric, "name", keyframe.photometric)
        raise PoolError(f"has PhotometricInterpretation {name}, which is not read; save it as grayscale or RGB")
    orientation = keyframe.tags.valueof(Tag.ORIENTATION, 1)
    if orientation not in (0, 1):
        raise PoolError(
            f"has Orientation {int(orientation)}, expected 1 (top left): ITK applies that tag and Fiji ignores it; "
            "apply it with mogrify -auto-orient, or reset it on each page with tiffset -s 274 1"
        )


def _name_axes(axis_codes: Sequence[str]) -> list[str | None]:
    """Return a name for each code. Unspecified axes (I and Q) take the unused of z, t and c, from the last one."""
    known = {"X": "x", "Y": "y", "Z": "z", "T": "t", "C": "c", "S": "s" if "C" in axis_codes else "c"}
    names = [code if len(code) > 1 else known.get(code) for code in axis_codes]
    unspecified = [axis for axis, code in enumerate(axis_codes) if code in ("I", "Q")]
    unused = [name for name in "ztc" if name not in names]
    for axis, name in zip(reversed(unspecified), unused, strict=False):
        names[axis] = name
    return names


def _is_rgb(keyframe: Any) -> bool:
    if keyframe.photometric == PHOTOMETRIC.YCBCR:
        return keyframe.compression in _JPEG_COMPRESSIONS
    return bool(keyframe.photometric == PHOTOMETRIC.RGB)


def _has_label_palette(keyframe: Any) -> bool:
    """Return whether the page has a color map that is not a monotonic ramp for display."""
    if keyframe.photometric != PHOTOMETRIC.PALETTE or keyframe.parent.is_imagej or keyframe.colormap is None:
        return False
    steps = np.diff(keyframe.colormap.astype(int))
    return not ((steps >= 0).all() or (steps <= 0).all())


def _read_nodata_values(keyframe: Any) -> tuple[int | float, ...]:
    text = keyframe.tags.valueof(Tag.GDAL_NODATA)
    if text is None:
        return ()
    try:
        number = float(str(text).replace(",", "."))
    except ValueError:
        raise PoolError(f"has GDAL_NODATA {text!r:.40}, expected a number; set it with gdal_edit") from None
    with suppress(ValueError):
        number = int(text)  # exact for 64-bit integers
    value = cast_scalar(number, keyframe.dtype)
    return () if value is None else (value,)


def describe_pages(shape: Shape, axis_codes: Sequence[str], keyframe: Any) -> VolumeMetadata:
    """Return the uncalibrated volume of `shape` whose pages are like `keyframe`."""
    validate_layout(keyframe)
    volume = affines.assign_named_axes(VolumeMetadata.from_shape(shape, keyframe.dtype), _name_axes(axis_codes))
    sample_count = shape[axis_codes.index("S")] if "S" in axis_codes else 1
    has_rgb_samples = _is_rgb(keyframe) and sample_count in (3, 4) and "C" not in axis_codes
    has_color_axis = has_rgb_samples and axis_codes[-1] == "S" and volume.dtype == np.uint8
    if has_rgb_samples and not has_color_axis:  # planar, or wider than 8 bits
        volume = set_channels(volume, [Channel("", color=color) for color in RGBA_COLORS[:sample_count]])
    return replace(
        volume,
        format_name="tiff",
        is_compressed=keyframe.compression != 1,
        has_color_axis=has_color_axis,
        is_label_map=_has_label_palette(keyframe),
        nodata_values=_read_nodata_values(keyframe),
    )


def set_spacing(
    volume: VolumeMetadata, name: str, spacing: float, unit: str, origin: float | None = None
) -> VolumeMetadata:
    """Calibrate the axis `name`, if `volume` has it and `spacing` is positive and finite."""
    axis = volume.find_named_axis(name)
    if axis is None or not 0 < spacing < math.inf:
        return volume
    origin = float(origin) + 0.0 if origin is not None and math.isfinite(origin) else None
    return volume.replace_axis(axis, Axis(name, spacing=float(spacing), unit=unit, origin=origin))


def set_channels(volume: VolumeMetadata, channels: Sequence[Channel]) -> VolumeMetadata:
    """Describe the axis c, if `channels` has its length and any name or color."""
    axis = volume.find_named_axis("c")
    if axis is None or len(channels) != volume.shape[axis] or not any(each.name or each.color for each in channels):
        return volume
    return volume.replace_axis(axis, volume.axes[axis]._replace(channels=tuple(channels)))


def format_color(components: Sequence[int]) -> str:
    """Return the first three of `components`, each 0 to 255, as RRGGBB."""
    return bytes(map(int, components[:3])).hex().upper()


def read_pixel_sizes(keyframe: Any, default: float = 0.0) -> list[float]:
    """Return the pixel width and height in the resolution unit: `default` for an absent tag, 0 for an invalid one."""
    sizes = []
    for code in (Tag.X_RESOLUTION, Tag.Y_RESOLUTION):
        resolution = keyframe.tags.valueof(code)
        if resolution is None:
            sizes.append(default)
            continue
        pixel_count, length = resolution[:2] if isinstance(resolution, tuple) else (resolution, 1)
        sizes.append(length / pixel_count if pixel_count else 0.0)
    return sizes


def apply_resolution(volume: VolumeMetadata, keyframe: Any) -> VolumeMetadata:
    """Take the x and y spacing from the resolution tags, unless they have the value of a screen or printer."""
    unit_code = keyframe.tags.valueof(Tag.RESOLUTION_UNIT, 2)
    if unit_code not in _MILLIMETERS_PER_RESOLUTION_UNIT:
        raise PoolError(f"has ResolutionUnit {unit_code!r:.20}, expected 1 to 5; set it with tiffset -s 296")
    width, height = (size * _MILLIMETERS_PER_RESOLUTION_UNIT[unit_code] for size in read_pixel_sizes(keyframe))
    if not (width and height) or any(math.isclose(25.4 / width, dpi, rel_tol=1e-3) for dpi in _DISPLAY_RESOLUTIONS):
        return volume
    volume = set_spacing(volume, "x", width, "mm")
    return set_spacing(volume, "y", height, "mm")


def apply_lsm_metadata(volume: VolumeMetadata, metadata: Mapping[str, Any]) -> VolumeMetadata:
    """Apply the voxel size (in meters), the frame interval (in seconds) and the channels of a Zeiss LSM file."""
    for letter in "XYZ":
        volume = set_spacing(volume, letter.lower(), metadata.get(f"VoxelSize{letter}", 0) * 1e6, "um")
    volume = set_spacing(volume, "t", metadata.get("TimeIntervall", 0), "s")
    table = metadata.get("ChannelColors") or {}
    names = table.get("ColorNames", [])
    channels = [
        Channel(names[index] if index < len(names) else "", color=format_color(color))
        for index, color in enumerate(table.get("Colors", []))
    ]
    return set_channels(volume, channels)


def apply_vendor_coordinates(volume: VolumeMetadata, series: Any) -> VolumeMetadata:
    """Apply the spacing that tifffile derives from a microscope vendor's tags for `series`."""
    if series.kind not in _CALIBRATED_VENDORS:
        return volume
    for letter in "XYZT":
        if unit := find_unit_symbol(series.coord_units.get(letter, "")):
            volume = set_spacing(volume, letter.lower(), abs(series.coord_scales.get(letter, 0)), unit)
    return volume


def load_tags(keyframe: Any) -> None:
    """Read the values that tifffile loads lazily and that are used after the file of `keyframe` is closed."""
    for code in (Tag.COLOR_MAP, Tag.GDAL_NODATA, Tag.X_RESOLUTION, Tag.Y_RESOLUTION):
        keyframe.tags.valueof(code)
    keyframe.init_decode()


class Stack(NamedTuple):
    """The pages of an image, in C order."""

    shape: Shape
    axis_codes: Sequence[str]  # tifffile's letters, or the name of an axis that has none
    pages: Pages
    page_indices: Sequence[int]
    is_contiguous: bool = False  # all planes follow the first page's values, whether or not they have IFDs

    @property
    def keyframe(self) -> Any:
        return self.pages.get_page(self.page_indices[0]).keyframe

    def squeeze_axes(self) -> Stack:
        """Return the stack without axes of length 1, other than X and Y."""
        kept = [axis for axis, code in enumerate(self.axis_codes) if self.shape[axis] > 1 or code in ("X", "Y")]
        return self._replace(
            shape=tuple(self.shape[axis] for axis in kept), axis_codes=[self.axis_codes[axis] for axis in kept]
        )


def find_outer_rank(shape: Shape, keyframe: Any) -> int | None:
    """Return how many leading axes of `shape` enumerate pages like `keyframe`, or None if it is not made of them."""
    page_lengths = [length for length in keyframe.shaped if length > 1]
    for rank in reversed(range(len(shape))):
        if [length for length in shape[rank:] if length > 1] == page_lengths:
            return rank
    return None


class Image:
    """A validated stack with its metadata. It holds no open file.

    `value_table` maps stored values to real ones where that is not linear; `volume` then has the table's type.
    """

    def __init__(
        self, input_file: InputFile, stack: Stack, volume: VolumeMetadata, value_table: Array | None = None
    ) -> None:
        self._stack = stack
        self.value_table = value_table
        self.volume = volume if value_table is None else replace(volume, dtype=value_table.dtype, nodata_values=())
        self._fill_value = volume.nodata_values[0] if volume.nodata_values else 0
        keyframe = stack.keyframe
        outer_rank = find_outer_rank(stack.shape, keyframe)
        if outer_rank is None:
            raise PoolError(
                f"describes the shape {format_shape(stack.shape)}, but its pages are "
                f"{format_shape(keyframe.shape)}; save it again with its own metadata"
            )
        self._outer_shape = stack.shape[:outer_rank]
        self._page_axes = PageAxes(stack.shape[outer_rank:], keyframe)
        self.chunks = None if is_raw(keyframe) else (1,) * outer_rank + self._page_axes.get_chunk_shape()
        if not stack.is_contiguous and len(stack.page_indices) != prod(self._outer_shape):
            raise PoolError(
                f"is truncated or corrupt: it has {len(stack.page_indices):,} pages, but its description "
                f"lists {prod(self._outer_shape):,}; copy it again"
            )
        self.paths: dict[str, None] = {}  # of the files that hold its pages, in order
        # None unless the stored values are one raw block in this file.
        self.raw_layout = self._inspect_pages(input_file)
        if self.raw_layout and self.raw_layout.end > input_file.state.size:
            raise make_truncated_error(self.raw_layout.end, input_file.state.size)
        self.resident_bytes = stack.pages.resident_bytes
        self.level_shapes: list[Shape] = []  # of the pyramid that it belongs to, if any

    def _inspect_pages(self, input_file: InputFile) -> RawArrayLayout | None:
        """Validate each page's layout, collect `paths`, and return the block that the pages form, if any."""
        stack = self._stack
        first = stack.pages.get_page(stack.page_indices[0])
        is_block = first.data_offset > 0
        page_bytes = first.keyframe.nbytes
        byte_order = first.keyframe.parent.byteorder
        previous_keyframe = None
        for position, index in enumerate(stack.page_indices):
            path, keyframe, data_offset = stack.pages.get_page(index)
            if keyframe is not previous_keyframe:
                _validate_page(keyframe, first.keyframe, position)
                previous_keyframe = keyframe
            self.paths[path] = None
            is_block = is_block and path == input_file.path and data_offset == first.data_offset + position * page_bytes
        if not is_block:
            return None
        dtype = first.keyframe.dtype.newbyteorder(byte_order)
        return RawArrayLayout(input_file.path, first.data_offset, stack.shape, tuple(range(len(stack.shape))), dtype)

    def read(self, input_file: InputFile, box: Box, out: Array) -> None:
        """Fill the contiguous `out` with `box`, on any thread. `input_file` is the file that the image was found in."""
        if self.value_table is None:
            self._read_stored(input_file, box, out)
            return
        stored = allocate_array(out.shape, self._stack.keyframe.dtype, self.volume.storage_order)
        self._read_stored(input_file, box, stored)
        out[...] = self.value_table[stored.view(f"u{stored.itemsize}")]

    def _read_stored(self, input_file: InputFile, box: Box, out: Array) -> None:
        if self.raw_layout:
            read_raw_box(self.raw_layout, input_file, box, out)
            return
        pages = self._stack.pages
        page_box = self._page_axes.convert_box(box[len(self._outer_shape) :])
        for position, page_out in iterate_parts(self._outer_shape, box, out):
            index = self._stack.page_indices[position]
            path = pages.get_page(index).path
            with nullcontext(input_file) if path == input_file.path else InputFile(path) as page_file:
                read_page(pages, index, page_file, page_box, page_out, self._fill_value)


def _validate_page(keyframe: Any, first_keyframe: Any, position: int) -> None:
    validate_layout(keyframe)
    if keyframe.shaped != first_keyframe.shaped or np.dtype(keyframe.dtype) != first_keyframe.dtype:
        found, expected = (f"{format_shape(each.shape)} {each.dtype}" for each in (keyframe, first_keyframe))
        raise PoolError(f"plane {position} is {found}, but plane 0 is {expected}; save the image again")
    keyframe.init_decode()  # it may read tags, which is not thread-safe


def _make_field_error(name: str, value: object, expected: str, dialog: str = "Image > Properties") -> PoolError:
    return PoolError(f"has the ImageJ field {name}={value!r:.40}, expected {expected}; set it in Fiji's {dialog}")


def _get_number(fields: Fields, name: str, default: float) -> float:
    value = fields.get(name, default)
    if not isinstance(value, int | float) or not abs(value) < 1e300:
        raise _make_field_error(name, value, "a finite number")
    return float(value)


def _get_text(fields: Fields, name: str, default: str = "") -> str:
    """Return the field `name` without the escapes of UTF-16 code units in which ImageJ writes non-ASCII text."""
    text = re.sub(r"\\u([0-9A-Fa-f]{4})", lambda match: chr(int(match[1], 16)), str(fields.get(name, default)))
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _escape_text(text: str) -> str:
    """Escape each backslash and each character that is not printable ASCII, as ImageJ does."""
    code_units = np.frombuffer(text.encode("utf-16-le"), "<u2").tolist()
    return "".join(chr(code) if 32 <= code < 127 and chr(code) != "\\" else f"\\u{code:04X}" for code in code_units)


def _get_count(fields: Fields, name: str) -> int:
    value = _get_number(fields, name, 1)
    if value < 0 or not value.is_integer():
        raise _make_field_error(name, value, "a positive integer")
    return int(value) or 1


def find_stack(fields: Fields, table: PageTable, file_size: int) -> Stack | None:
    """Return the hyperstack that `fields` describe in the pages of `table`, or None if they describe one plane."""
    first = table.get_page(0)
    keyframe = first.keyframe
    page_count = len(table.ifd_offsets)
    lengths = {letter: _get_count(fields, name) for letter, name in _DIMENSION_FIELDS.items()}
    image_count = _get_count(fields, "images")
    plane_count = math.prod(lengths.values())
    page_codes = keyframe.axes
    # Channels may be stored as the samples of each page.
    if lengths["C"] == keyframe.samplesperpixel > 1:
        is_planar = keyframe.shaped[0] > 1
        if is_planar or image_count * lengths["C"] == plane_count:
            plane_count //= lengths["C"]
            image_count = plane_count
            lengths["C"] = 1
            page_codes = page_codes.replace("S", "C") if is_planar else page_codes
    if image_count == 1 and (plane_count == 1 or page_count == 1):
        return None
    if plane_count == 1:
        lengths["Z"] = plane_count = image_count
    if image_count not in (1, plane_count):
        raise _make_field_error("images", image_count, f"channels x slices x frames = {plane_count}")
    order = str(fields.get("order", "czt")).lower().replace("default", "czt")
    if order not in _DIMENSION_ORDERS:
        raise _make_field_error("order", order, "a permutation of czt")
    outer_codes = order[::-1].upper()
    shape = (*(lengths[letter] for letter in outer_codes), *keyframe.shape)
    stack = Stack(shape, outer_codes + page_codes, table, range(page_count)).squeeze_axes()
    if page_count == plane_count:
        return stack
    # Above 4 GiB, only the first plane has an IFD.
    data_limit = table.ifd_offsets[1] if page_count > 1 else file_size
    if not first.data_offset or first.data_offset + plane_count * keyframe.nbytes > data_limit:
        raise PoolError(
            f"is truncated or corrupt: ImageJ's description lists {plane_count:,} images, "
            f"but it has {page_count:,} pages; copy it again"
        )
    return stack._replace(page_indices=range(1), is_contiguous=True)


def _apply_geometry(volume: VolumeMetadata, fields: Fields, keyframe: Any) -> VolumeMetadata:
    width, height = read_pixel_sizes(keyframe, default=1.0)
    if fields.get("unit") == "um" and keyframe.tags.valueof(Tag.RESOLUTION_UNIT) == CENTIMETER:
        width *= 1e4
        height *= 1e4
    for name, spacing in (("x", width), ("y", height), ("z", abs(_get_number(fields, "spacing", 1)))):
        axis = volume.find_named_axis(name)
        if axis is None:
            continue
        unit_field = f"{name}unit" if f"{name}unit" in fields else "unit"
        unit, factor = parse_length_unit(_get_text(fields, unit_field), f"the ImageJ field {unit_field}")
        if unit is None:
            continue
        spacing *= factor
        if unit == "in":
            spacing *= MILLIMETERS_PER_UNIT[unit]
            unit = "mm"
        origin_index = _get_number(fields, f"{name}origin", 0) if f"{name}origin" in fields else None
        if name == "y" and fields.get("inverty") is True and not origin_index:
            origin_index = volume.shape[axis] - 1
        origin = None if origin_index is None else -origin_index * spacing
        volume = set_spacing(volume, name, spacing, unit, origin)
    if volume.find_named_axis("t") is None or not fields.get("finterval"):
        return volume
    unit, factor = parse_time_unit(_get_text(fields, "tunit", "s"), "the ImageJ field tunit")
    interval = _get_number(fields, "finterval", 0) * factor
    return set_spacing(volume, "t", interval, unit) if unit else volume


def _read_value_calibration(fields: Fields, dtype: DType) -> tuple[Scaling | None, Array | None]:
    """Return the calibration as a scaling if it is linear, or else as a table indexed by the stored bits."""
    function_code = fields.get("cf", _NO_FUNCTION)
    if function_code == _NO_FUNCTION or "vunit" not in fields or dtype.name not in CALIBRATED_TYPES:
        return None, None
    if function_code not in _FUNCTIONS:
        expected = "a line, polynomial, exponential or Rodbard function"
        raise PoolError(
            f"has the ImageJ value calibration cf={function_code!r:.20}, expected {expected}; "
            "apply it in Fiji with Image > Type > 32-bit"
        )
    coefficient_count, function = _FUNCTIONS[function_code]
    names = [f"c{index}" for index in range(coefficient_count)]
    for name in names:
        if name not in fields:
            raise _make_field_error(name, None, f"a coefficient of cf={function_code}", "Analyze > Calibrate")
    coefficients = [_get_number(fields, name, 0) for name in names]
    shift = _INT16_SHIFT if dtype.kind == "i" else 0
    clips_at_zero = fields.get("zeroclip") is True
    if function_code == _LINEAR_FUNCTION and coefficients[1] and not clips_at_zero:
        intercept, slope = coefficients
        scaling = Scaling(slope, intercept + shift * slope)
        return (None if scaling == (1, 0) else scaling), None
    stored = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    with np.errstate(all="ignore"):
        table = function(stored.astype(np.float64) + shift, *coefficients).astype(np.float32)
    return None, np.maximum(table, 0) if clips_at_zero else table


def _find_ramp_color(lut: Array) -> str | None:
    """Return the last color of `lut`, which has 8-bit rows for red, green and blue, if it is a ramp from black."""
    is_ramp = np.abs(lut - np.outer(lut[:, -1], np.linspace(0, 1, lut.shape[1]))).max() <= 2
    return format_color(lut[:, -1].tolist()) if is_ramp else None


def read_channels(fields: Fields) -> list[Channel]:
    """Return a channel for each lookup table in ImageJ's `fields`, with its color if it is a ramp."""
    luts = fields.get("LUTs", [])
    return [Channel("", color=_find_ramp_color(lut)) for lut in (luts if isinstance(luts, list) else [luts])]


def read_colormap_color(keyframe: Any) -> str | None:
    """Return the color of the ColorMap tag if it is a ramp. ImageJ stores a single channel's lookup table there."""
    colormap = keyframe.colormap
    if np.ndim(colormap) != 2 or len(colormap) != 3 or not colormap.size:
        return None
    return _find_ramp_color(colormap >> 8 if colormap.max() > 255 else colormap)


def apply_fields(volume: VolumeMetadata, fields: Fields, keyframe: Any) -> tuple[VolumeMetadata, Array | None]:
    """Return `volume` with ImageJ's calibration, and the table of its values if they are calibrated nonlinearly."""
    volume = _apply_geometry(volume, fields, keyframe)
    volume = set_channels(volume, read_channels(fields))
    scaling, value_table = (None, None) if volume.has_color_axis else _read_value_calibration(fields, volume.dtype)
    value_unit = _get_text(fields, "vunit") if "vunit" in fields else None
    header = TiffHeader(value_unit=value_unit, is_y_inverted=fields.get("inverty") is True)
    return replace(volume, scaling=scaling, is_label_map=fields.get(LABELS_KEY) is True, header=header), value_table


def encode_resolution(pixel_size: float) -> TagValue:
    """Encode 1 / `pixel_size` as a ratio of 32-bit integers."""
    ratio = Fraction(min(pixel_size, 1 / pixel_size)).limit_denominator(ifds.MAX_CLASSIC_OFFSET)
    if not ratio:
        raise PoolError(f"an ImageJ TIFF cannot hold the spacing {pixel_size:g}; write .ome.tif")
    terms = (ratio.denominator, ratio.numerator) if pixel_size <= 1 else (ratio.numerator, ratio.denominator)
    return ifds.encode_integers(ifds.LONG, *terms)._replace(field_type=ifds.RATIONAL, item_count=1)


def _encode_geometry(axes: Mapping[str, Axis], header: TiffHeader) -> tuple[dict[str, Any], dict[int, TagValue]]:
    """Return the description fields and the resolution tags for `axes`, which are keyed by letter."""
    fields: dict[str, Any] = {}
    if "T" in axes and axes["T"].spacing:
        fields["finterval"] = affines.get_spacing_seconds(axes["T"])
    sizes = {"X": 1.0, "Y": 1.0}
    calibrated = [letter for letter in "XYZ" if letter in axes and axes[letter].spacing_mm]
    if calibrated:
        unit = axes[calibrated[0]].unit or "mm"
        unit_name = "micron" if unit == "um" else unit
        for letter in calibrated:
            axis = axes[letter]
            sizes[letter] = abs(axis.spacing or 0) * (
                MILLIMETERS_PER_UNIT[axis.unit or unit] / MILLIMETERS_PER_UNIT[unit]
            )
            if axis.origin:
                fields[f"{letter.lower()}origin"] = -axis.origin / (axis.spacing or 1)
        fields["unit"] = unit_name if "X" in calibrated else "pixel"
        for letter in "YZ":
            if letter in axes and (letter in calibrated) != ("X" in calibrated):
                fields[f"{letter.lower()}unit"] = unit_name if letter in calibrated else "pixel"
        if "Z" in calibrated:
            fields["spacing"] = sizes["Z"]
    if header.is_y_inverted:
        fields["inverty"] = True
        if "Y" in calibrated:
            fields.setdefault("yorigin", 1e-12)  # with 0, ImageJ would measure from the last row
    tags: dict[int, TagValue] = {
        Tag.X_RESOLUTION: encode_resolution(sizes["X"]),
        Tag.Y_RESOLUTION: encode_resolution(sizes["Y"]),
    }
    return fields, tags


def _encode_luts(channels: Sequence[Channel]) -> dict[int, TagValue]:
    """Return the tags with a ramp to each channel's color. Without display ranges, ImageJ fits them to the data."""
    if not any(channel.color for channel in channels):
        return {}
    luts = []
    for index, channel in enumerate(channels):
        color = bytes.fromhex(channel.color or _DEFAULT_COLORS[index % len(_DEFAULT_COLORS)])
        luts.append(np.rint(np.outer(list(color), np.linspace(0, 1, 256))).astype(np.uint8))
    tags = tifffile.imagej_metadata_tag({"LUTs": luts}, "<")
    return {code: TagValue(field_type, count, data) for code, field_type, count, data, _ in tags}


def encode_metadata(
    volume: VolumeMetadata, lengths: Mapping[str, int], axes: Mapping[str, Axis], notes: Mapping[str, str]
) -> tuple[str, dict[int, TagValue]]:
    """Return the description and the tags of `volume`. `lengths` and `axes` are keyed by letter."""
    header = volume.header if isinstance(volume.header, TiffHeader) else TiffHeader()
    fields, tags = _encode_geometry(axes, header)
    if header.value_unit and volume.value_semantics == "same":
        fields["vunit"] = _escape_text(header.value_unit)
    if volume.scaling:
        slope, intercept = volume.scaling
        shift = _INT16_SHIFT if volume.dtype.kind == "i" else 0
        fields |= {"cf": _LINEAR_FUNCTION, "c0": intercept - shift * slope, "c1": slope}
        fields.setdefault("vunit", "Gray Value")  # ImageJ ignores a function without a unit
    if lengths.get("C", 1) > 1:
        tags |= _encode_luts(axes["C"].channels)
    shape = [lengths.get(letter, 1) for letter in "TZCYXS"]
    return tifffile.imagej_description(shape, axes="TZCYXS", rgb="S" in lengths, **fields, **notes), tags
