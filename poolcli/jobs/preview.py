"""The preview command: reads three orthogonal slices of each input, and renders them in one PNG image."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from poolcli.engine.planning.memory import estimate_decoding_bytes
from poolcli.engine.planning.resources import ReadProfile, ResourceBudget
from poolcli.errors import Option, PoolError, add_error_context, format_shape, format_spacing
from poolcli.formats.base import Source
from poolcli.formats.locations import Location, expand_template, parse_input_location
from poolcli.formats.png import (
    LABEL_PALETTE,
    DisplayMapping,
    DisplayRange,
    SliceView,
    choose_slice_view,
    compute_palette_indices,
    draw_orientation_letters,
)
from poolcli.formats.registry import open_source
from poolcli.jobs.inputs import MainInput
from poolcli.jobs.label_detection import detect_segmentation
from poolcli.jobs.runner import JobRunner, JobSettings
from poolcli.jobs.sampling import MAX_SLICE_LENGTH, find_foreground_center, get_center_voxel, read_points, read_slices
from poolcli.jobs.validation import make_write_access, validate_output_file
from poolcli.model.boxes import Array, pad_to_3d
from poolcli.model.volume import VolumeMetadata
from poolcli.model.world import GridTransform, compute_world_affine, has_common_world
from poolcli.operations.base import InsufficientMemoryError
from poolcli.options.parsing import AxisSelection
from poolcli.options.records import InputOptions, StorageOptions
from poolcli.storage.paths import check_scheme
from poolcli.storage.transaction import StagedOutput

PANEL_SIZE = MAX_SLICE_LENGTH  # pixels along the volume's longest side
_PLANE_NAMES = ("sagittal", "coronal", "axial")  # by the world axis that is normal to the plane

# Lengths in pixels.
_MARGIN = 12
_LINE_HEIGHT = 20
_FONT_SIZE = 14
_MIN_FRAME_SIZE = 3 * _LINE_HEIGHT  # leaves room for the orientation letters next to a thin slab

_MAX_NAME_LENGTH = 70  # characters
_BACKGROUND_COLOR = (24, 24, 24)
_TEXT_COLOR = (240, 240, 240)

_MAX_INPUT_COUNT = 48
_NO_INPUT_OPTIONS = InputOptions()


class PanelSlice(NamedTuple):
    """The slice that one panel of a preview shows."""

    view: SliceView
    fixed_indices: dict[int, int]  # the index on each spatial axis that is not shown
    title: str

    def compute_pixel_positions(self, volume: VolumeMetadata, pixels_per_unit: float) -> tuple[Array, Array]:
        """Return each pixel's position in voxels along the spatial axes, and whether the pixel is inside the slice."""
        outline = self.view.compute_outline(volume)
        width, height = outline.compute_pixel_size(pixels_per_unit)
        columns, rows = np.meshgrid(np.arange(width) + 0.5, np.arange(height) + 0.5)
        pixel_centers = np.stack([columns, rows, np.ones_like(rows)], axis=-1)
        fractions = pixel_centers @ outline.compute_edge_transform(pixels_per_unit).T  # of the slice's width and height
        positions = np.zeros((height, width, 3))
        for axis, index in self.fixed_indices.items():
            positions[..., volume.spatial_axes.index(axis)] = index
        shown_axes = (
            (self.view.horizontal_axis, self.view.flips_horizontally),
            (self.view.vertical_axis, self.view.flips_vertically),
        )
        for fraction, (shown_axis, is_flipped) in zip(np.moveaxis(fractions, -1, 0), shown_axes, strict=True):
            if shown_axis is not None:
                axis_fraction = 1 - fraction if is_flipped else fraction
                positions[..., volume.spatial_axes.index(shown_axis)] = axis_fraction * volume.shape[shown_axis] - 0.5
        return positions, ((fractions >= 0) & (fractions < 1)).all(axis=-1)


def _list_selection_starts(main_input: MainInput) -> list[int]:
    """List the file's index of the first selected voxel, along each of the file's spatial axes."""
    selection = main_input.selection
    return [selection.box[axis].start if selection else 0 for axis in main_input.original_volume.spatial_axes]


