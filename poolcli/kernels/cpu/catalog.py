"""Lists the kernels to prebuild, by collecting those that a representative set of jobs needs.

A new reducer is included through its entry in REDUCERS.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from poolcli.kernels import abi, state_specs
from poolcli.kernels.cpu import direct
from poolcli.kernels.cpu.interpreter import bytecode, general_specs
from poolcli.kernels.cpu.pipeline import CallBounds, KernelPipeline
from poolcli.model.boxes import AxisOrder
from poolcli.model.geometry import Geometry, Sphere, SphereGeometry, WindowGeometry
from poolcli.model.values import UNSCALED, LabelFilter, ReductionSpec, get_float_dtype
from poolcli.model.volume import Scaling
from poolcli.model.windows import AxisWindows
from poolcli.options.reducers import REDUCERS, Reducer

_DTYPES = [np.dtype(code) for code in ("?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8")]
_SCAN_DTYPES = [np.dtype(code) for code in ("u1", "u2", "i2", "f4")]
_COMMON_KERNELS_AND_STRIDES = ((3, 3), (4, 4), (5, 5), (8, 8), (3, 2), (3, 1), (5, 1), (7, 1))
_SAMPLE_AXIS_LENGTH = 240  # a multiple of each of those kernels that is not sliding
_UNSIGNED_TYPES = ("u8", "u16", "u32", "u64")
_INDEX_TYPES = ("i32", "i64")
_SAMPLE_SCALING = Scaling(2.0, 1.0)
# For each reducer option, the values of ReductionSpec fields that lead to different kernels.
_FIELDS_BY_OPTION: dict[str, list[dict[str, Any]]] = {
    "indices": [{"index_format": "flat"}],
    "count_include_pad": [{"count_include_pad": True}],
    "labels": [{"label_filter": LabelFilter((1, 2), is_inclusive)} for is_inclusive in (True, False)],
    "divisor": [{"divisor": 3}],
    "power": [{"power": power} for power in (1.0, 1.5, 3.0, 100.0, 2000.0)],
}


def _list_sample_geometries() -> list[Geometry]:
    """Return plain, padded and weighted windows on one axis, of the sizes at which a state's type changes."""
    tap_counts = (1, 2, 8, 2**10, 2**20, 2**30, 2**38)
    plain = [AxisWindows.make_nonoverlapping(2 * tap_count, tap_count) for tap_count in tap_counts]
    padded = [AxisWindows.make_fixed(9, 3, 1, (1, 1)), AxisWindows.make_fixed(9, 2, 1, (3, 3), dilation=5)]
    weighted = [
        AxisWindows(input_length=4, window_count=2, step=unit + 1, span=unit + 1, denominator=unit, is_weighted=True)
        for unit in (2, 2**10, 2**20, 2**36, 2**52)
    ]
    return [WindowGeometry((windows,), (0,)) for windows in (*plain, *padded, *weighted)]


def _iter_sample_reductions(
    reducer: Reducer, source_dtype: np.dtype[np.generic], has_all_targets: bool
) -> Iterator[ReductionSpec]:
    """Yield `reducer` on `source_dtype` with each option, for all target types or only the default ones."""
    default_dtypes = dict.fromkeys([source_dtype, get_float_dtype(source_dtype), np.dtype("i8")])
    target_dtypes = _DTYPES if has_all_targets else default_dtypes
    field_sets: list[dict[str, Any]] = [{}]
    for option in reducer.options:
        field_sets += _FIELDS_BY_OPTION.get(option, [])
    ignored_sets = [(), (0, np.nan) if source_dtype.kind == "f" else (0,)]
    scalings = (UNSCALED, _SAMPLE_SCALING)
    for target_dtype, fields, ignored, scaling in product(target_dtypes, field_sets, ignored_sets, scalings):
        reduction = ReductionSpec(
            reducer, source_dtype, target_dtype, ignored, is_masked=bool(ignored), scaling=scaling
        )
        reduction = reduction._replace(**fields)
        if not reduction.needs_label_prefilter:
            yield reduction


