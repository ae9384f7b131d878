"""Detects the variant of a TIFF file, and reads one file or a series of files as a volume."""

import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from math import prod
from typing import Any, cast

import numpy as np
import tifffile

from poolcli.errors import Option, PoolError, add_error_context, format_shape
from poolcli.formats import raw
from poolcli.formats.base import AmbiguousDataset, MultipartSource, Source, make_missing_dataset_error
from poolcli.formats.catalog import TIFF
from poolcli.formats.locations import Location, ResourcePath
from poolcli.formats.tiff import ifds, image, names, ome
from poolcli.formats.tiff.ifds import IfdReader, make_corruption_error
from poolcli.formats.tiff.image import Image, Stack, describe_pages, find_outer_rank
from poolcli.formats.tiff.pages import PageTable, VendorPages, is_raw
from poolcli.model.boxes import Array, Box, Shape
from poolcli.model.volume import Axis, Channel, VolumeMetadata
from poolcli.storage import codecs
from poolcli.storage.inputs import InputFile, InputSnapshot
from poolcli.storage.paths import is_url
from poolcli.storage.store import iter_visible_files

_MAX_COMPRESSION_RATIO = 100 * codecs.MAX_DEFLATE_RATIO  # above that of any codec on a real image
_NATIVE_KINDS = ("shaped", "generic", "uniform", "ome", "imagej")  # tifffile assembles the other kinds of series
_PYRAMID_FACTORS = (2, 3, 4)

_MIN_CACHED_IMAGE_COUNT = 16
_IMAGE_CACHE_BYTES = 2 * 2**20  # every tile of a row reads the same files, as many as an output chunk is deep
_MAX_COMPARED_HEADER_BYTES = 2**16
_BYTES_PER_FILE = 1024  # its path and state, in this source and in the job's identity and claims
_SPACING_TOLERANCE = 1e-3  # relative


def open_image(
    input_file: InputFile, dataset: str | None, snapshot: InputSnapshot, is_series_member: bool = False
) -> Image:
    """Open the image with the index `dataset`, or the only one. Its other files are added to `snapshot`."""
    with ifds.raise_on_damage():
        image = _detect_image(input_file, (dataset or "").strip("/"), snapshot, is_series_member)
    for path in image.paths:
        snapshot.add_file(path, input_file.state if path == input_file.path else None)
    if image.volume.nbytes > _MAX_COMPRESSION_RATIO * sum(map(snapshot.get_file_size, image.paths)):
        raise make_corruption_error(f"it promises {image.volume.nbytes:,} bytes, more than its strips can hold")
    return image


def is_ome_file(input_file: InputFile) -> bool:
    """Return whether `input_file` is an OME-TIFF or a companion file."""
    if ome.is_companion(input_file.path):
        return True
    reader = IfdReader(input_file)
    return ifds.read_ome_prolog(reader, reader.read_ifd(reader.first_offset)) is not None


def _detect_image(input_file: InputFile, dataset: str, snapshot: InputSnapshot, is_series_member: bool) -> Image:
    if ome.is_companion(input_file.path):
        return _open_ome_image(input_file, dataset, snapshot)
    reader = IfdReader(input_file)
    is_ome = is_ome_file(input_file)
    with ifds.open_tiff(reader) as tiff:
        if is_ome and not tiff.is_mmstack:
            return _open_ome_image(input_file, dataset, snapshot)
        if _needs_vendor_series(tiff):
            return _open_vendor_image(reader, dataset, ome.OmeDataset(input_file, snapshot) if is_ome else None)
        table = PageTable()
        table.add_file(reader, tiff)
        if not table.keyframes:
            raise make_corruption_error("it has no pages")
        stacks = _list_stacks(reader, tiff, table, dataset, is_series_member)
        shapes = [stack.shape for stack in stacks]
        has_default = all(stack.keyframe.is_reduced for stack in stacks[1:])
        stack = stacks[_select_index(input_file.path, shapes, dataset, has_default)]
        return _calibrate_image(input_file, tiff, stack, lambda volume: volume)


def _select_index(path: str, shapes: Sequence[Shape], dataset: str, has_default: bool) -> int:
    """Return the index that `dataset` names among images of `shapes`; if it is empty, 0 given `has_default`."""
    if not dataset and has_default:
        return 0
    named_shapes = {str(index): shape for index, shape in enumerate(shapes)}
    if not dataset:
        raise AmbiguousDataset(path, named_shapes)
    if dataset not in named_shapes:
        raise make_missing_dataset_error(dataset, named_shapes)
    return int(dataset)


