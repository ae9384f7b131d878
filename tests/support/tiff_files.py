"""What the tests of TIFF, OME-TIFF and TIFF series share."""

import re

import numpy as np
import pytest

import poolcli
from poolcli.formats.locations import parse_input_location
from poolcli.formats.registry import open_source
from poolcli.model.volume import VolumeMetadata
from tests.support import files

STACK = files.make_noise((5, 2, 40, 50), "u2")


def read_metadata(path) -> VolumeMetadata:
    with open_source(parse_input_location(path)) as source:
        return source.volume


def read_first_plane(path):
    """Return at most 64 x 64 voxels of the first plane, without the planner."""
    with open_source(parse_input_location(path)) as source:
        shape = source.volume.shape
        box_shape = [1] * (len(shape) - 2) + [min(length, 64) for length in shape[-2:]]
        values = np.empty(box_shape, source.volume.dtype)
        source.read_box(tuple(map(range, box_shape)), values)
        return values


def assert_rejected(path, *expected_texts):
    """Assert that converting `path` fails with a message that has `expected_texts` in order."""
    with pytest.raises(poolcli.PoolError, match=".*".join(map(re.escape, expected_texts))):
        poolcli.convert_file(path, "rejected.npy")
