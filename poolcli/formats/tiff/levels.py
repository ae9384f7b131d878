"""Reads the reduced levels of an OME-TIFF pyramid, which are the SubIFDs of each plane."""

from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from typing import Any, cast

from poolcli.errors import add_error_context
from poolcli.formats.base import make_missing_dataset_error
from poolcli.formats.tiff.ifds import Ifd, IfdReader, Tag, make_corruption_error
from poolcli.formats.tiff.image import Image, Stack, load_tags, read_pixel_sizes
from poolcli.formats.tiff.pages import PageTable
from poolcli.model.boxes import Shape
from poolcli.model.resolution import find_integer_factor
from poolcli.model.volume import VolumeMetadata
from poolcli.storage.inputs import InputFile


@contextmanager
def _open_reader(input_file: InputFile, path: str) -> Iterator[IfdReader]:
    """Return a reader of the file at `path`, which is `input_file` or another member of its set."""
    if path == input_file.path:
        yield IfdReader(input_file)
    else:
        with add_error_context(path, "read it"), InputFile(path) as other_file:
            yield IfdReader(other_file)


def _list_sub_ifd_offsets(reader: IfdReader, stack: Stack, position: int) -> list[int]:
    """Return the offsets of the SubIFDs of plane `position` of `stack`. A zero marks one that was never written."""
    ifd_offset = cast(PageTable, stack.pages).ifd_offsets[stack.page_indices[position]]
    entry = reader.read_ifd(ifd_offset).entries.get(Tag.SUB_IFDS)
    return list(takewhile(bool, reader.read_integers(entry).tolist())) if entry else []


def _replace_plane_shape(stack: Stack, height: int, width: int) -> Shape:
    lengths = {"Y": height, "X": width}
    return tuple(lengths.get(code, length) for code, length in zip(stack.axis_codes, stack.shape, strict=True))


def _read_level_shapes(input_file: InputFile, stack: Stack) -> list[Shape]:
    """Return the shape of each level of the full-resolution `stack`, from level 0; none if it has no SubIFDs."""
    shapes = []
    with _open_reader(input_file, stack.pages.get_page(stack.page_indices[0]).path) as reader:
        for ifd in map(reader.read_ifd, _list_sub_ifd_offsets(reader, stack, 0)):
            height = int(reader.read_integers(ifd.entries[Tag.IMAGE_LENGTH])[0])
            width = int(reader.read_integers(ifd.entries[Tag.IMAGE_WIDTH])[0])
            shapes.append(_replace_plane_shape(stack, height, width))
    return [stack.shape, *shapes] if shapes else []


def _read_level_ifd(reader: IfdReader, stack: Stack, position: int, level: int) -> Ifd:
    offsets = _list_sub_ifd_offsets(reader, stack, position)
    if len(offsets) < level:
        raise make_corruption_error(f"plane {position} has {len(offsets)} SubIFDs, so it lacks level {level}")
    return reader.read_ifd(offsets[level - 1])


def _build_level_stack(input_file: InputFile, stack: Stack, level: int) -> Stack:
    """Return the pages of the reduced `level`, from 1, of the full-resolution `stack`."""
    positions_by_path: dict[str, array[int]] = defaultdict(lambda: array("I"))
    for position, page_index in enumerate(stack.page_indices):
        positions_by_path[stack.pages.get_page(page_index).path].append(position)
    table = PageTable()
    page_indices = array("I", [0]) * len(stack.page_indices)
    for path, positions in positions_by_path.items():
        with _open_reader(input_file, path) as reader:
            keyframe_count = len(table.keyframes)
            level_ifds = (_read_level_ifd(reader, stack, position, level) for position in positions)
            for position, page_index in zip(positions, table.add_pages(reader, level_ifds), strict=True):
                page_indices[position] = page_index
            for keyframe in table.keyframes[keyframe_count:]:
                load_tags(keyframe)
    keyframe = table.get_page(page_indices[0]).keyframe
    shape = _replace_plane_shape(stack, keyframe.imagelength, keyframe.imagewidth)
    return Stack(shape, stack.axis_codes, table, page_indices)


def _estimate_factor(full_keyframe: Any, level_keyframe: Any) -> float:
    """Return the ratio of the pixel sizes in the resolution tags if it exceeds 1, or else that of the longer side."""
    full_size = read_pixel_sizes(full_keyframe)[0]
    level_size = read_pixel_sizes(level_keyframe)[0]
    if 0 < full_size < level_size:
        return level_size / full_size
    side = "imagewidth" if full_keyframe.imagewidth > full_keyframe.imagelength else "imagelength"
    return float(getattr(full_keyframe, side) / getattr(level_keyframe, side))


def _describe_level(volume: VolumeMetadata, stack: Stack, level_stack: Stack) -> VolumeMetadata:
    """Return the metadata of `level_stack`, given `volume`, which describes the full-resolution `stack`.

    OME-XML has the spacing of level 0 only. A level's factor is an integer wherever one gives its length.
    """
    estimate = _estimate_factor(stack.keyframe, level_stack.keyframe)
    for index, (full_length, length) in enumerate(zip(stack.shape, level_stack.shape, strict=True)):
        if length != full_length:
            factor = find_integer_factor(full_length, length, estimate) or full_length / length
            axis = volume.axes[index]
            level_axis = axis.resample_grid(factor, (factor - 1) / 2, length)
            volume = volume.replace_axis(index, axis._replace(spacing=level_axis.spacing, origin=level_axis.origin))
    return replace(volume, shape=level_stack.shape, is_compressed=level_stack.keyframe.compression != 1)


def open_level(input_file: InputFile, stack: Stack, volume: VolumeMetadata, level_name: str, name_prefix: str) -> Image:
    """Open the level with the index `level_name`, of the image whose full resolution is `stack` and `volume`.

    An error lists the levels by their dataset names, which start with `name_prefix`.
    """
    level_shapes = _read_level_shapes(input_file, stack)
    shapes_by_name = {f"{name_prefix}{level}": shape for level, shape in enumerate(level_shapes or [stack.shape])}
    if name_prefix + level_name not in shapes_by_name:
        raise make_missing_dataset_error(name_prefix + level_name, shapes_by_name)
    if level := int(level_name):
        level_stack = _build_level_stack(input_file, stack, level)
        image = Image(input_file, level_stack, _describe_level(volume, stack, level_stack))
    else:
        image = Image(input_file, stack, volume)
    image.level_shapes = level_shapes
    return image