def _calibrate_image(
    input_file: InputFile, tiff: Any, stack: Stack, apply_vendor: Callable[[VolumeMetadata], VolumeMetadata]
) -> Image:
    """Make the image of `stack`, with ImageJ's calibration or else that of the tags and `apply_vendor`."""
    volume = image.describe_pages(stack.shape, stack.axis_codes, stack.keyframe)
    if tiff.is_imagej:
        return Image(input_file, stack, *image.apply_fields(volume, tiff.imagej_metadata, stack.keyframe))
    return Image(input_file, stack, apply_vendor(image.apply_resolution(volume, stack.keyframe)))


def _open_ome_image(input_file: InputFile, dataset: str, snapshot: InputSnapshot) -> Image:
    """Open `dataset`: IMAGE or IMAGE/LEVEL, both indices. In a file with one image, a single index is a level."""
    ome_dataset = ome.OmeDataset(input_file, snapshot)
    images = ome_dataset.images
    shapes = [ome_dataset.get_shape(image) for image in images]
    has_default = all(ome_dataset.build_stack(image).keyframe.is_reduced for image in images[1:] if not dataset)
    image_name, _, level_name = dataset.partition("/")
    if len(images) == 1 and not level_name:
        image_name, level_name = "", image_name
    ome_image = images[_select_index(input_file.path, shapes, image_name, has_default)]
    stack = ome_dataset.build_stack(ome_image)
    volume = ome_dataset.apply_metadata(describe_pages(stack.shape, stack.axis_codes, stack.keyframe), ome_image)
    if not stack.keyframe.subifds and level_name in ("", "0"):
        return Image(input_file, stack, volume)
    from poolcli.formats.tiff.levels import open_level

    return open_level(input_file, stack, volume, level_name or "0", name_prefix=f"{image_name}/" if image_name else "")


def _needs_vendor_series(tiff: Any) -> bool:
    if tiff.is_lsm or tiff.is_mmstack:
        return True
    if tiff.is_shaped or tiff.is_imagej:
        return False
    first_page = tiff.pages.first
    if first_page.is_reduced and first_page.subifds:  # a thumbnail, with the image in a SubIFD
        return True
    return any(getattr(tiff, f"is_{kind}", False) for kind in tifffile.TIFF.SERIES if kind not in _NATIVE_KINDS)


def _open_vendor_image(reader: IfdReader, dataset: str, ome_dataset: ome.OmeDataset | None) -> Image:
    input_file = reader.input_file
    with ifds.open_vendor_tiff(reader) as tiff:
        all_series = list(tiff.series)
        if not all_series:
            raise make_corruption_error("it has no image")
        # In a vendor's layout, the further series are thumbnails and overviews.
        is_vendor_layout = all_series[0].kind not in _NATIVE_KINDS
        has_default = is_vendor_layout or all(series.keyframe.is_reduced for series in all_series[1:])
        index = _select_index(input_file.path, [series.shape for series in all_series], dataset, has_default)
        series = all_series[index]
        if series.kind == "mdgel":
            raise PoolError("has MD Gel value scaling (MDFileTag), which is not applied; save it as 32-bit in Fiji")
        is_contiguous = not series.is_multifile and series.dataoffset is not None and is_raw(series.keyframe)
        frames = [series.pages[0]] if is_contiguous else list(series.pages)
        if any(frame is None for frame in frames):
            raise PoolError("lacks some of the planes that its metadata lists; put all of its files in one directory")
        stack = Stack(
            series.shape, series.axes, VendorPages(input_file.path, frames), range(len(frames)), is_contiguous
        )
        if ome_dataset:
            volume = image.describe_pages(stack.shape, stack.axis_codes, stack.keyframe)
            return Image(input_file, stack, ome_dataset.apply_metadata(volume, ome_dataset.images[0]))
        if series.kind == "lsm" and not index:
            return _calibrate_image(
                input_file, tiff, stack, lambda volume: image.apply_lsm_metadata(volume, tiff.lsm_metadata)
            )
        return _calibrate_image(input_file, tiff, stack, lambda volume: image.apply_vendor_coordinates(volume, series))


