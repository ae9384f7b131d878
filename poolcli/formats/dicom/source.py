"""Reads a DICOM file, or one series among the files below a directory."""

import math
import statistics
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np

from poolcli.errors import PoolError, add_error_context
from poolcli.formats.base import MultipartSource, Source
from poolcli.formats.dicom import pixels
from poolcli.formats.dicom.elements import DEFLATED, open_dataset
from poolcli.formats.dicom.frames import Frame, ValueMapping, decode_padding
from poolcli.formats.dicom.pixels import PixelFormat
from poolcli.formats.dicom.series import DicomFile, select_series, stack_series
from poolcli.formats.dicom.stacking import FrameStack
from poolcli.formats.locations import Location
from poolcli.formats.metadata import affines
from poolcli.formats.raw import RawArrayLayout, read_raw_box
from poolcli.model.boxes import Array, Box, make_slices
from poolcli.model.values import UNSCALED, cast_scalar, get_float_dtype
from poolcli.model.volume import Axis, VolumeMetadata
from poolcli.storage.codecs import RawDeflateReader
from poolcli.storage.inputs import InputFile, InputSnapshot

# The resident size of metadata.
_BYTES_PER_FRAME = 1000
_BYTES_PER_FILE = 1200
_SCALE_TOLERANCE = 1e-4  # relative


def open_source(location: Location, snapshot: InputSnapshot) -> Source:
    """Open the series that `location` names, or else the only one."""
    name, files = select_series(location)
    stack = stack_series(files)
    for file in files:
        snapshot.add_file(file.path, file.state)
    pixel_format = files[0].pixel_format
    assert pixel_format
    volume = _describe_values(_describe_grid(stack, pixel_format), stack, pixel_format)
    volume = replace(volume, dataset=name if location.dataset else None)
    return DicomSource(location, volume, snapshot, stack, files)


def _describe_grid(stack: FrameStack, pixel_format: PixelFormat) -> VolumeMetadata:
    """Return a volume with the shape, axes and geometry of `stack`."""
    volume = VolumeMetadata.from_shape(
        (*stack.axis_lengths.values(), *pixel_format.shape), np.dtype(pixel_format.dtype)
    )
    volume = affines.assign_named_axes(volume, [*stack.axis_lengths, *"yxc"[: len(pixel_format.shape)]])
    if stack.affine is not None:
        volume = affines.apply_affine(volume, stack.affine)
        if stack.slice_offsets is not None:
            volume = volume.assign_slice_offsets(list(stack.axis_lengths).index("z"), stack.slice_offsets)
    else:
        geometry = stack.frames[0].geometry
        spacings = (geometry.slice_spacing, *(geometry.pixel_spacing or ()))
        for name, spacing in zip("zyx", spacings, strict=False):
            axis_index = volume.find_named_axis(name)
            if spacing and axis_index is not None:
                volume = volume.replace_axis(axis_index, Axis(name, spacing, "mm"))
    if "t" in stack.axis_lengths:
        volume = volume.replace_axis(0, stack.time_axis)
    is_compressed = not pixel_format.is_native or pixel_format.syntax == DEFLATED
    return replace(volume, format_name="dicom", is_compressed=is_compressed, requires_named_lists=True)


def _describe_values(volume: VolumeMetadata, stack: FrameStack, pixel_format: PixelFormat) -> VolumeMetadata:
    """Return `volume` with the meaning of its values. It is of floats if the frames have different scalings."""
    mappings = {frame.value_mapping for frame in stack.frames}
    scalings = {mapping.scaling for mapping in mappings}
    if len(scalings) > 1:
        volume = replace(volume, dtype=get_float_dtype(volume.dtype))
    elif UNSCALED not in scalings:
        volume = replace(volume, scaling=stack.frames[0].value_mapping.scaling)
    fill = _select_padding_fill(mappings, pixel_format, volume.dtype, is_rescaled=len(scalings) > 1)
    if fill is not None:
        slope, intercept = volume.scaling or UNSCALED
        volume = replace(volume, nodata_values=(fill,), padding_value=fill * slope + intercept)
    return replace(
        volume,
        has_color_axis=pixel_format.shape[2:] == (3,) and volume.dtype == np.uint8,
        is_label_map=pixel_format.photometric == "PALETTE COLOR",
        is_phase=stack.frames[0].acquisition.component == "phase",
        unapplied_scale=_get_philips_scale_slope(stack),
    )


def _select_padding_fill(
    mappings: set[ValueMapping], pixel_format: PixelFormat, dtype: np.dtype[np.generic], is_rescaled: bool
) -> int | float | None:
    """Return the one value of `dtype` that stands for the padding of every frame, or None if there is no padding.

    Where frames differ in it, this is the most extreme value, which no pixel of another frame should reach.
    """
    if len(pixel_format.shape) > 2:
        return None
    values = []
    is_high = False
    for mapping in mappings:
        if mapping.padding:
            stored_value = decode_padding(mapping.padding, pixel_format.dtype).value
            slope, intercept = mapping.scaling if is_rescaled else UNSCALED
            values.append(stored_value * slope + intercept)
            is_high = (stored_value >= 2 ** (pixel_format.bits_stored - 2)) == (slope > 0)
    if not values:
        return None
    return cast_scalar(max(values) if is_high else min(values), dtype)


