"""The operations of `calc`: its value for each voxel, and the summaries for its whole-volume functions."""

from collections.abc import Mapping, Sequence
from copy import copy
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np

from poolcli.kernels.cpu.pipeline import CallBounds
from poolcli.model.boxes import Array, Box, DType, allocate_array, get_box_shape
from poolcli.model.values import compute_valid_mask
from poolcli.operations.base import Operation
from poolcli.operations.expression import ExpressionEvaluator
from poolcli.options.expression import Aggregate

type AggregateValues = dict[Aggregate, int | float]  # a job adds those of each level before it computes the next

_VALIDITY_BYTES_PER_VOXEL = 3  # the result, and the temporary arrays of one input


class CalcInputs(NamedTuple):
    """The meaning of an operation's input arrays: the variables, and then the mask if `is_masked`."""

    array_indices: Mapping[str, int]  # by variable name
    excluded_values: Sequence[Sequence[float]]  # for each array but the mask, the stored values that exclude a voxel
    is_masked: bool

    @property
    def excludes_voxels(self) -> bool:
        """Whether `find_valid_voxels` can return an array."""
        return self.is_masked or any(self.excluded_values)

    def name_arrays(self, arrays: Sequence[Array]) -> dict[str, Array]:
        """Return the array of each variable."""
        return {name: arrays[index] for name, index in self.array_indices.items()}

    def find_valid_voxels(self, arrays: Sequence[Array]) -> Array | None:
        """Return where no input excludes a voxel, as an array that broadcasts to the first; None if none can."""
        is_valid = arrays[-1] if self.is_masked else None
        for array, excluded_values in zip(arrays, self.excluded_values, strict=False):
            if excluded_values:
                is_included = compute_valid_mask(array, excluded_values)
                is_valid = is_included if is_valid is None else is_included & is_valid
        return is_valid


class ExpressionOperation(Operation):
    """An operation that evaluates expressions, whose whole-volume functions have `_aggregate_values`."""

    _aggregate_values: AggregateValues

    def replace_aggregate_values(self, aggregate_values: AggregateValues) -> Self:
        """Return a copy that uses `aggregate_values`."""
        operation = copy(self)
        operation._aggregate_values = aggregate_values
        return operation


class CalcOperation(ExpressionOperation):
    """Computes `evaluator` for each voxel, as `output_dtype`. An excluded voxel gets `fill`."""

    def __init__(
        self,
        bounds: CallBounds,
        inputs: CalcInputs,
        evaluator: ExpressionEvaluator,
        aggregate_values: AggregateValues,
        output_dtype: DType,
        fill: int | float,
    ) -> None:
        super().__init__(bounds.order, [output_dtype])
        self._inputs = inputs
        self._evaluator = evaluator
        self._aggregate_values = aggregate_values
        self._fill = fill
        validity_bytes = _VALIDITY_BYTES_PER_VOXEL * prod(bounds.input_shape) if any(inputs.excluded_values) else 0
        self.scratch_bytes = evaluator.scratch_bytes + validity_bytes

    def load_kernels(self) -> None:
        self._evaluator.load_kernels()

    def compute_outputs(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Array]:
        (result,) = self.allocate_outputs(output_box)
        is_valid = self._inputs.find_valid_voxels(arrays)
        self._evaluator.evaluate(self._inputs.name_arrays(arrays), self._aggregate_values, result, is_valid, self._fill)
        return [result]


class SummarizedArgument(NamedTuple):
    """An expression that is the argument of one or more whole-volume functions."""

    evaluator: ExpressionEvaluator
    dtype: DType  # holds its values without rounding
    summary_operation: Operation  # takes a one-dimensional array of such values


class AggregateOperation(ExpressionOperation):
    """Summarizes each of `arguments` over the valid voxels of a step. A result is None if there are none."""

    def __init__(
        self,
        bounds: CallBounds,
        inputs: CalcInputs,
        arguments: Sequence[SummarizedArgument],
        aggregate_values: AggregateValues,
    ) -> None:
        super().__init__(bounds.order, output_types=())
        self._inputs = inputs
        self._arguments = arguments
        self._aggregate_values = aggregate_values
        # The values of one argument, and the valid ones among them; then a copy for each argument's percentiles.
        item_sizes = [argument.dtype.itemsize for argument in arguments]
        bytes_per_voxel = 2 * max(item_sizes) + sum(item_sizes) + _VALIDITY_BYTES_PER_VOXEL
        self.scratch_bytes = prod(bounds.input_shape) * bytes_per_voxel + arguments[0].evaluator.scratch_bytes

    def load_kernels(self) -> None:
        for argument in self._arguments:
            argument.evaluator.load_kernels()
            argument.summary_operation.load_kernels()

    def compute_outputs(self, arrays: Sequence[Array], input_box: Box, output_box: Box) -> list[Any]:
        is_valid = self._inputs.find_valid_voxels(arrays)
        return [self._summarize_argument(argument, arrays, is_valid, output_box) for argument in self._arguments]

    def _summarize_argument(
        self, argument: SummarizedArgument, arrays: Sequence[Array], is_valid: Array | None, box: Box
    ) -> Any:
        values = allocate_array(get_box_shape(box), argument.dtype, self.order)
        argument.evaluator.evaluate(self._inputs.name_arrays(arrays), self._aggregate_values, values, is_valid)
        stored_values = values.transpose(self.order)
        if is_valid is None:
            flat_values = stored_values.reshape(-1)
        else:
            flat_values = stored_values[np.broadcast_to(is_valid, values.shape).transpose(self.order)]
        if not flat_values.size:
            return None
        flat_box = (range(flat_values.size),)
        (summaries,) = argument.summary_operation.compute_outputs([flat_values], flat_box, flat_box)
        return summaries
