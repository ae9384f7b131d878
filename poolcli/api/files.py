"""The Python functions that write volumes to files. Their keywords are the command's options, with _ for -."""

from collections.abc import Callable, Sequence
from typing import Unpack

from poolcli.api.adapters import (
    CalcFileKeywords,
    ConvertFileKeywords,
    Path,
    PoolFileKeywords,
    PyramidFileKeywords,
    ResampleFileKeywords,
    Sliceable,
    SmoothFileKeywords,
    UnpoolFileKeywords,
    export_function,
    resolve_inputs,
    wrap_auxiliary_arrays,
)
from poolcli.errors import UsageError
from poolcli.formats.locations import (
    LEVEL_PLACEHOLDER,
    parse_path_argument,
    parse_url_arguments,
    resolve_output_location,
)
from poolcli.jobs import requests
from poolcli.jobs.report import Report
from poolcli.jobs.runner import get_location
from poolcli.jobs.tasks import Task, run_task
from poolcli.options.reducers import PyramidReducerName, ReducerName
from poolcli.options.steps import has_table_output
from poolcli.options.table import Keywords

type _FileInput = Path | Sliceable | Sequence[Path | Sliceable]  # a list requires `stack` or `across`


def _run_job(
    parse_request: Callable[[Keywords], requests.JobFactory],
    keywords: Keywords,
    inputs: _FileInput,
    output_templates: Sequence[Path | None],
    job_placeholders: Sequence[str] = (),
) -> Report:
    """Run one job on `inputs`. If all `output_templates` are None, the job writes into its input.

    `job_placeholders` are the placeholders that the job itself substitutes.
    """
    if has_table_output(keywords, parse_url_arguments):
        from poolcli.api.stats import write_table_file

        return write_table_file(inputs, parse_path_argument(output_templates[0]), keywords)[0]
    make_job = parse_request(wrap_auxiliary_arrays(keywords))
    settings = requests.parse_settings(keywords)
    sources = resolve_inputs(inputs, settings.inputs.stacks_inputs)
    first_location = get_location(sources[0])
    outputs = [
        resolve_output_location(parse_path_argument(template), first_location, job_placeholders)
        for template in output_templates
        if template is not None
    ]
    if not outputs:
        outputs = [first_location._replace(path=first_location.path.rstrip("/"))]
    return run_task(Task(sources, make_job(first_location, outputs)), settings)


@export_function
def pool_file(source: _FileInput, output: Path, reducer: ReducerName, **options: Unpack[PoolFileKeywords]) -> Report:
    """Reduce each window of `source` with `reducer`, and stream the result to the file `output`.

    `source` is a file or an array. Give one kind of window, such as `kernel`.

    >>> pool_file("T1w.nii.gz", "half.nii.gz", "avg", kernel=2).shape  # doctest: +SKIP
    (128, 128, 88)
    """
    keywords = {**options, "reducer": reducer}
    return _run_job(
        requests.parse_chain_request, keywords, source, [parse_path_argument(output), options.get("indices")]
    )


@export_function
def resample_file(source: _FileInput, output: Path, **options: Unpack[ResampleFileKeywords]) -> Report:
    """Resample the file or array `source` to a `voxel_size`, to a `shape`, or onto the grid of the file `like`."""
    return _run_job(
        requests.parse_chain_request, {**options, "command": "resample"}, source, [parse_path_argument(output)]
    )


@export_function
def smooth_file(source: _FileInput, output: Path, **options: Unpack[SmoothFileKeywords]) -> Report:
    """Smooth the file or array `source` with a Gaussian of `sigma` or `fwhm`, and stream the result to `output`."""
    return _run_job(
        requests.parse_chain_request, {**options, "command": "smooth"}, source, [parse_path_argument(output)]
    )


@export_function
def calc_file(source: _FileInput, output: Path, expression: str, **options: Unpack[CalcFileKeywords]) -> Report:
    """Compute `expression` for each voxel x of the file or array `source`, and stream the result to `output`."""
    keywords = {**options, "command": "calc", "expression": expression}
    return _run_job(requests.parse_chain_request, keywords, source, [parse_path_argument(output)])


@export_function
def convert_file(source: _FileInput, output: Path, **options: Unpack[ConvertFileKeywords]) -> Report:
    """Copy the file or array `source` to `output` without pooling: to another format, cropped, masked or stacked."""
    return _run_job(
        requests.parse_chain_request, {**options, "command": "convert"}, source, [parse_path_argument(output)]
    )


@export_function
def unpool_file(pooled: Path, output: Path, *, indices: Path, **options: Unpack[UnpoolFileKeywords]) -> Report:
    """Scatter the values in `pooled` to their `indices` in a volume of zeros, and write it to `output`.

    The volume has the grid of the file `like`, or has `shape`. Give the window of the original pooling.
    """
    keywords = {**options, "indices": indices}
    return _run_job(requests.parse_unpool_request, keywords, parse_path_argument(pooled), [parse_path_argument(output)])


@export_function
def pyramid_file(
    source: _FileInput, output: Path | None, reducer: PyramidReducerName, **options: Unpack[PyramidFileKeywords]
) -> Report:
    """Write a multiscale pyramid of the file or array `source`, downsampled with `reducer`, in one pass.

    `output` is an .ome.zarr, an .ome.tif, an .h5, or any name that contains {level}; with `in_place` it is None.
    """
    if options.get("in_place", False) != (output is None):
        raise UsageError("give either an output, or None with in_place=True")
    keywords = {**options, "reducer": reducer}
    return _run_job(requests.parse_pyramid_request, keywords, source, [output], job_placeholders=[LEVEL_PLACEHOLDER])