def _list_stacks(reader: IfdReader, tiff: Any, table: PageTable, dataset: str, is_series_member: bool) -> list[Stack]:
    """List the images of a file that is neither OME-TIFF nor a vendor's, without their pyramid levels."""
    page_count = len(table.ifd_offsets)
    if tiff.is_shaped:
        # A slice that was split from a stack may still have the stack's description.
        if is_series_member and page_count == 1 and "truncated" not in tiff.pages.first.shaped_description:
            return _group_pages(table)
        if not dataset and page_count > 1 and _has_appended_planes(reader, table):
            keyframe = table.keyframes[0]
            return [Stack((page_count, *keyframe.shape), "I" + keyframe.axes, table, range(page_count))]
        return _drop_levels(list(_iterate_shaped_stacks(reader, table)), requires_reduced_flag=True)
    if tiff.is_imagej and (stack := image.find_stack(tiff.imagej_metadata, table, reader.input_file.state.size)):
        return [stack]
    return _drop_levels(_group_pages(table), requires_reduced_flag=False)


def _group_pages(table: PageTable) -> list[Stack]:
    """Return a stack for each group of pages that have the same layout."""
    group_indices: dict[int, int] = {}
    layout_groups = [group_indices.setdefault(keyframe.hash, len(group_indices)) for keyframe in table.keyframes]
    page_groups = np.array(layout_groups, np.uint16)[np.asarray(table.layout_indices)]
    stacks = []
    for group_index in group_indices.values():
        page_indices = cast(Sequence[int], np.flatnonzero(page_groups == group_index))
        keyframe = table.get_page(page_indices[0]).keyframe
        if keyframe.size:
            stack = Stack((len(page_indices), *keyframe.shape), "I" + keyframe.axes, table, page_indices)
            stacks.append(stack.squeeze_axes())
    if not stacks:
        raise make_corruption_error("it has no image")
    return stacks


def _drop_levels(stacks: Sequence[Stack], requires_reduced_flag: bool) -> list[Stack]:
    """Return `stacks` without those that are a downsampled copy of the stack before them."""
    kept = [stacks[0]]
    for previous, stack in pairwise(stacks):
        is_candidate = stack.keyframe.is_reduced or not requires_reduced_flag
        if not (is_candidate and _is_next_level(previous, stack)):
            kept.append(stack)
    return kept


def _is_next_level(finer: Stack, coarser: Stack) -> bool:
    if list(finer.axis_codes) != list(coarser.axis_codes) or finer.keyframe.dtype != coarser.keyframe.dtype:
        return False
    axes = list(zip(finer.axis_codes, finer.shape, coarser.shape, strict=True))
    if finer.shape == coarser.shape or any(fine != coarse for code, fine, coarse in axes if code not in "XY"):
        return False
    return any(
        all(abs(fine / factor - coarse) < 1 for code, fine, coarse in axes if code in "XY")
        for factor in _PYRAMID_FACTORS
    )


def _read_shaped_description(reader: IfdReader, table: PageTable, index: int) -> Mapping[str, Any]:
    """Return the JSON with which tifffile starts an array at page `index`. It has a valid `shape`."""
    keyframe = table.get_page(index).keyframe
    ifd_offset = table.ifd_offsets[index]
    text = b"".join(reader.iterate_description(reader.read_ifd(ifd_offset))).decode(errors="replace")
    if keyframe.offset == ifd_offset or '"shape"' not in text:
        if keyframe.offset != ifd_offset:  # it may be in a second ImageDescription
            keyframe.parent.filehandle.seek(ifd_offset)
            keyframe = tifffile.TiffPage(keyframe.parent, index)
        text = keyframe.shaped_description or ""
    if text.startswith("shape="):
        return {"shape": [int(length) for length in re.findall(r"\d+", text)]}
    with suppress(ValueError, TypeError, KeyError):
        metadata = json.loads(text)
        if all(type(length) is int and length > 0 for length in metadata["shape"]):
            return dict(metadata)
    raise make_corruption_error(f"page {index} has no valid shape in its description")


def _iterate_shaped_stacks(reader: IfdReader, table: PageTable) -> Iterator[Stack]:
    """Yield the arrays of a file that tifffile wrote."""
    index = 0
    page_count = len(table.ifd_offsets)
    while index < page_count:
        page = table.get_page(index)
        metadata = _read_shaped_description(reader, table, index)
        shape = tuple(metadata["shape"])
        outer_rank = find_outer_rank(shape, page.keyframe)
        if outer_rank is None:
            raise make_corruption_error(f"the shape {shape} in its description does not match its pages")
        axis_codes = metadata.get("axes")
        plane_count = prod(shape[:outer_rank])
        if not isinstance(axis_codes, str) or len(axis_codes) != len(shape):
            stored_shape = (plane_count, *page.keyframe.shape)
            axis_codes = tifffile.reshape_axes("Q" + page.keyframe.axes, stored_shape, shape)
        has_single_ifd = plane_count > 1 and bool(metadata.get("truncated") or page_count == 1)
        if has_single_ifd and not page.data_offset:
            raise make_corruption_error(f"its description lists {plane_count:,} pages, but it has 1")
        stop = min(index + (1 if has_single_ifd else plane_count), page_count)
        yield Stack(shape, axis_codes.upper(), table, range(index, stop), is_contiguous=has_single_ifd)
        index = stop