def list_slices(main_input: MainInput, voxel: Sequence[int], is_radiological: bool) -> list[PanelSlice]:
    """List the orthogonal slices through `voxel`, which is given along the spatial axes. A 2D volume has one.

    Their titles have the file's indices, as --select does.
    """
    volume = main_input.selected_volume
    spatial_axes = volume.spatial_axes
    world_axes = {axis: world_axis for world_axis, (axis, _) in volume.find_nearest_axes().items()}
    if len(spatial_axes) < 3:
        return [PanelSlice(choose_slice_view(volume, spatial_axes, is_radiological), {}, "")]
    slices = []
    file_indices = dict(zip(spatial_axes, np.add(voxel, _list_selection_starts(main_input)), strict=True))
    for normal_axis in sorted(spatial_axes, key=lambda axis: world_axes.get(axis, axis)):
        index = voxel[spatial_axes.index(normal_axis)]
        axis_label = volume.format_axis(normal_axis)
        title = f"{'' if volume.axes[normal_axis].name else 'axis '}{axis_label} = {file_indices[normal_axis]}"
        if normal_axis in world_axes:
            title = f"{_PLANE_NAMES[world_axes[normal_axis]]}, {title}"
        view = choose_slice_view(volume, [axis for axis in spatial_axes if axis != normal_axis], is_radiological)
        slices.append(PanelSlice(view, {normal_axis: index}, title))
    return slices


def _get_spatial_shape(volume: VolumeMetadata) -> list[int]:
    return [volume.shape[axis] for axis in volume.spatial_axes]


def find_voxel(volume: VolumeMetadata, position: Array) -> list[int] | None:
    """Return the voxel that contains `position`, in voxels along the spatial axes, or None if it is outside."""
    spatial_shape = _get_spatial_shape(volume)
    indices = np.floor(position[: len(spatial_shape)] + 0.5)
    is_inside = ((indices >= 0) & (indices < spatial_shape)).all()
    return [int(index) for index in indices] if is_inside else None


def find_voxel_in_world(volume: VolumeMetadata, world_position: Sequence[float]) -> list[int]:
    """Return the voxel that contains `world_position`. Raise PoolError if it is outside `volume`."""
    affine = compute_world_affine(volume)
    if voxel := find_voxel(volume, np.linalg.pinv(affine) @ [*pad_to_3d(world_position, 0), 1]):
        return voxel
    center_voxel = pad_to_3d(((length - 1) / 2 for length in _get_spatial_shape(volume)), 0)
    center = affine[:3] @ [*center_voxel, 1]
    raise PoolError(
        t"does not contain {Option('at', _format_position(world_position))}; "
        t"its center is at {_format_position(center.tolist())}"
    )


def _format_position(position: Sequence[float]) -> str:
    return ",".join(f"{coordinate:.4g}" for coordinate in position)


def compute_overlay_transform(main_input: MainInput, labels: VolumeMetadata) -> GridTransform:
    """Map the selected voxels of `main_input` to those of `labels`.

    Without world coordinates, `labels` may have the shape of the whole file or that of the selection.
    """
    whole_volume, volume = main_input.original_volume, main_input.selected_volume
    has_selected_shape = _get_spatial_shape(labels) == _get_spatial_shape(volume)
    if not main_input.selection or (has_selected_shape and not has_common_world(whole_volume, labels)):
        return _compute_volume_transform(volume, labels)
    transform = _compute_volume_transform(whole_volume, labels)
    is_dropped = pad_to_3d((axis in main_input.selection.dropped_axes for axis in whole_volume.spatial_axes), False)
    return transform._replace(
        matrix=transform.matrix[:, np.argsort(is_dropped, stable=True)],
        offset=transform.offset + transform.matrix @ pad_to_3d(_list_selection_starts(main_input), 0),
        shape=pad_to_3d(_get_spatial_shape(volume), 1),
    )


def _compute_volume_transform(volume: VolumeMetadata, labels: VolumeMetadata) -> GridTransform:
    """Map the voxels of `volume` to those of `labels`: through world coordinates, or one to one if either has none."""
    if has_common_world(volume, labels):
        return GridTransform.from_volumes(volume, labels)
    shape = _get_spatial_shape(volume)
    label_shape = _get_spatial_shape(labels)
    if shape != label_shape:
        raise PoolError(
            f"has shape {format_shape(shape)}, the overlay has {format_shape(label_shape)}, and one of the two has "
            "no world coordinates; give it some with poolcli convert --spacing"
        )
    return GridTransform(
        matrix=np.eye(3), offset=np.zeros(3), shape=pad_to_3d(shape, 1), base_shape=pad_to_3d(label_shape, 1)
    )


