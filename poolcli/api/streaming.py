"""Pools into arrays through the engine, in bounded memory, as a job on files does."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from poolcli.api.adapters import resolve_inputs, wrap_auxiliary_arrays
from poolcli.engine.planning.resources import ResourceBudget
from poolcli.errors import add_error_context
from poolcli.formats.arrays import ArraySink
from poolcli.formats.base import Source
from poolcli.jobs import requests
from poolcli.jobs.chain import Chain
from poolcli.jobs.inputs import MainInput, replace_metadata
from poolcli.jobs.methods import choose_default_interpolation
from poolcli.jobs.pool import PoolingSetup
from poolcli.jobs.runner import JobRunner, get_location
from poolcli.model.axis_options import override_axis_names
from poolcli.model.boxes import Array, allocate_array
from poolcli.model.volume import VolumeMetadata
from poolcli.options import records
from poolcli.storage.transaction import get_default_scratch_anchor


def choose_array_interpolation(array: Any, keywords: Mapping[str, Any]) -> str:
    """Return the default interpolation for one `array` in memory. `keywords` are the options of `poolcli.resample`."""
    (source,) = resolve_inputs(array, False)
    if not isinstance(source, Source):
        return records.DEFAULT_INTERPOLATION  # the engine chooses after it has opened the file
    with add_error_context(str(source.location)):
        volume = override_axis_names(source.volume, records.parse_inputs(keywords).axis_names)
        return choose_default_interpolation(volume, replace_metadata(source, volume), bool(keywords.get("not_labels")))


class ArrayJob(NamedTuple):
    """The open inputs and the resolved steps of one array function. No step has run yet."""

    runner: JobRunner
    main_input: MainInput
    chain: Chain

    @property
    def output_volumes(self) -> list[VolumeMetadata]:
        """The metadata of the values, and of the index map if it is requested."""
        setup = self.chain.setups[-1]
        if isinstance(setup, PoolingSetup) and setup.reduction.index_format:
            return [setup.output_volume, setup.describe_index_map()]
        return [setup.output_volume]


def open_array_job(array: Any, arguments: Mapping[str, Any], exit_stack: ExitStack) -> ArrayJob:
    """Resolve the other `arguments` of an array function for `array`. Files stay open until `exit_stack` closes."""
    keywords = wrap_auxiliary_arrays({**arguments, "indices": arguments["return_indices"], "dry_run": False})
    settings = requests.parse_settings(keywords)
    make_steps = requests.parse_steps(requests.list_step_keywords(keywords))
    entries = resolve_inputs(array, settings.inputs.stacks_inputs)
    steps = make_steps(get_location(entries[0]))
    budget = ResourceBudget.from_working_memory_limit(settings.resources.memory, settings.resources.threads)
    runner = JobRunner(settings, exit_stack, get_default_scratch_anchor(), budget=budget)
    main_input = runner.open_main_input(entries, steps[0].accepts_uneven_slices)
    open_steps = [step.open_inputs(runner.open_input) for step in steps]
    return ArrayJob(runner, main_input, Chain(runner, main_input, open_steps))


def run_array_job(job: ArrayJob) -> list[Array]:
    """Return an array for each output volume of `job`."""
    volumes = job.output_volumes
    results = [allocate_array(volume.shape, volume.dtype, volume.storage_order) for volume in volumes]
    job.runner.run_execution(job.chain.plan_execution(list(map(ArraySink, results, volumes, strict=True))))
    return results


def pool_with_engine(array: Any, arguments: Mapping[str, Any]) -> list[Array]:
    """Pool `array` with the other `arguments` of `poolcli.pool`. Return the values, and the index map if requested."""
    with ExitStack() as exit_stack:
        return run_array_job(open_array_job(array, arguments, exit_stack))