def _iter_sample_states() -> Iterator[state_specs.StateSpec]:
    """Yield the general-tier state of every sample job, and its fallback state if it has one."""
    for reducer, source_dtype, geometry in product(REDUCERS.values(), _DTYPES, _list_sample_geometries()):
        if geometry.is_weighted and not reducer.supports_partial_voxels:
            continue
        gathers_taps = not reducer.has_mergeable_state
        if gathers_taps and geometry.max_tap_count > abi.MAX_GATHERED_TAPS:
            continue
        for reduction in _iter_sample_reductions(
            reducer, source_dtype, has_all_targets=geometry.max_tap_count in (2, 2**20)
        ):
            for index_type in _INDEX_TYPES if reduction.index_format else ("",):
                state = state_specs.build_state_spec(reduction, geometry, index_type)
                yield general_specs.widen_mode_weights(state)
                if state.fallback:
                    yield general_specs.widen_mode_weights(state.fallback)


def _collect_standalone_specs() -> set[abi.KernelSpec]:
    """Return the kernels that Python calls directly, which do not depend on a state."""
    specs: set[abi.KernelSpec] = {
        abi.DRIVER,
        abi.SlidingHistogramSpec(is_mode=True),
        abi.SlidingHistogramSpec(is_mode=False),
        abi.DistributeSpec(),
    }
    for value_type in _UNSIGNED_TYPES:
        specs |= {abi.CountSpec(value_type), abi.VoteSpec(value_type)}
        specs |= {abi.SampleSpec(value_type, method) for method in ("row_copy", "nearest", "label")}
    for value_type in ("f32", "f64"):
        specs |= {abi.SampleSpec(value_type, method) for method in ("linear", "cubic", "area")}
        specs |= {abi.FilterSpec(value_type, is_along_rows) for is_along_rows in (False, True)}
    for value_type in map(abi.get_element_type, _DTYPES):
        specs |= {abi.SummarizeSpec(value_type), abi.SummaryMergeSpec(abi.get_extremum_type(value_type))}
    for value_type, index_type in product(_UNSIGNED_TYPES, _INDEX_TYPES):
        specs.add(general_specs.generalize_scatter(abi.ScatterSpec(value_type, index_type, indexed=(), dilated=True)))
    return specs


def collect_general_specs() -> set[abi.KernelSpec]:
    """Return the general kernels, which together run every job."""
    components: set[state_specs.StateComponent] = set()
    finalizers: set[abi.FinalizerSpec] = set()
    for state in _iter_sample_states():
        components.update(state.components)
        finalizers.add(state.finalizer)
    specs = _collect_standalone_specs()
    for map_spec, gathers_taps in components:
        specs.update(general_specs.list_general_passes(map_spec, gathers_taps))
        compared_values = [bytes([byte]) * abi.get_byte_size(map_spec.source) for byte in range(3)]
        specs.update(bytecode.record_value_map(map_spec, {}, compared_values).specs)
        if not gathers_taps:
            specs.update(bytecode.record_value_map(state_specs.strip_value_map(map_spec), {}, []).specs)
            finalizers.add(state_specs.make_merging_finalizer(map_spec))
    bytecode_finalizers: set[abi.FinalizerSpec] = set()
    for finalizer, tap_count in product(finalizers, (1, *general_specs.COMMON_TAP_COUNTS, abi.MAX_GATHERED_TAPS)):
        bytecode_finalizer, selection_spec = general_specs.split_finalizer(finalizer, tap_count)
        bytecode_finalizers.add(bytecode_finalizer)
        if selection_spec:
            specs.add(selection_spec)
    for finalizer in bytecode_finalizers:
        specs.update(bytecode.record_finalizer(finalizer, {}).specs)
    return specs