class PreviewRow(NamedTuple):
    """The data that a preview shows of one input."""

    volume: VolumeMetadata
    slices: Sequence[PanelSlice]
    planes: Sequence[Array]  # the voxel values of each slice
    display_mapping: DisplayMapping
    overlay_labels: Sequence[Array] = ()  # for each slice, the overlay's label at each pixel

    @property
    def pixels_per_unit(self) -> float:
        """The scale that all panels share, in pixels per world unit."""
        extents = (float(panel_slice.view.compute_outline(self.volume).size.max()) for panel_slice in self.slices)
        return PANEL_SIZE / max(extents)


def shorten_names(inputs: Sequence[Location]) -> list[str]:
    """Name each of `inputs` by the fewest trailing path components that distinguish it from the others."""
    split_paths = [str(location._replace(dataset=None)).rstrip("/").split("/") for location in inputs]
    for component_count in range(1, max(map(len, split_paths)) + 1):
        names = [
            str(location._replace(path="/".join(components[-component_count:])))
            for location, components in zip(inputs, split_paths, strict=True)
        ]
        if len(set(names)) == len(set(inputs)):
            break
    return names


def _format_caption(row: PreviewRow, name: str) -> str:
    """Return the line above `row`: the input's name, shape, spacing and display ranges."""
    volume = row.volume
    spatial_axes = [volume.axes[axis] for axis in volume.spatial_axes]
    printable_name = " ".join(name.encode(errors="replace").decode().split())
    spacing = format_spacing(
        list(map(volume.format_axis, volume.spatial_axes)),
        [axis.spacing for axis in spatial_axes],
        [axis.unit for axis in spatial_axes],
    )
    fields = [printable_name[-_MAX_NAME_LENGTH:], format_shape(volume.shape), spacing]
    if row.display_mapping.ranges:
        fields.append("range " + ", ".join(f"{low:.4g} to {high:.4g}" for low, high in row.display_mapping.ranges))
    if row.overlay_labels and not any(map(np.any, row.overlay_labels)):
        fields.append("none of the overlay's labels lies here")
    return "    ".join(filter(None, fields))


def _draw_label_outlines(panel: Image.Image, labels: Array) -> Image.Image:
    """Return `panel` with each labeled pixel colored that has a 4-neighbor with a different label."""
    padded_labels = np.pad(labels, 1, mode="edge")
    neighbors = (padded_labels[:-2, 1:-1], padded_labels[2:, 1:-1], padded_labels[1:-1, :-2], padded_labels[1:-1, 2:])
    palette_indices = compute_palette_indices(labels)
    is_outline = np.any([labels != neighbor for neighbor in neighbors], axis=0) & (palette_indices != 0)
    return Image.fromarray(np.where(is_outline[..., None], LABEL_PALETTE[palette_indices], np.asarray(panel)))