def _has_appended_planes(reader: IfdReader, table: PageTable) -> bool:
    """Return whether each page is an array of its own, and all have one shape and type."""
    first = table.keyframes[0]
    return all(
        stack.shape == first.shape and stack.keyframe.dtype == first.dtype
        for stack in _iterate_shaped_stacks(reader, table)
    )


def _get_lookup_item_size(image: Image) -> int:
    """Return the temporary bytes per voxel of reading through the value table: stored value, index and result."""
    return 0 if image.value_table is None else 2 + np.dtype(np.intp).itemsize + image.value_table.itemsize


class _ImageSource(Source):
    """Reads one image. It takes over the open file."""

    def __init__(self, location: Location, snapshot: InputSnapshot, image: Image, input_file: InputFile) -> None:
        super().__init__(location, replace(image.volume, dataset=location.dataset), snapshot)
        self._image = image
        self._input_file = input_file
        self.chunks = image.chunks
        self.resident_bytes = image.resident_bytes + input_file.resident_bytes
        self.read_bytes_per_voxel = _get_lookup_item_size(image)

    def read_box(self, box: Box, out: Array) -> None:
        self._image.read(self._input_file, box, out)

    def list_level_shapes(self) -> list[Shape]:
        return self._image.level_shapes

    def close(self) -> None:
        self._input_file.close()


def _open_file(location: Location, snapshot: InputSnapshot) -> Source:
    with ExitStack() as on_failure:
        input_file = on_failure.enter_context(InputFile(location.path).add_to_snapshot(snapshot))
        image = open_image(input_file, location.dataset, snapshot)
        source: Source = _ImageSource(location, snapshot, image, input_file)
        if image.raw_layout and image.value_table is None and not image.level_shapes:
            source = raw.make_raw_array_source(
                location, source.volume, snapshot, image.raw_layout.dtype, image.raw_layout.offset, input_file
            )
        on_failure.pop_all()
        return source


def _open_member(path: str, snapshot: InputSnapshot) -> Image:
    with add_error_context(path, "read it"), InputFile(path) as input_file:
        return open_image(input_file, None, snapshot, is_series_member=True)


def _read_slice_axis(path: str) -> Axis:
    """Return the z axis that the single slice at `path` declares with its thickness and position."""
    volume = VolumeMetadata.from_shape((1,), np.dtype(np.uint8)).replace_axis(0, Axis("z"))
    with add_error_context(path, "read it"), InputFile(path) as input_file, ifds.raise_on_damage():
        if is_ome_file(input_file):
            dataset = ome.OmeDataset(input_file, InputSnapshot())
            return dataset.apply_metadata(volume, dataset.images[0]).axes[0]
        with ifds.open_tiff(IfdReader(input_file)) as tiff:
            if tiff.is_imagej and "spacing" in tiff.imagej_metadata:
                return image.apply_fields(volume, tiff.imagej_metadata, tiff.pages.first)[0].axes[0]
    return Axis("z")


def _read_member_channel(path: str) -> Channel:
    """Return the name and color that the file `path` declares for its only channel."""
    with add_error_context(path, "read it"), InputFile(path) as input_file, ifds.raise_on_damage():
        if is_ome_file(input_file):
            channels = ome.list_channels(ome.OmeDataset(input_file, InputSnapshot()).images[0])
        else:
            with ifds.open_tiff(IfdReader(input_file)) as tiff:
                channels = image.read_channels(tiff.imagej_metadata or {})
                channels = channels or [Channel("", color=image.read_colormap_color(tiff.pages.first))]
    return channels[0] if len(channels) == 1 else Channel("")


def _list_series_channels(grid: names.FileGrid) -> list[Channel]:
    """Return the channels of `grid`, from its file names and then from the first file of each.

    A name or color that all the files share is their writer's default, and is dropped.
    """
    channels = list(map(_read_member_channel, grid.list_channel_paths()))
    has_names = len({channel.name for channel in channels}) > 1
    has_colors = len({channel.color for channel in channels}) > 1
    return [
        Channel(name or (channel.name if has_names else ""), color=channel.color if has_colors else None)
        for name, channel in zip(grid.channel_names, channels, strict=True)
    ]


