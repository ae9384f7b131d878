"""Converts option keywords to jobs, for both the command and the Python API.

Each `parse_..._request` function validates the options once, and returns a factory of the job for one input.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from poolcli.errors import Option, UsageError, add_step_context
from poolcli.formats import registry
from poolcli.formats.base import Source
from poolcli.formats.locations import (
    Location,
    Output,
    expand_template,
    parse_input_location,
    parse_path_argument,
    parse_url_arguments,
    resolve_table_path,
)
from poolcli.jobs.base import Job, TransformReference
from poolcli.jobs.runner import JobSettings, get_location
from poolcli.options.records import (
    TableOptions,
    WindowOptions,
    parse_inputs,
    parse_levels,
    parse_operation,
    parse_resources,
    parse_storage,
    parse_table,
    parse_unpooling,
    parse_values,
)
from poolcli.options.reducers import get_pyramid_reducer
from poolcli.options.steps import format_step_name, get_command, parse_then
from poolcli.options.table import Keywords, is_given, parse_option
from poolcli.storage.paths import is_url

if TYPE_CHECKING:
    from poolcli.jobs.stats import StatsTask
    from poolcli.jobs.steps import StepRequest

type StepFactory = Callable[[Location], StepRequest]  # takes the first input
type JobFactory = Callable[[Location, Sequence[Location]], Job]  # takes the first input and the outputs
# Takes the inputs that form one volume, and the path template of its table, if that is a file.
type StatsTaskFactory = Callable[[Sequence[Location | Source], str | None], StatsTask]

_VOLUME_OUTPUT_KEYWORDS = ("compression", "chunks", "shards", "ngff", "channel_names", "resume", "sidecars", "range")
_KEYWORDS_THAT_CHANGE_LEVEL_0 = (
    *("mask", "select", "crop_to", "orient"),
    *("stack", "spacing", "axis_names", "channel_names"),
)


def parse_settings(keywords: Keywords) -> JobSettings:
    """Parse the options that every kind of job accepts."""
    return JobSettings(
        resources=parse_resources(keywords),
        storage=parse_storage(keywords),
        inputs=parse_inputs(keywords),
        resolve_crop_input=partial(resolve_auxiliary_input, keywords.get("crop_to")),
        sidecars=is_given(keywords, "sidecars"),
        dry_run=is_given(keywords, "dry_run"),
        has_axes_option=is_given(keywords, "axes"),
    )


def resolve_auxiliary_input(value: Any, main_input: Location) -> Location | Source | None:
    """Resolve the `value` of `mask`, `like` or `by`: a path template for `main_input`, an open source, or None."""
    if value is None or isinstance(value, Source):
        return value
    return parse_input_location(expand_template(parse_path_argument(value), main_input))


def resolve_transforms(keywords: Keywords, main_input: Location) -> tuple[TransformReference, ...]:
    """Resolve the option `transform` for `main_input`. The readers of transforms are imported only if it is given."""
    if not is_given(keywords, "transform"):
        return ()
    from poolcli.jobs.transforms import parse_transforms

    return parse_transforms(keywords, main_input)


def _parse_pool_step(keywords: Keywords) -> StepFactory:
    """Parse the options of a reducer, resample, smooth or convert. The last is a maximum over one voxel."""
    from poolcli.jobs.pool import PoolStep

    if keywords.get("command") == "convert":
        window, values = WindowOptions(), parse_values({**keywords, "reducer": "max"})
    else:
        window, values = parse_operation(keywords)

    def make_step(source: Location) -> StepRequest:
        mask = resolve_auxiliary_input(keywords.get("mask"), source)
        like = resolve_auxiliary_input(keywords.get("like"), source)
        transforms = resolve_transforms(keywords, source)
        return PoolStep(window, values, mask, like, transforms, lost_labels=is_given(keywords, "lost_labels"))

    return make_step


def _parse_calc_step(keywords: Keywords, is_first_step: bool) -> StepFactory:
    """Parse the expression and the options of calc."""
    from poolcli.jobs.calc import CalcStep, parse_calc

    expression, variables = parse_calc(keywords, is_first_step)
    values = parse_values({**keywords, "reducer": "max"})

    def make_step(source: Location) -> StepRequest:
        entries = {name: resolve_auxiliary_input(value, source) for name, value in variables.items()}
        mask = resolve_auxiliary_input(keywords.get("mask"), source)
        return CalcStep(expression, values, {name: entry for name, entry in entries.items() if entry}, mask)

    return make_step


def list_step_keywords(keywords: Keywords) -> list[Keywords]:
    """Return the unparsed options of each step of a command: `keywords` itself, and then those of `then`."""
    return [keywords, *parse_then(keywords, parse_url_arguments)]


def parse_steps(step_keywords: Sequence[Keywords]) -> Callable[[Location], list[StepRequest]]:
    """Parse the options of each step of a chain but a last `stats`, and return a factory of the steps for one input."""
    if sum(bool(keywords.get("transform")) for keywords in step_keywords) > 1:
        raise UsageError(t"several steps have {Option('transform')}; give all to one step, which interpolates once")
    factories = {}  # by the step's name in errors
    for index, keywords in enumerate(step_keywords):
        command = get_command(keywords)
        step_name = format_step_name(index, command) if len(step_keywords) > 1 else ""
        with add_step_context(step_name):
            if command == "calc":
                factories[step_name] = _parse_calc_step(keywords, is_first_step=not index)
            elif command != "stats":
                factories[step_name] = _parse_pool_step(keywords)

    def make_steps(source: Location) -> list[StepRequest]:
        steps = []
        for step_name, make_step in factories.items():
            with add_step_context(step_name):
                steps.append(make_step(source))
        return steps

    return make_steps


def parse_chain_request(keywords: Keywords) -> JobFactory:
    """Parse a command that writes one volume, with its `then`. Its outputs are the values and perhaps an index map."""
    from poolcli.jobs.chain import ChainJob

    make_steps = parse_steps(list_step_keywords(keywords))

    def make_job(source: Location, outputs: Sequence[Location]) -> Job:
        if len(set(outputs)) < len(outputs):
            raise UsageError(
                t"{Option('output')} and {Option('indices')} would both write {outputs[0]}; give them different names"
            )
        return ChainJob(make_steps(source), outputs)

    return make_job


def parse_pyramid_request(keywords: Keywords) -> JobFactory:
    """Parse the options of a multiscale pyramid."""
    from poolcli.jobs.pyramid import PyramidJob

    get_pyramid_reducer(keywords["reducer"])
    values = parse_values({**keywords, "dtype": "same"})
    level_options = parse_levels(keywords)
    is_in_place = is_given(keywords, "in_place")
    for keyword in _KEYWORDS_THAT_CHANGE_LEVEL_0:
        if is_in_place and is_given(keywords, keyword):
            raise UsageError(t"{Option('in_place')} keeps level 0 unchanged, so it does not go with {Option(keyword)}")

    def make_job(source: Location, outputs: Sequence[Location]) -> Job:
        if is_in_place and (source.dataset or is_url(source.path)):
            raise UsageError(t"{Option('in_place')} takes the local root directory of an OME-Zarr image, not {source}")
        job_levels = level_options
        if not is_in_place and Output(outputs[0]).adds_to_image and level_options.levels is None:
            job_levels = level_options._replace(levels=registry.count_parent_levels(outputs[0]) - 1)
        return PyramidJob(
            values, job_levels, outputs[0], resolve_auxiliary_input(keywords.get("mask"), source), is_in_place
        )

    return make_job


def parse_unpool_request(keywords: Keywords) -> JobFactory:
    """Parse the options of an unpooling job."""
    from poolcli.jobs.unpool import UnpoolJob

    if not is_given(keywords, "indices"):
        raise UsageError(t"unpool needs the index map that max or min wrote; add {Option('indices', 'FILE')}")
    shape = parse_option(keywords, "shape")
    if is_given(keywords, "like") == bool(shape):
        raise UsageError(
            t"give exactly one of {Option('like', 'FILE')} and {Option('shape')}, for the volume to unpool into"
        )
    window, index_format = parse_unpooling(keywords)
    indices = parse_input_location(keywords["indices"])
    like = parse_input_location(keywords["like"]) if is_given(keywords, "like") else None

    def make_job(_source: Location, outputs: Sequence[Location]) -> Job:
        return UnpoolJob(
            window=window, index_format=index_format, output=outputs[0], indices=indices, like=like, shape=shape
        )

    return make_job


def parse_stats_request(keywords: Keywords) -> tuple[TableOptions, StatsTaskFactory]:
    """Parse the options of `stats`, or those of a command whose `then` ends with it."""
    from poolcli.jobs.stats import StatsTask

    step_keywords = list_step_keywords(keywords)
    table_keywords = step_keywords[-1]
    is_chain = len(step_keywords) > 1
    for keyword in _VOLUME_OUTPUT_KEYWORDS:
        if is_given(keywords, keyword):
            raise UsageError(t"{Option(keyword)} applies to a volume, and the last step gives a table; remove it")
    make_steps = parse_steps(step_keywords) if is_chain else lambda source: []
    with add_step_context(format_step_name(len(step_keywords) - 1, "stats") if is_chain else ""):
        table_options = parse_table(table_keywords)

    def make_task(sources: Sequence[Location | Source], output: str | None) -> StatsTask:
        first_location = get_location(sources[0])
        label_names = resolve_auxiliary_input(table_keywords.get("label_names"), first_location)
        return StatsTask(
            sources,
            by=resolve_auxiliary_input(table_keywords.get("by"), first_location),
            mask=resolve_auxiliary_input(table_keywords.get("mask"), first_location),
            output=None if output is None else resolve_table_path(output, first_location),
            label_names=get_location(label_names).path if label_names else None,
            steps=make_steps(first_location),
        )

    return table_options, make_task
