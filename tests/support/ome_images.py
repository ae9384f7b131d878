"""Writes OME-Zarr images with zarr-python, and reads their metadata."""

import numpy as np
import zarr

from poolcli.formats.locations import parse_input_location
from poolcli.formats.registry import open_source
from poolcli.model.volume import VolumeMetadata
from tests.support import files


def make_axes(names, unit="micrometer"):
    other_axes = {"t": {"name": "t", "type": "time", "unit": "second"}, "c": {"name": "c", "type": "channel"}}
    return [other_axes.get(name, {"name": name, "type": "space", "unit": unit}) for name in names]


def make_dataset(path, scale, translation=None):
    steps = [{"type": "scale", "scale": list(map(float, scale))}]
    if translation is not None:
        steps.append({"type": "translation", "translation": list(map(float, translation))})
    return {"path": path, "coordinateTransformations": steps}


def save_image(path, levels, zarr_format=3, dimension_names=None, omero=None, **fields):
    """Save the arrays `levels`. `fields` override those of the multiscale; scales default to the shape ratios."""
    full_shape = np.array(levels[0].shape)
    multiscale = {
        "axes": make_axes("tczyx"[-len(full_shape) :]),
        "datasets": [make_dataset(str(index), full_shape / level.shape) for index, level in enumerate(levels)],
        **({"version": "0.4"} if zarr_format == 2 else {}),
        **fields,
    }
    metadata = {"multiscales": [multiscale]} | ({"omero": omero} if omero else {})
    attributes = metadata if zarr_format == 2 else {"ome": {"version": "0.5", **metadata}}
    group = zarr.create_group(path, zarr_format=zarr_format, attributes=attributes)
    for dataset, level in zip(multiscale["datasets"], levels, strict=True):
        group.create_array(dataset["path"], data=level, dimension_names=dimension_names)
    return group


def connect_systems(input_name, output_name, transform):
    return transform | {"input": {"name": input_name}, "output": {"name": output_name}}


def save_image_with_systems(path, values, transforms=(), axes=None, scale=(2, 0.5, 0.25)):
    """Save an image of version 0.6 whose intrinsic system is `physical`, and which has every system of `transforms`.

    `axes` has the axes of systems by name; the default is z, y, x in mm.
    """
    names = ["physical", *(transform[end]["name"] for transform in transforms for end in ("input", "output"))]
    steps = make_dataset("0", scale, range(1, values.ndim + 1))["coordinateTransformations"]
    sequence = {"type": "sequence", "input": {"path": "0"}, "output": {"name": "physical"}, "transformations": steps}
    systems = [
        {"name": name, "axes": (axes or {}).get(name, make_axes("zyx", "millimeter"))} for name in dict.fromkeys(names)
    ]
    multiscale = {"coordinateSystems": systems, "datasets": [{"path": "0", "coordinateTransformations": [sequence]}]}
    if transforms:
        multiscale["coordinateTransformations"] = list(transforms)
    group = zarr.create_group(path, attributes={"ome": {"version": "0.6", "multiscales": [multiscale]}})
    group.create_array("0", data=values, dimension_names=[axis["name"] for axis in systems[0]["axes"]])
    return group


def read_ome(path):
    attributes = zarr.open_group(path, mode="r").attrs
    return attributes.get("ome", attributes)


def read_levels(path):
    """Return the arrays of an image, through its consolidated metadata if it has any."""
    group = zarr.open_group(path, mode="r")
    return [group[dataset["path"]][...] for dataset in read_ome(path)["multiscales"][0]["datasets"]]


def get_transforms(path):
    """Return the values of each level's transformations."""
    datasets = read_ome(path)["multiscales"][0]["datasets"]
    return [[step[step["type"]] for step in dataset["coordinateTransformations"]] for dataset in datasets]


def read_volume(path) -> VolumeMetadata:
    with open_source(parse_input_location(path)) as source:
        return source.volume


def write_two_level_image(group, version="0.4", transform=None, **attributes):
    """Write an OME-Zarr image of shape 4x6x8, with two levels, into `group`."""
    values = files.make_noise((4, 6, 8))
    group.create_array("0", data=values)
    group.create_array("1", data=values[::2])
    transforms = [transform or {"type": "scale", "scale": [1, 1, 1]}]
    levels = [{"path": path, "coordinateTransformations": transforms} for path in "01"]
    group.attrs.update({"multiscales": [{"version": version, "axes": list("zyx"), "datasets": levels}], **attributes})
