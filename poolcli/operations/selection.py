"""Selects the operation for a reduction and a geometry. The modules that few jobs need are imported on use."""

from functools import partial

import numpy as np

from poolcli.errors import PoolError
from poolcli.kernels import abi
from poolcli.kernels.cpu.pipeline import CallBounds
from poolcli.model.boxes import Array, DType
from poolcli.model.geometry import Geometry, SphereGeometry, WindowGeometry
from poolcli.model.values import UNSCALED, ReductionSpec, compute_valid_mask
from poolcli.operations.base import LabelLimit, Operation, OperationSelector
from poolcli.operations.separable import INDEX_TYPE, SeparableReducer, StateAccumulator
from poolcli.options.reducers import REDUCERS

_NO_LABEL_LIMIT = LabelLimit()


def select_operation(
    reduction: ReductionSpec,
    bounds: CallBounds,
    has_partial_windows: bool = False,
    index_type: DType = INDEX_TYPE,
    is_sparse: bool = False,
    label_limit: LabelLimit = _NO_LABEL_LIMIT,
    may_slide: bool = True,
) -> Operation:
    """Return the operation that applies `reduction` over the geometry of `bounds`.

    Args:
        reduction: The reducer, and the rules for its values.
        bounds: The geometry, the storage order, and the largest boxes of one call.
        has_partial_windows: Whether a window may be split among several steps.
        index_type: The type of the index map, if `reduction` has one.
        is_sparse: Whether a step may carry a constant in place of voxels.
        label_limit: The number of distinct values that a mode may count.
        may_slide: Whether a sliding histogram is allowed. It needs more memory than one window does.
    """
    geometry = bounds.geometry
    select_inner = partial(select_operation, label_limit=label_limit)
    if isinstance(geometry, SphereGeometry):
        return _select_sphere_operation(reduction, bounds, geometry, index_type, select_inner, may_slide)
    if not geometry.is_axis_aligned:
        return _select_resampling_operation(reduction, bounds, select_inner)
    if not geometry.is_separable:
        return _select_filter_operation(reduction, bounds)
    assert isinstance(geometry, WindowGeometry), f"no operation for {type(geometry).__name__}"
    if reduction.reducer.is_categorical and geometry.tie_order:
        from poolcli.operations.wrappers import ReorientedOperation, reorient_bounds

        inner_bounds = reorient_bounds(bounds, geometry.tie_order)
        inner = select_operation(
            reduction, inner_bounds, has_partial_windows, index_type, is_sparse, label_limit, may_slide
        )
        return ReorientedOperation(inner, bounds, geometry.tie_order, reduction.input_dtype.itemsize)
    operation = _select_separable_operation(reduction, bounds, has_partial_windows, index_type, label_limit, may_slide)
    if is_sparse and operation.as_mergeable() is not operation:
        from poolcli.operations.wrappers import SparseInputAdapter

        return SparseInputAdapter(operation, _make_constant_accumulator(reduction, bounds, index_type))
    return operation


def _select_separable_operation(
    reduction: ReductionSpec,
    bounds: CallBounds,
    has_partial_windows: bool,
    index_type: DType,
    label_limit: LabelLimit,
    may_slide: bool,
) -> Operation:
    """Return the operation for a `WindowGeometry`."""
    algorithm = reduction.reducer.large_window_algorithm
    if algorithm == "states":
        if has_partial_windows:
            return StateAccumulator(reduction, bounds, index_type)
        return SeparableReducer(reduction, bounds, index_type)

    is_mode = algorithm == "counting"
    if is_mode and not has_partial_windows and bounds.geometry.is_weighted:
        from poolcli.operations.labels import LabelVote, should_vote

        if should_vote(reduction, bounds):
            return LabelVote(reduction, bounds)

    from poolcli.operations import rank

    is_large = _exceeds_kernel_taps(bounds.geometry)
    is_sliding = may_slide and rank.should_slide(bounds, reduction.input_dtype, is_mode)
    if is_mode and (has_partial_windows or (is_large and not is_sliding)):
        return rank.CountingModeReducer(reduction, bounds, label_limit.validate_count)
    if is_sliding:
        return rank.SlidingHistogramReducer(reduction, bounds, is_mode)
    if is_large:
        return rank.SortingReducer(reduction, bounds)
    return SeparableReducer(reduction, bounds)


def _select_sphere_operation(
    reduction: ReductionSpec,
    bounds: CallBounds,
    geometry: SphereGeometry,
    index_type: DType,
    select_inner: OperationSelector,
    may_slide: bool,
) -> Operation:
    """Return the operation for a `SphereGeometry`."""
    from poolcli.operations import sphere

    general: Operation
    algorithm = reduction.reducer.large_window_algorithm
    if algorithm == "states":
        general = sphere.SphereStateReducer(reduction, bounds, geometry.sphere, index_type)
    else:
        from poolcli.operations import rank

        is_mode = algorithm == "counting"
        if may_slide and rank.should_slide(bounds, reduction.input_dtype, is_mode):
            general = rank.SlidingHistogramReducer(reduction, bounds, is_mode)
        else:
            general = sphere.SphereRankReducer(reduction, bounds, geometry.sphere, select_inner)
    return sphere.add_direct_kernel(general, reduction, bounds)


