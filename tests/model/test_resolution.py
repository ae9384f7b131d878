"""Resolution of window options against metadata, without reading voxels."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest

from poolcli.errors import PoolError
from poolcli.kernels import state_specs
from poolcli.model.resolution import resolve_geometry
from poolcli.model.values import ReductionSpec, make_reduction_spec
from poolcli.model.volume import Axis, VolumeMetadata
from poolcli.options import parsing, reducers
from poolcli.options.records import parse_values, parse_window
from tests.support import cases


def make_metadata(shape, spacing=None, unit="mm"):
    return replace(VolumeMetadata.from_shape(shape, np.dtype("u1")), axes=(Axis(None, spacing, unit),) * len(shape))


@pytest.mark.parametrize(
    ("length", "spacing", "voxel_size", "expected_count", "expected_scale"),
    [
        (512, 0.683594, 2, 175, 512 / 175),
        (512, 0.683593, 2, 175, 512 / 175),
        (512, 0.6837, 2, 176, 2 / 0.6837),
        (1001, 1, 1000, 2, 1000),
    ],
)
def test_voxel_size_with_rounded_spacing_adds_no_slice(length, spacing, voxel_size, expected_count, expected_scale):
    (windows,) = resolve_geometry(make_metadata([length], spacing), parse_window({"voxel_size": voxel_size})).windows
    assert windows.window_count == expected_count
    assert windows.scale == pytest.approx(expected_scale, 1e-8)


@pytest.mark.parametrize(
    ("kernel", "expected_size"), [("0.4mm", 1), ("1.9mm", 1), ("2mm", 3), ("5.9mm", 5), ("6mm", 7)]
)
def test_sliding_kernel_in_millimeters_keeps_the_grid(kernel, expected_size):
    options = parse_window({"kernel": kernel, "stride": 1, "padding": "same"})
    (windows,) = resolve_geometry(make_metadata([20], 1), options).windows
    assert windows.kernel_size == expected_size
    assert windows.shift == 0
    assert windows.window_count == 20


@pytest.mark.parametrize(
    ("shape", "options", "expected_suggestions"),
    [
        ((16, 16, 3), {"kernel": 2}, "--axes 0,1 .* --axes 0,1,2"),
        ((16, 16, 4), {"kernel": (2, 2)}, "--axes 0,1 .* --axes 1,2"),
        ((5, 16, 16, 2), {"global_": True}, "--axes 0,1,2 .* --axes 1,2,3"),
        ((5, 16, 16, 2), {"kernel": (2, 2, 2)}, "--axes 0,1,2 .* --axes 1,2,3"),
    ],
)
def test_ambiguous_last_axis_pooled_by_default_is_rejected(shape, options, expected_suggestions):
    with pytest.raises(PoolError, match=expected_suggestions):
        resolve_geometry(make_metadata(shape), parse_window(options))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((16, 16, 3), {"kernel": (2, 2, 2)}),
        ((16, 16, 3), {"kernel": 2, "axes": (0, 1, 2)}),
        ((16, 15, 3), {"kernel": 2}),
        ((16, 16, 5), {"kernel": 2}),
    ],
)
def test_last_axis_that_is_explicit_or_unambiguous_is_pooled(shape, options):
    assert resolve_geometry(make_metadata(shape), parse_window(options)).output_shape[-1] == shape[-1] // 2


def test_voxel_size_without_unit_larger_than_volume_is_rejected():
    metadata = make_metadata((16, 16, 4000), 0.25, "um")
    assert resolve_geometry(metadata, parse_window({"voxel_size": 0.5})).output_shape == (1, 1, 2)
    assert resolve_geometry(metadata, parse_window({"voxel_size": "2mm"})).output_shape == (1, 1, 1)
    with pytest.raises(PoolError, match="--voxel-size 2um"):
        resolve_geometry(metadata, parse_window({"voxel_size": 2}))


@pytest.mark.parametrize(
    ("text", "expected_mm"),
    [("4x4x40NM", [4e-6, 4e-6, 4e-5]), ("2,5A", [2e-7, 5e-7]), ("1um,2", [1e-3, 2]), ("3µM", [3e-3]), ("1e-3", [1e-3])],
)
def test_length_unit_in_any_letter_case_is_parsed(text, expected_mm):
    assert [length.millimeters for length in parsing.parse_lengths(text)] == pytest.approx(expected_mm)


def test_sum_with_size_is_rejected_only_if_windows_overlap():
    metadata = make_metadata([12])

    def make_sum_spec(size) -> ReductionSpec:
        return make_reduction_spec(
            metadata, resolve_geometry(metadata, parse_window({"size": size})), parse_values({"reducer": "sum"})
        )

    assert make_sum_spec(4).output_dtype == "u4"
    for size in (5, 24):
        with pytest.raises(PoolError, match="--shape"):
            make_sum_spec(size)


def test_reducer_table_matches_kernels_type_aliases_and_test_cases():
    def collect_names(table):
        return {name for row in table.values() for name in (row.name, *row.aliases)}

    assert set(reducers.REDUCERS) == set(state_specs.STATE_BUILDERS)
    assert set(reducers.REDUCERS) == set(cases.REDUCERS)
    assert collect_names(reducers.REDUCERS) == set(get_args(reducers.ReducerName.__value__))
    assert collect_names(reducers.PYRAMID_REDUCERS) == set(get_args(reducers.PyramidReducerName.__value__))
