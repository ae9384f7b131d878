"""The step that computes an expression for each voxel: its variables, its output type and its passes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from poolcli.engine.planning.builder import OutputGridSpec, Stage
from poolcli.errors import Option, PoolError, UsageError, format_shape
from poolcli.formats.base import Sink, Source
from poolcli.formats.locations import Location, parse_url
from poolcli.jobs.base import OpenTransforms, TransformReference
from poolcli.jobs.records import OptionRecord, record_value_options
from poolcli.jobs.runner import JobRunner
from poolcli.jobs.steps import InputOpener, StepContext, get_open_source
from poolcli.model.boxes import AxisMapping, DType
from poolcli.model.geometry import WindowGeometry
from poolcli.model.values import cast_scalar, encode_values, get_float_dtype, make_phase_error
from poolcli.model.volume import VolumeMetadata
from poolcli.model.windows import AxisWindows
from poolcli.operations.calc import AggregateOperation, AggregateValues, CalcInputs, CalcOperation, SummarizedArgument
from poolcli.operations.expression import ExpressionEvaluator, Operand, infer_exact_dtype, infer_result_dtype
from poolcli.options.expression import (
    SELECTING_AGGREGATES,
    Aggregate,
    Expression,
    Node,
    is_condition,
    list_variable_names,
    parse_expression,
    selects_from,
    validate_variable_name,
)
from poolcli.options.records import ValueOptions
from poolcli.options.table import Keywords

MAIN_VARIABLE = "x"
_CHAIN_INPUT_VARIABLE = "input"
_MAX_VARIABLE_COUNT = 64


def parse_calc(keywords: Keywords, is_first_step: bool) -> tuple[Expression, dict[str, Any]]:
    """Return the expression in `keywords`, and the path template or source of each variable of --var."""
    text = keywords.get("expression")
    if not isinstance(text, str):
        found = "none" if text is None else type(text).__name__
        raise UsageError(f"calc needs an expression as text, such as 'x > 0.5'; found {found}")
    variables = _parse_variables(keywords.get("var") or ())
    chain_names = [] if is_first_step else [_CHAIN_INPUT_VARIABLE]
    expression = parse_expression(text.strip(), [MAIN_VARIABLE, *chain_names, *variables])
    return expression, variables


def _parse_variables(value: Any) -> dict[str, Any]:
    """Return the values of --var by name. `value` is a mapping, or one or more texts of the form NAME=FILE."""
    if isinstance(value, Mapping):
        assignments = list(value.items())
    else:
        assignments = list(map(_parse_assignment, value if isinstance(value, list | tuple) else [value]))
    if len(assignments) > _MAX_VARIABLE_COUNT:
        raise UsageError(t"{Option('var')} takes at most {_MAX_VARIABLE_COUNT} volumes, not {len(assignments)}")
    variables = {}
    for name, entry in assignments:
        validate_variable_name(str(name))
        if name in variables:
            raise UsageError(t"{Option('var')} defines {name} twice; give each variable its own name")
        variables[name] = entry
    return variables


def _parse_assignment(text: object) -> tuple[str, str]:
    """Return the name and the path in `text`. An error does not quote it, since a URL may hold credentials."""
    name, _, path = text.partition("=") if isinstance(text, str) else ("", "", "")
    if not path or "/" in name:
        raise UsageError(t"{Option('var')} takes NAME=FILE, such as before=scan.nii.gz; give a name and a file")
    return name, parse_url(path)


def _list_used_names(expression: Expression) -> set[str]:
    """Return the variables that `expression` reads, inside its whole-volume functions too."""
    arguments = [aggregate.argument for level in expression.list_aggregate_levels() for aggregate in level]
    return {name for node in (expression.root, *arguments) for name in list_variable_names(node)}


class CalcStep(NamedTuple):
    """A `StepRequest` that computes `expression`. Of `values`, only the mask, ignored values, fill and type apply."""

    expression: Expression
    values: ValueOptions
    variables: Mapping[str, Location | Source]
    mask: Location | Source | None = None
    command: str = "calc"
    transforms: Sequence[TransformReference] = ()
    accepts_uneven_slices: bool = False

    @property
    def other_inputs(self) -> Sequence[Location | Source]:
        """The variables, and the mask if it is given."""
        return [*self.variables.values(), *([self.mask] if self.mask else [])]

    @property
    def reads_chain_input(self) -> bool:
        """Whether the expression uses the chain's input, whose grid the result then has."""
        return _CHAIN_INPUT_VARIABLE in _list_used_names(self.expression)

    def open_inputs(self, open_input: InputOpener) -> Self:
        """Return the step with its variables and its mask open."""
        variables = {name: open_input(entry) for name, entry in self.variables.items()}
        return self._replace(variables=variables, mask=open_input(self.mask) if self.mask else None)

    def resolve_setup(self, context: StepContext) -> CalcSetup:
        """Align the variables and the mask with the step's input."""
        main_input = context.main_input
        sources = {MAIN_VARIABLE: main_input.source}
        used_names = _list_used_names(self.expression)
        for name, entry in self.variables.items():
            assert isinstance(entry, Source)
            if name in used_names:
                sources[name] = main_input.align_input(entry, remedy_command="resample").source
        if self.reads_chain_input:
            sources[_CHAIN_INPUT_VARIABLE] = _align_chain_input(context)
        mask = get_open_source(self.mask)
        return CalcSetup(self, sources, main_input.align_mask(mask).source if mask else None, context)