def _iter_halving_reductions() -> Iterator[ReductionSpec]:
    """Yield the reductions with which scans and label maps are usually halved. `min` uses the kernels of `max`."""
    for dtype in map(np.dtype, ("u1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")):
        yield ReductionSpec(REDUCERS["max"], dtype, dtype)
        yield ReductionSpec(REDUCERS["avg"], dtype, get_float_dtype(dtype))
        if dtype.itemsize <= 2:
            yield ReductionSpec(REDUCERS["avg"], dtype, dtype)
        if dtype.kind != "f":
            yield ReductionSpec(REDUCERS["mode"], dtype, dtype)


def _iter_common_jobs() -> Iterator[tuple[ReductionSpec, AxisWindows]]:
    """Yield the reductions that most first runs use, each with its windows along every pooled axis."""

    def make_windows(kernel: int, stride: int) -> AxisWindows:
        padding = (0, 0) if kernel == stride else None
        return AxisWindows.make_fixed(_SAMPLE_AXIS_LENGTH, kernel, stride, padding)

    halved = make_windows(2, 2)
    yield from ((reduction, halved) for reduction in _iter_halving_reductions())
    for dtype in _SCAN_DTYPES:
        float_dtype = get_float_dtype(dtype)
        maximum = ReductionSpec(REDUCERS["max"], dtype, dtype)
        mean = ReductionSpec(REDUCERS["avg"], dtype, float_dtype)
        for reduction, (kernel, stride) in product((maximum, mean), _COMMON_KERNELS_AND_STRIDES):
            yield reduction, make_windows(kernel, stride)
        for kernel, stride in ((2, 2), (3, 2)):
            yield maximum._replace(index_format="flat"), make_windows(kernel, stride)
        for kernel in (2, 3):
            yield ReductionSpec(REDUCERS["median"], dtype, float_dtype), make_windows(kernel, kernel)
        yield ReductionSpec(REDUCERS["std"], dtype, float_dtype, ddof=1), halved


def _list_tuned_specs(reduction: ReductionSpec, geometry: Geometry, order: AxisOrder) -> list[abi.KernelSpec]:
    """Return the tuned kernels of a job, for the registers of the prebuilt ones."""
    bounds = CallBounds.from_geometry(geometry, order)
    state = state_specs.build_state_spec(reduction, geometry, "i64" if reduction.index_format else "")
    if direct.supports_direct_kernel(state, bounds, geometry.pooled_axes):
        return [direct.make_direct_spec(state, bounds, direct.PREBUILT_VECTOR_BYTES)]
    return KernelPipeline(
        state, reduction, bounds, geometry.pooled_axes, is_general=False, vector_bytes=direct.PREBUILT_VECTOR_BYTES
    ).list_specs()


def collect_tuned_specs() -> set[abi.KernelSpec]:
    """Return the tuned kernels of the common jobs, on a volume or its slices, in either storage order."""
    unchanged = AxisWindows.make_identity(_SAMPLE_AXIS_LENGTH)
    c_order = (0, 1, 2)
    fortran_order = (2, 1, 0)
    specs: set[abi.KernelSpec] = set()
    for reduction, windows in _iter_common_jobs():
        volume_geometry = WindowGeometry((windows, windows, windows), (0, 1, 2))
        for geometry, order in (
            (volume_geometry, c_order),
            (volume_geometry, fortran_order),
            (WindowGeometry((unchanged, windows, windows), (1, 2)), c_order),
            (WindowGeometry((windows, windows, unchanged), (0, 1)), fortran_order),
        ):
            specs.update(_list_tuned_specs(reduction, geometry, order))
    sphere = Sphere.from_radius((_SAMPLE_AXIS_LENGTH,) * 3, c_order, np.eye(3), radius=1)
    sphere_geometry = SphereGeometry((AxisWindows.make_fixed(_SAMPLE_AXIS_LENGTH, 3, 1, None),) * 3, c_order, sphere)
    for dtype in _SCAN_DTYPES:
        for name, output_dtype in (("max", dtype), ("avg", get_float_dtype(dtype))):
            specs.update(
                _list_tuned_specs(ReductionSpec(REDUCERS[name], dtype, output_dtype), sphere_geometry, c_order)
            )
    return specs