def _render_panel(row: PreviewRow, slice_index: int) -> Image.Image:
    """Render one slice of `row` to scale, with its overlay and orientation letters."""
    view = row.slices[slice_index].view
    plane_image = row.display_mapping.render_slice(row.planes[slice_index], view, row.volume)
    panel = view.compute_outline(row.volume).warp_image(plane_image, row.pixels_per_unit).convert("RGB")
    if row.overlay_labels:
        panel = _draw_label_outlines(panel, row.overlay_labels[slice_index])
    frame_size = (max(panel.width, _MIN_FRAME_SIZE), max(panel.height, _MIN_FRAME_SIZE))
    frame = Image.new("RGB", frame_size, _BACKGROUND_COLOR)
    frame.paste(panel, ((frame.width - panel.width) // 2, (frame.height - panel.height) // 2))
    draw_orientation_letters(frame, view)
    return frame


def render_row(row: PreviewRow, name: str) -> Image.Image:
    """Render the panels of `row` from left to right, below a caption that starts with `name`."""
    font = ImageFont.load_default(_FONT_SIZE)
    panels = [_render_panel(row, slice_index) for slice_index in range(len(row.slices))]
    panel_height = max(panel.height for panel in panels)
    image_size = (3 * (PANEL_SIZE + _MARGIN) + _MARGIN, panel_height + 2 * _LINE_HEIGHT + 2 * _MARGIN)
    image = Image.new("RGB", image_size, _BACKGROUND_COLOR)
    canvas = ImageDraw.Draw(image)
    canvas.text((_MARGIN, _MARGIN // 2), _format_caption(row, name), _TEXT_COLOR, font)
    panel_top = _MARGIN + _LINE_HEIGHT
    for column, (panel_slice, panel) in enumerate(zip(row.slices, panels, strict=True)):
        center_x = _MARGIN + column * (PANEL_SIZE + _MARGIN) + PANEL_SIZE // 2
        image.paste(panel, (center_x - panel.width // 2, panel_top + (panel_height - panel.height) // 2))
        canvas.text((center_x, panel_top + panel_height + 4), panel_slice.title, _TEXT_COLOR, font, anchor="mt")
    return image


def stack_images(images: list[Image.Image]) -> Image.Image:
    """Concatenate `images` vertically. The list is emptied, so that no image is in memory twice."""
    stacked_image = Image.new("RGB", (images[0].width, sum(image.height for image in images)), None)
    top = 0
    while images:
        image = images.pop(0)
        stacked_image.paste(image, (0, top))
        top += image.height
    return stacked_image


def _read_metadata(location: Location, options: InputOptions = _NO_INPUT_OPTIONS) -> MainInput:
    """Return the input at `location` after `options`. It is closed, so only its metadata is usable."""
    with open_source(location) as source:
        return MainInput.from_source(source, options)


class PreviewJob(NamedTuple):
    """The options of one preview image."""

    output: str
    overlay: str | None = None  # the path of a label map, or a template for each input's
    world_position: tuple[float, ...] = ()  # the world position that the slices pass through
    display_range: DisplayRange | None = None  # the display range
    memory_cap: int | None = None  # the memory cap in bytes
    selectors: tuple[AxisSelection, ...] = ()  # of each input, but not of the overlay
    is_radiological: bool = False  # the subject's left is on the right

    def write_image(self, inputs: Sequence[Location], force: bool) -> list[DisplayRange]:
        """Write the image, with one row for each of `inputs`. Return the display ranges used."""
        check_scheme(self.output)
        with add_error_context(self.output, "write it"):
            if not 1 <= len(inputs) <= _MAX_INPUT_COUNT:
                raise PoolError(f"a preview takes 1 to {_MAX_INPUT_COUNT} inputs, not {len(inputs)}")
        validate_output_file(self.output, force)
        settings = JobSettings(storage=StorageOptions(force=force))
        with ExitStack() as exit_stack:
            runner = JobRunner(
                settings, exit_stack, self.output, budget=ResourceBudget.from_memory_limit(self.memory_cap, 1)
            )
            reader = _RowReader(self, runner)
            row_images = []
            display_ranges: list[DisplayRange] = []
            for location, name in zip(inputs, shorten_names(inputs), strict=True):
                with add_error_context(str(location)):
                    row = reader.read_row(location)
                    row_images.append(render_row(row, name))
                display_ranges += row.display_mapping.ranges
            with add_error_context(self.output, "write it"):
                staged_output = runner.transaction.stage_output(self.output, StagedOutput)
                stack_images(row_images).save(staged_output.temporary_path, "PNG", compress_level=3)
                runner.commit()
        return display_ranges


class _RowReader:
    """Reads the voxels of each row of one preview."""

    def __init__(self, preview: PreviewJob, runner: JobRunner) -> None:
        self._preview = preview
        self._runner = runner
        self._input_options = InputOptions(select=preview.selectors)
        self._overlay_centers: dict[Location, Array | None] = {}  # inputs may share an overlay

    def read_row(self, location: Location) -> PreviewRow:
        """Read the slices through --at, or else through the foreground of the overlay or mask, or the center."""
        main_input = _read_metadata(location, self._input_options)
        volume = main_input.selected_volume
        if self._preview.is_radiological and volume.affine is None:
            raise PoolError(t"has no orientation, so its left and right are unknown; remove {Option('radiological')}")
        voxel = find_voxel_in_world(volume, self._preview.world_position) if self._preview.world_position else None
        if self._preview.overlay:
            overlay = parse_input_location(expand_template(self._preview.overlay, location))
            return self._read_row_with_overlay(location, main_input, voxel, overlay)
        if (
            not voxel
            and volume.is_label_map
            and (center := self._find_foreground_center(location, self._input_options)) is not None
        ):
            voxel = find_voxel(volume, center)
        return self._read_slices(location, main_input, voxel)

    def _read_row_with_overlay(
        self, location: Location, main_input: MainInput, voxel: list[int] | None, overlay: Location
    ) -> PreviewRow:
        transform = compute_overlay_transform(main_input, _read_metadata(overlay).selected_volume)
        if not voxel:
            if overlay not in self._overlay_centers:
                self._overlay_centers[overlay] = self._find_foreground_center(overlay)
            center = self._overlay_centers[overlay]
            if center is not None:
                position = np.linalg.solve(transform.matrix, np.array(pad_to_3d(center, 0)) - transform.offset)
                voxel = find_voxel(main_input.selected_volume, position)
        row = self._read_slices(location, main_input, voxel)
        return row._replace(overlay_labels=self._read_overlay_labels(row, overlay, transform))

    @contextmanager
    def _scan_input(self, location: Location, options: InputOptions = _NO_INPUT_OPTIONS) -> Iterator[Source]:
        """Open `location` for a single pass, since a compressed stream cannot seek backward."""
        budget = self._runner.budget
        with self._runner.scan_input(location, [make_write_access(self._preview.output, location)], options) as source:
            required_bytes = 2 * estimate_decoding_bytes(ReadProfile.from_source(source))
            if required_bytes > budget.max_buffer_bytes:
                raise InsufficientMemoryError("one stored chunk", required_bytes + budget.baseline_bytes)
            yield source

    def _find_foreground_center(self, location: Location, options: InputOptions = _NO_INPUT_OPTIONS) -> Array | None:
        with self._scan_input(location, options) as source:
            return find_foreground_center(source)

    def _read_slices(self, location: Location, main_input: MainInput, voxel: list[int] | None) -> PreviewRow:
        """Read the slices through `voxel`, which is given along the spatial axes.

        The default is the center: of the foreground for a mask without an overlay, and otherwise of the volume.
        """
        volume = main_input.selected_volume
        channel_axis = None if volume.is_label_map else volume.find_channel_axis()
        display_range = self._preview.display_range
        is_label_map = volume.is_label_map
        with self._scan_input(location, self._input_options) as source:
            if not is_label_map and not (voxel and display_range) and (detection := detect_segmentation(source)):
                is_label_map = detection.is_label_map
                if not self._preview.overlay:
                    voxel = voxel or detection.center_voxel
            slices = list_slices(main_input, voxel or get_center_voxel(volume), self._preview.is_radiological)
            planes = read_slices(source, volume, [panel_slice.fixed_indices for panel_slice in slices], channel_axis)
        if is_label_map and not display_range:
            return PreviewRow(volume, slices, planes, DisplayMapping())
        display_mapping = DisplayMapping.from_planes(planes, volume, channel_axis, display_range)
        return PreviewRow(volume, slices, planes, display_mapping)

    def _read_overlay_labels(self, row: PreviewRow, overlay: Location, transform: GridTransform) -> list[Array]:
        """Return, for each panel of `row`, the label of `overlay` at each pixel; 0 outside the overlay."""
        panel_indices = []
        inside_masks = []
        with self._scan_input(overlay) as source:
            for panel_slice in row.slices:
                positions, is_in_slice = panel_slice.compute_pixel_positions(row.volume, row.pixels_per_unit)
                voxels = np.floor(positions @ transform.matrix.T + transform.offset + 0.5)
                is_in_overlay = ((voxels >= 0) & (voxels < transform.base_shape)).all(axis=-1)
                inside_masks.append(is_in_slice & is_in_overlay)
                clipped_voxels = voxels.clip(0, np.subtract(transform.base_shape, 1)).astype(np.intp)
                indices_by_axis = dict(
                    zip(source.volume.spatial_axes, np.moveaxis(clipped_voxels, -1, 0), strict=False)
                )
                panel_indices.append([indices_by_axis.get(axis, 0) for axis in range(len(source.volume.shape))])
            panel_labels = read_points(source, panel_indices)
        return [np.where(is_inside, labels, 0) for labels, is_inside in zip(panel_labels, inside_masks, strict=True)]
