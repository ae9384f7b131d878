"""Aligns the label map of a table with its input, and names its regions."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from poolcli.formats.base import Source
from poolcli.jobs.inputs import AlignedInput, MainInput
from poolcli.model.volume import VolumeMetadata


class RegionNames(NamedTuple):
    """The names of the regions of a label map. Overlapping segments are in different layers."""

    layers: Sequence[Mapping[int, str]] = ()  # the name of each label, for each layer; empty if there are no names
    layer_axis: int | None = None  # the axis of the aligned label map that indexes `layers`, if there are several

    def get_name(self, label: int, layer: int) -> str:
        """Return the name of `label` in `layer`, or "" if it has none."""
        return self.layers[layer].get(label, "") if self.layers else ""


def _get_layer_axis(segmentation: VolumeMetadata) -> int:
    return next(axis for axis in range(len(segmentation.shape)) if axis not in segmentation.spatial_axes)


def _has_layers(volume: VolumeMetadata, layer_count: int) -> bool:
    """Return whether `volume` has `layer_count` layers. A step's result keeps the names of layers that it lacks."""
    axis_lengths = [length for axis, length in enumerate(volume.shape) if axis not in volume.spatial_axes]
    return len(volume.layer_names) == layer_count and axis_lengths[:1] == [layer_count]


def align_label_map(
    main_input: MainInput, labels: Source, label_names: Mapping[int, str] | None
) -> tuple[AlignedInput, RegionNames]:
    """Map `labels` onto the axes of `main_input`, and return it with its names, for which `label_names` has priority.

    The layers of overlapping segments become an additional last axis, unless `main_input` has those layers too.
    """
    volume = labels.volume
    layers = [{**names, **(label_names or {})} for names in volume.layer_names or [volume.label_names]]
    if not volume.layer_names:
        return main_input.align_input(labels), RegionNames(layers if layers[0] else ())
    if main_input.original_volume.layer_names:
        main_input = main_input.find_equivalent_chain_input() or main_input
    original_volume = main_input.original_volume
    if not _has_layers(original_volume, len(layers)):
        aligned = main_input.align_input(labels, extra_axis=_get_layer_axis(volume))
        return aligned, RegionNames(layers, layer_axis=len(main_input.source.volume.shape))
    if main_input.selection:
        layers = [layers[index] for index in main_input.selection.box[_get_layer_axis(original_volume)]]
    layer_axis = _get_layer_axis(main_input.source.volume) if len(layers) > 1 else None
    return main_input.align_input(labels), RegionNames(layers, layer_axis)