def _describe_series(grid: names.FileGrid, member: VolumeMetadata, member_axes: Sequence[int]) -> VolumeMetadata:
    """Return the volume with the axes of `grid`, followed by the axes `member_axes` of each file's volume."""
    inner_axes = [member.axes[axis] for axis in member_axes]
    has_color_axis = member.has_color_axis
    if "c" in grid.lengths and has_color_axis:
        inner_axes[-1] = Axis("s")
        has_color_axis = False
    for axis in inner_axes:
        if axis.name in grid.lengths:
            raise PoolError(
                t"its file names give the axis {axis.name}, which {os.path.basename(grid.paths[0])} has too; "
                t"{names.PATTERN_HINT}, or list them with {Option('stack', 't')} or {Option('stack', 'c')}"
            )
    outer_axes = [_read_slice_axis(grid.paths[0]) if name == "z" else Axis(name) for name in grid.lengths]
    shape = (*grid.lengths.values(), *(member.shape[axis] for axis in member_axes))
    volume = replace(
        member,
        shape=shape,
        storage_order=tuple(range(len(shape))),
        axes=(*outer_axes, *inner_axes),
        has_color_axis=has_color_axis,
    )
    return image.set_channels(volume, _list_series_channels(grid)) if "c" in grid.lengths else volume


def _list_member_axes(volume: VolumeMetadata) -> list[int]:
    """Return the axes of a file that a series keeps: x, y, and those longer than 1."""
    return [axis for axis, length in enumerate(volume.shape) if length > 1 or volume.axes[axis].name in ("x", "y")]


def _summarize_layout(volume: VolumeMetadata) -> str:
    axes = _list_member_axes(volume)
    axis_names = ",".join(volume.format_axis(axis) for axis in axes)
    return f"{format_shape([volume.shape[axis] for axis in axes])} ({axis_names}) {volume.dtype}"


def _validate_member(image: Image, first: Image, first_name: str) -> None:
    """Raise PoolError unless `image` has the shape, type and calibration of `first`."""
    found = image.volume
    expected = first.volume
    hint = "move it out of the series"
    if _summarize_layout(found) != _summarize_layout(expected):
        raise PoolError(f"is {_summarize_layout(found)}, but {first_name} is {_summarize_layout(expected)}; {hint}")
    tables = [None if each.value_table is None else each.value_table.tobytes() for each in (image, first)]
    if (
        found.scaling != expected.scaling
        or repr(found.nodata_values) != repr(expected.nodata_values)
        or tables[0] != tables[1]
    ):
        raise PoolError(
            t"differs from {first_name} in value calibration or GDAL_NODATA; list the files with {Option('stack')}"
        )
    for found_axis, expected_axis in zip(_list_member_axes(found), _list_member_axes(expected), strict=True):
        spacing = found.axes[found_axis].spacing_mm
        expected_spacing = expected.axes[expected_axis].spacing_mm
        if spacing and expected_spacing and not math.isclose(spacing, expected_spacing, rel_tol=_SPACING_TOLERANCE):
            raise PoolError(
                f"has a spacing of {spacing:g} mm along {found.format_axis(found_axis)}, "
                f"but {first_name} has {expected_spacing:g} mm; {hint}"
            )