def _select_filter_operation(reduction: ReductionSpec, bounds: CallBounds) -> Operation:
    """Return the operation for a `FilterGeometry`."""
    from poolcli.model.filters import FilterGeometry
    from poolcli.operations.filters import FilterOperation, NearestOperation

    geometry = bounds.geometry
    assert isinstance(geometry, FilterGeometry), f"no operation for {type(geometry).__name__}"
    return (NearestOperation if geometry.method == "nearest" else FilterOperation)(reduction, bounds, geometry)


def _select_resampling_operation(
    reduction: ReductionSpec, bounds: CallBounds, select_inner: OperationSelector
) -> Operation:
    """Return the operation for a geometry that is not axis-aligned."""
    from poolcli.model.interpolation import InterpolationGeometry
    from poolcli.model.oblique import ObliqueGeometry

    geometry = bounds.geometry
    if isinstance(geometry, InterpolationGeometry):
        from poolcli.operations.interpolation import SelectingInterpolation, WeightedInterpolation

        is_selecting = geometry.method in ("nearest", "label")
        return (SelectingInterpolation if is_selecting else WeightedInterpolation)(reduction, bounds, geometry)

    from poolcli.operations import oblique

    assert isinstance(geometry, ObliqueGeometry), f"no operation for {type(geometry).__name__}"
    sampling = geometry.sampling
    if sampling.subvoxels:
        return oblique.ObliqueSum(reduction, bounds, sampling.axes, sampling.subvoxels)
    return oblique.ObliqueReducer(reduction, bounds, sampling, select_inner)


def _exceeds_kernel_taps(geometry: Geometry) -> bool:
    """Return whether a window is too large for the kernels that gather all of its taps at once."""
    return bool(geometry.max_tap_count > abi.MAX_GATHERED_TAPS)


def get_partial_state_bytes(reduction: ReductionSpec, bounds: CallBounds) -> int:
    """Return the state size of one window that is split among steps, or 0 if windows cannot be split."""
    if not bounds.geometry.is_separable:
        return 0
    algorithm = reduction.reducer.large_window_algorithm
    if algorithm == "states":
        return StateAccumulator.get_state_bytes(reduction, bounds)
    if algorithm == "counting" and _exceeds_kernel_taps(bounds.geometry):
        from poolcli.operations.rank import MODE_STATE_BYTES

        return MODE_STATE_BYTES
    return 0


def _make_constant_accumulator(reduction: ReductionSpec, bounds: CallBounds, index_type: DType) -> StateAccumulator:
    """Return the accumulator for constant windows. Their median and mode equal their maximum."""
    if reduction.reducer.large_window_algorithm != "states":
        reduction = reduction._replace(reducer=REDUCERS["max"])
    return StateAccumulator(reduction, bounds, index_type)


def is_constant_step_exact(
    reduction: ReductionSpec, bounds: CallBounds, value: Array, index_type: DType = INDEX_TYPE
) -> bool:
    """Return whether a step that carries the constant `value` gives the same bits as reading its voxels."""
    if reduction.reducer.large_window_algorithm != "states" and value == 0 and np.signbit(value):
        return False  # the maximum is negative zero, but the median and the mode are not
    accumulator = _make_constant_accumulator(reduction, bounds, index_type)
    accumulator.load_kernels()
    return accumulator.is_constant_exact(value)


def compute_background(
    reduction: ReductionSpec, bounds: CallBounds, value: Array, index_type: DType = INDEX_TYPE
) -> list[Array] | None:
    """Return the scalar results of a window that contains only `value`, or None if they differ between windows."""
    geometry = bounds.geometry
    if compute_valid_mask(value, reduction.ignored_values) and _depends_on_window_position(reduction, geometry, value):
        return None
    first_output = (range(1),) * len(geometry.windows)
    accumulator = _make_constant_accumulator(reduction, bounds, index_type)
    try:
        state = accumulator.accumulate_constant(value, geometry.get_input_box(first_output), first_output)
        results = accumulator.finalize_state(state, first_output, first_output)
    except PoolError:  # out of the output type's range, which is an error only if such a window exists
        return None
    return [result.reshape(()) for result in results]


def _depends_on_window_position(reduction: ReductionSpec, geometry: Geometry, value: Array) -> bool:
    """Return whether windows that contain only `value`, which is not ignored, may differ in their results."""
    if reduction.index_format or any(axis_windows.may_be_empty for axis_windows in geometry.windows):
        return True
    reducer = reduction.reducer
    is_scaled_in_float64 = (
        reduction.scaling != UNSCALED and reducer.result_kind != "selected" and reduction.output_dtype == "f8"
    )
    preserves_value = reducer.preserves_units and not (reduction.count_include_pad or reduction.divisor)
    is_zero = value == 0 and reduction.scaling.intercept == 0 and not reduction.ddof
    return not (geometry.has_only_full_windows or is_zero or (preserves_value and not is_scaled_in_float64))