def _align_chain_input(context: StepContext) -> Source:
    """Return the chain's input as a variable of the step in `context`. Raise PoolError if their grids differ."""
    from poolcli.model.world import find_axis_mapping

    input_volume = context.chain_input.volume
    volume = context.main_input.source.volume
    alignment = find_axis_mapping(input_volume, volume, can_broadcast=False)
    if input_volume.uneven_slice_axis is not None or not alignment:
        has_other_shape = input_volume.shape != volume.shape
        change = f"from {format_shape(input_volume.shape)} to {format_shape(volume.shape)}"
        raise PoolError(
            t"{_CHAIN_INPUT_VARIABLE} is the chain's input, and an earlier step has changed its grid "
            t"({change if has_other_shape else 'moved its voxel centers'}); keep the grid, as "
            t"{Option('radius')} and an odd {Option('kernel')} with {Option('sliding', True)} do"
        )
    return context.main_input.align_input(context.chain_input).source


def _list_missing_values(volume: VolumeMetadata) -> tuple[float, ...]:
    """List the stored values of `volume` that stand for no real value. A scanner's padding value is a real one."""
    return volume.nodata_values if volume.padding_value is None else ()


class CalcSetup:
    """The `StepSetup` of `step`. `sources` has its aligned variables, the main one first, and `mask` is aligned too."""

    pooled_axes: Sequence[int] = ()
    uncovered_counts: Mapping[int, int] = {}
    transforms = OpenTransforms()

    def __init__(
        self, step: CalcStep, sources: Mapping[str, Source], mask: Source | None, context: StepContext
    ) -> None:
        self._step = step
        self._sources = sources
        self._mask = mask
        self._volume = volume = sources[MAIN_VARIABLE].volume
        self._operands = {name: Operand(source.volume.dtype, source.volume.scaling) for name, source in sources.items()}
        self._aggregate_values: AggregateValues = {}
        self._validate_phase_aggregates()
        rank = len(volume.shape)
        self.geometry = WindowGeometry(tuple(map(AxisWindows.make_identity, volume.shape)), volume.spatial_axes)
        self.axis_mapping = AxisMapping(tuple(range(rank)), rank)
        self.tiled_axes = volume.spatial_axes
        self.selects_values = selects_from(step.expression.root, MAIN_VARIABLE)
        dtype = self._choose_output_dtype(context)
        self._fill = self._choose_fill(dtype)
        is_label_map = volume.is_label_map and self.selects_values
        self.output_volume = replace(
            volume,
            dtype=dtype,
            scaling=None,
            nodata_values=(),
            valid_range=None,
            padding_value=None,
            is_label_map=is_label_map,
            label_names=volume.label_names if is_label_map else {},
            is_phase=volume.is_phase and self.selects_values,
            value_semantics=volume.value_semantics if self.selects_values else "changed",
            is_edited=True,
            is_computed=True,
        )

    def _validate_phase_aggregates(self) -> None:
        """Raise PoolError if a whole-volume function does arithmetic on the values of a phase image."""
        phase_names = [name for name, source in self._sources.items() if source.volume.is_phase]
        for level in self._step.expression.list_aggregate_levels():
            for aggregate in level:
                is_of_phase = any(selects_from(aggregate.argument, name) for name in phase_names)
                if is_of_phase and aggregate.function not in SELECTING_AGGREGATES:
                    raise make_phase_error(f"the {aggregate.function}")

    @property
    def _has_missing_values(self) -> bool:
        return any(_list_missing_values(source.volume) for source in self._sources.values())

    def _choose_output_dtype(self, context: StepContext) -> DType:
        """Return the type of --dtype, or else the expression's. Missing values without a fill need a float, for NaN."""
        root = self._step.expression.root
        values = self._step.values
        dtype = infer_result_dtype(root, self._operands)
        if values.dtype == "same":
            return get_float_dtype(self._volume.dtype) if self._volume.scaling else self._volume.dtype
        if values.dtype:
            return np.dtype(values.dtype)
        if self._has_missing_values and values.fill is None and not is_condition(root):
            dtype = get_float_dtype(dtype)
        for fill in self._list_requested_fills():
            if cast_scalar(fill, dtype) is None:
                dtype = _widen_dtype(dtype, fill)
        return np.dtype(context.get_replacement_dtype(dtype) or dtype)

    def _list_requested_fills(self) -> Sequence[float]:
        """List the user's value for excluded voxels, if any: --fill, or else the first of --ignore."""
        values = self._step.values
        if values.fill is not None:
            return [values.fill]
        return [] if is_condition(self._step.expression.root) else values.ignore[:1]

    def _choose_fill(self, dtype: DType) -> int | float:
        """Return the output of an excluded voxel: the user's value, or else false for a condition, or else NaN."""
        if not self._describe_inputs(excludes_padding=False).excludes_voxels:
            return 0
        default_fill = 0 if is_condition(self._step.expression.root) else math.nan
        fill = next(iter(self._list_requested_fills()), default_fill)
        stored_fill = cast_scalar(fill, dtype)
        if stored_fill is None:
            raise PoolError(
                t"excluded voxels would get the value {fill}, which does not fit the output type {dtype.name}; "
                t"give a {Option('fill')} that does"
            )
        return stored_fill

    @property
    def record(self) -> OptionRecord:
        """The step's options, as its output stores them."""
        record = record_value_options(self._step.values) | {"reducer": "calc", "expression": self._step.expression.text}
        return record | {"variables": list(self._step.variables)} if self._step.variables else record

    def _describe_inputs(self, excludes_padding: bool) -> CalcInputs:
        """Return the meaning of a stage's arrays. Whole-volume functions exclude a scanner's padding, as windows do."""
        volumes = [source.volume for source in self._sources.values()]
        excluded_values = [
            volume.nodata_values if excludes_padding else _list_missing_values(volume) for volume in volumes
        ]
        excluded_values[0] += encode_values(self._volume, self._step.values.ignore)
        array_indices = {name: index for index, name in enumerate(self._sources)}
        return CalcInputs(array_indices, excluded_values, is_masked=self._mask is not None)

    @property
    def inputs(self) -> list[Source]:
        """What each stage reads: the variables, and then the mask if there is one."""
        return [*self._sources.values(), *([self._mask] if self._mask else [])]

    def list_stages(self, runner: JobRunner, sinks: Sequence[Sink]) -> list[Stage]:
        """Return a stage for each level of whole-volume functions, and then the one that writes `sinks`."""
        inputs = self.inputs
        runner.prepare_inputs(inputs)
        expression = self._step.expression
        grids = [self._make_aggregate_grid(runner, level) for level in expression.list_aggregate_levels()]
        dtype = self.output_volume.dtype
        create_operation = partial(
            CalcOperation,
            inputs=self._describe_inputs(excludes_padding=False),
            evaluator=ExpressionEvaluator(expression.root, self._operands, dtype),
            aggregate_values=self._aggregate_values,
            output_dtype=dtype,
            fill=self._fill,
        )
        grids.append(OutputGridSpec(self.geometry, sinks, lambda request: create_operation(request.bounds)))
        return [Stage(inputs, grid) for grid in grids]

    def _make_aggregate_grid(self, runner: JobRunner, aggregates: Sequence[Aggregate]) -> OutputGridSpec:
        """Return the output grid that computes all `aggregates` in one pass, with a sink for each distinct argument."""
        from poolcli.jobs.aggregates import AggregateRequest, AggregateSink

        aggregates_by_argument: dict[Node, list[Aggregate]] = {}
        for aggregate in aggregates:
            aggregates_by_argument.setdefault(aggregate.argument, []).append(aggregate)
        sinks = []
        arguments = []
        for node, node_aggregates in aggregates_by_argument.items():
            dtype = infer_exact_dtype(node, self._operands)
            sink = AggregateSink(runner, AggregateRequest(self._volume, dtype, node_aggregates), self._aggregate_values)
            sinks.append(sink)
            evaluator = ExpressionEvaluator(node, self._operands, dtype)
            arguments.append(SummarizedArgument(evaluator, dtype, sink.summary_operation))
        inputs = self._describe_inputs(excludes_padding=True)
        return OutputGridSpec(
            self.geometry,
            sinks,
            lambda request: AggregateOperation(request.bounds, inputs, arguments, self._aggregate_values),
        )


def _widen_dtype(dtype: DType, value: float) -> DType:
    """Return a type that holds `value` and the values of `dtype`: an integer type if there is one."""
    if dtype.kind == "f" or not isinstance(value, int):
        return np.result_type(get_float_dtype(dtype), np.float32)
    return np.result_type(dtype, np.min_scalar_type(value)) if abs(value) < 2**63 else np.dtype(np.float64)