def _get_philips_scale_slope(stack: FrameStack) -> float | None:
    """Return the private scale slope of a Philips series. Raise PoolError if its frames are not comparable."""
    mappings = [frame.value_mapping for frame in stack.frames]
    slopes = [mapping.philips_scale_slope for mapping in mappings if mapping.philips_scale_slope]
    if len(slopes) < len(mappings):
        slopes_by_volume = np.reshape(slopes, (-1, 1))
    else:
        slopes_by_volume = np.reshape(slopes, (stack.axis_lengths.get("t", 1), -1))
    if not slopes:
        return None
    # The slices of one volume are comparable if the standard rescale compensates for the private one.
    gains = [mapping.philips_scale_slope * mapping.scaling.slope for mapping in mappings if mapping.philips_scale_slope]
    are_slices_comparable = any(
        math.isclose(min(values), max(values), rel_tol=_SCALE_TOLERANCE) for values in (slopes, gains)
    )
    if not are_slices_comparable or not np.allclose(slopes_by_volume, slopes_by_volume[0], _SCALE_TOLERANCE, 0):
        raise PoolError(
            f"has Philips scale slopes (2005,100E) from {min(slopes):g} to {max(slopes):g}, so its images are not "
            "comparable; convert the series with dcm2niix, which applies them"
        )
    return statistics.median_low(slopes)


class DicomSource(MultipartSource):
    """Reads any frame on any thread."""

    def __init__(
        self,
        location: Location,
        volume: VolumeMetadata,
        snapshot: InputSnapshot,
        stack: FrameStack,
        files: Sequence[DicomFile],
    ) -> None:
        super().__init__(location, volume, snapshot, len(stack.axis_lengths))
        self._frames = stack.frames
        self._files = {file.path: file for file in files}
        self._is_rescaled = len({frame.value_mapping.scaling for frame in stack.frames}) > 1
        self._normalizes_padding = bool(volume.nodata_values)
        self._exit_stack = ExitStack()
        self._single_file = self._exit_stack.enter_context(InputFile(files[0].path)) if len(files) == 1 else None
        self._inflation_lock = threading.Lock()
        self._inflating_stream: RawDeflateReader | None = None  # of `_single_file`
        if not all(file.pixel_format and file.pixel_format.is_raw for file in files):
            self.chunks = (1,) * len(stack.axis_lengths) + volume.shape[len(stack.axis_lengths) :]
        self.resident_bytes = _BYTES_PER_FRAME * len(stack.frames) + _BYTES_PER_FILE * len(files)

    def preserve_padding(self) -> None:
        self._normalizes_padding = False

    def make_opener(self) -> Callable[[], Source]:
        open_series = super().make_opener()
        return open_series if self._normalizes_padding else partial(_open_with_original_padding, open_series)

    def read_part(self, part_index: int, box: Box, out: Array) -> None:
        frame = self._frames[part_index]
        file = self._files[frame.path]
        pixel_format = file.pixel_format
        assert pixel_format
        stored = np.empty(out.shape, pixel_format.dtype) if self._is_rescaled else out
        with add_error_context(frame.path, "read it"), ExitStack() as exit_stack:
            input_file = self._single_file or exit_stack.enter_context(InputFile(frame.path))
            if pixel_format.is_raw:
                offset = file.frame_offsets[0] + frame.index_in_file * pixel_format.frame_bits // 8
                order = tuple(range(len(pixel_format.shape)))
                read_raw_box(
                    RawArrayLayout(frame.path, offset, pixel_format.shape, order, pixel_format.file_dtype),
                    input_file,
                    box,
                    stored,
                )
            else:
                stored[...] = self._decode_frame(frame, pixel_format, input_file)[make_slices(box)]
        pixels.extract_stored_bits(stored, pixel_format)
        mapping = frame.value_mapping
        if self._is_rescaled:
            out[...] = stored * np.float64(mapping.scaling.slope) + mapping.scaling.intercept
        if self._normalizes_padding and mapping.padding:
            padding = decode_padding(mapping.padding, pixel_format.dtype)
            fill = self.volume.nodata_values[0]
            if self._is_rescaled or not padding.minimum == padding.maximum == fill:
                out[(stored >= padding.minimum) & (stored <= padding.maximum)] = fill

    def _decode_frame(self, frame: Frame, pixel_format: PixelFormat, input_file: InputFile) -> Array:
        """Return the whole `frame` from its file, `input_file`."""
        offsets = self._files[frame.path].frame_offsets
        if not pixel_format.is_native:
            data = pixels.read_encapsulated_frame(
                input_file.open_reader(), offsets, frame.index_in_file, input_file.state.size
            )
            return pixels.decode_frame(data, pixel_format)
        if pixel_format.syntax != DEFLATED:
            return pixels.read_native_frame(input_file.open_reader(), offsets[0], pixel_format, frame.index_in_file)
        if input_file is not self._single_file:
            return pixels.read_native_frame(_open_deflated(input_file), offsets[0], pixel_format, frame.index_in_file)
        # Continuing the stream avoids inflating a multi-frame file from its start for each frame.
        frame_offset = offsets[0] + pixels.get_native_byte_range(pixel_format, frame.index_in_file).start
        with self._inflation_lock:
            if self._inflating_stream is None or self._inflating_stream.tell() > frame_offset:
                self._inflating_stream = _open_deflated(input_file)
            return pixels.read_native_frame(self._inflating_stream, offsets[0], pixel_format, frame.index_in_file)

    def close(self) -> None:
        self._exit_stack.close()


def _open_deflated(input_file: InputFile) -> RawDeflateReader:
    """Return the dataset of a file in the deflated transfer syntax."""
    stream = open_dataset(input_file.open_reader(), {}).stream
    assert isinstance(stream, RawDeflateReader)
    return stream


def _open_with_original_padding(open_series: Callable[[], Source]) -> Source:
    source = open_series()
    source.preserve_padding()
    return source