class _SeriesSource(MultipartSource):
    """Reads a grid of files. Each but the first is parsed and validated when it is read."""

    def __init__(self, location: Location, snapshot: InputSnapshot, grid: names.FileGrid, first: Image) -> None:
        raw.validate_no_dataset(location, "a series of TIFF files")
        for path in grid.paths:
            snapshot.add_file(path)
        self._paths = grid.paths
        self._first = first
        member_axes = _list_member_axes(self._first.volume)
        super().__init__(location, _describe_series(grid, self._first.volume, member_axes), snapshot, len(grid.lengths))
        if chunks := self._first.chunks:
            self.chunks = (1,) * self.outer_rank + tuple(chunks[axis] for axis in member_axes)
        image_bytes = self._first.resident_bytes
        cached_count = min(len(grid.paths), max(_MIN_CACHED_IMAGE_COUNT, _IMAGE_CACHE_BYTES // image_bytes))
        self.resident_bytes = _BYTES_PER_FILE * len(grid.paths) + cached_count * image_bytes
        self.read_bytes_per_voxel = _get_lookup_item_size(self._first)
        self._get_image = lru_cache(cached_count)(self._load_image)
        self._first_header = self._read_header(grid.paths[0])

    def list_resources(self) -> list[ResourcePath]:
        # A file with the pattern's own name would be read instead of the series.
        pattern = [] if os.path.lexists(self.location.path) else [ResourcePath(self.location.path)]
        return super().list_resources() + pattern

    def _read_header(self, path: str) -> tuple[int, bytes] | None:
        """Return the size of the file `path`, and its bytes outside the range where the first file has raw voxels.

        The result is None if the first file has no such range, or if the other bytes are too many to compare.
        """
        layout = self._first.raw_layout
        if layout is None:
            return None
        with add_error_context(path, "read it"), InputFile(path) as input_file:
            trailer_bytes = input_file.state.size - layout.end
            if trailer_bytes < 0 or layout.offset + trailer_bytes > _MAX_COMPARED_HEADER_BYTES:
                return None
            header = memoryview(bytearray(layout.offset + trailer_bytes))
            input_file.read_at(header[: layout.offset], 0)
            input_file.read_at(header[layout.offset :], layout.end)
            return input_file.state.size, bytes(header)

    def _load_image(self, path: str) -> Image:
        if self._first_header and self._read_header(path) == self._first_header:
            return self._first  # parsing would give the same result, and takes longer than reading a plane
        image = _open_member(path, InputSnapshot())
        _validate_member(image, self._first, os.path.basename(self._paths[0]))
        return image

    def read_part(self, part_index: int, box: Box, out: Array) -> None:
        path = self._paths[part_index]
        with add_error_context(path, "read it"), InputFile(path) as input_file:
            image = self._get_image(path)
            ranges = dict(zip(_list_member_axes(image.volume), box, strict=True))
            image_box = tuple(ranges.get(axis, range(1)) for axis in range(len(image.volume.shape)))
            image.read(input_file, image_box, out.reshape([len(indices) for indices in image_box]))


def _is_one_ome_dataset(paths: Sequence[str]) -> bool:
    """Return whether the OME-XML of `paths[0]` assembles several files. Then it must list all of `paths`."""
    with add_error_context(paths[0], "read it"), InputFile(paths[0]) as input_file:
        if not is_ome_file(input_file):
            return False
        dataset = ome.OmeDataset(input_file, InputSnapshot())
    if dataset.count_files(dataset.images[0]) == 1 and not ome.is_companion(paths[0]):
        return False
    listed_names = dataset.list_file_names()
    for name in map(os.path.basename, paths):
        if name not in listed_names:
            raise PoolError(
                f"holds {name}, which the OME-XML of {os.path.basename(paths[0])} does not list; "
                f"name one file of the image, or {names.PATTERN_HINT}"
            )
    return True


def _open_series(location: Location, snapshot: InputSnapshot, grid: names.FileGrid) -> Source:
    """Open the files of `grid`. If they are exactly the files of one OME image, its OME-XML arranges them."""
    first = _open_member(grid.paths[0], snapshot)
    image_paths = set(map(os.path.abspath, first.paths))
    matched_paths = set(map(os.path.abspath, grid.paths))
    if len(image_paths) > 1 and matched_paths == image_paths:
        return _open_file(location._replace(path=grid.paths[0]), snapshot)
    if len(matched_paths & image_paths) > 1:
        raise PoolError(
            t"matches {len(matched_paths)} files, but {os.path.basename(grid.paths[0])} belongs to an OME image of "
            t"{len(image_paths)}; name that file, and take a part with {Option('select')}"
        )
    return _SeriesSource(location, snapshot, grid, first)


def open_source(location: Location, snapshot: InputSnapshot) -> Source:
    """Open a file, a directory with one series or one OME image, or a pattern such as img_z{z}.tif."""
    if not is_url(location.path) and not os.path.lexists(location.path):
        return _open_series(location, snapshot, names.arrange_pattern(location.path))
    if not os.path.isdir(location.path):
        return _open_file(location, snapshot)
    paths = [path for path in iter_visible_files(location.path, recurse=False) if Location(path).format is TIFF]
    paths.sort(key=lambda path: not ome.is_companion(path))
    if not paths:
        raise PoolError(f"holds no TIFF file of its own; {names.PATTERN_HINT}")
    if len(paths) == 1 or _is_one_ome_dataset(paths):
        return _open_file(location._replace(path=paths[0]), snapshot)
    return _open_series(location, snapshot, names.arrange_directory(paths))
