"""Resolves --orient: the permutation and flips that give the spatial axes of a volume the requested directions."""

from poolcli.errors import Option, PoolError
from poolcli.model.boxes import AxisMapping
from poolcli.model.volume import VolumeMetadata
from poolcli.model.world import get_orientation_code
from poolcli.options.parsing import WORLD_AXIS_CODES


def find_orientation_mapping(volume: VolumeMetadata, code: str) -> AxisMapping:
    """Return the mapping after which the spatial axes of `volume`, in array order, point toward the letters of `code`.

    Non-spatial axes keep their indices. A plane uses the letters of the two world axes that it spans.
    """
    option = Option("orient", code)
    if volume.affine is None:
        raise PoolError(
            t"has no orientation (no affine or direction cosines), which {option} needs; "
            t"omit it, or use a file whose header has one"
        )
    nearest_axes = volume.find_nearest_axes()
    if len(nearest_axes) < len(volume.spatial_axes):
        raise PoolError(
            t"has a singular affine, with the orientation {get_orientation_code(volume)}; "
            t"{option} needs a direction for each spatial axis; repair its header"
        )
    view_axes = list(range(len(volume.shape)))
    flipped_axes = []
    target_axes = iter(volume.spatial_axes)
    for letter in code:
        for world_axis, (axis, is_positive) in nearest_axes.items():
            if letter in WORLD_AXIS_CODES[world_axis]:
                view_axes[axis] = next(target_axes)
                if letter != WORLD_AXIS_CODES[world_axis][is_positive]:
                    flipped_axes.append(axis)
    return AxisMapping(tuple(view_axes), len(view_axes), tuple(sorted(flipped_axes)))


def transfer_orientation_mapping(mapping: AxisMapping, image: VolumeMetadata, labels: VolumeMetadata) -> AxisMapping:
    """Return `mapping`, which reorients `image`, for the spatial axes of `labels` that have the same names."""
    image_names = [image.format_axis(axis) for axis in image.spatial_axes]
    label_names = [labels.format_axis(axis) for axis in labels.spatial_axes]
    if sorted(image_names) != sorted(label_names):
        raise PoolError(
            t"has the spatial axes {','.join(label_names)}, and its image has {','.join(image_names)}; "
            t"{Option('orient')} needs the same in both; write the image to another format"
        )
    view_axes = list(range(len(labels.shape)))
    flipped_axes = []
    for label_axis, name in zip(labels.spatial_axes, label_names, strict=True):
        image_axis = image.spatial_axes[image_names.index(name)]
        view_axes[label_axis] = labels.spatial_axes[image.spatial_axes.index(mapping.view_axes[image_axis])]
        if image_axis in mapping.flipped_axes:
            flipped_axes.append(label_axis)
    return AxisMapping(tuple(view_axes), len(view_axes), tuple(flipped_axes))
