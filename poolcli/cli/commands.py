"""The subcommands, their arguments and their help.

NumPy is imported only when a subcommand runs, after it has started to prefetch its input.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import click

import poolcli
from poolcli.cli import startup
from poolcli.cli.arguments import JobLocations, assign_outputs, collect_inputs, group_inputs
from poolcli.cli.help import INPUT_PATH_TYPE, Subcommand, complete_choice, make_option, make_options, write_examples
from poolcli.cli.output import format_preview_summary, print_message, write_stdout
from poolcli.errors import Option, UsageError
from poolcli.formats.catalog import READABLE_FORMATS_TEXT, WRITABLE_SUFFIXES_TEXT
from poolcli.formats.locations import LEVEL_PLACEHOLDER, Location, parse_url_arguments, prefetch_input
from poolcli.options.reducers import PYRAMID_REDUCERS, REDUCERS, Reducer, get_pyramid_reducer
from poolcli.options.steps import WINDOW_KINDS, WINDOW_MODIFIERS, get_command, is_leading_expression, parse_then
from poolcli.options.table import GAUSSIAN_SECTION, GRID_SECTION, WINDOW_SECTION, Keywords, is_given, parse_option

if TYPE_CHECKING:
    from poolcli.jobs.requests import JobFactory

_INPUT_HELP = f"INPUT is {READABLE_FORMATS_TEXT}; FILE:/dataset names one within a file."
_OUTPUT_HELP = (
    f"A {WRITABLE_SUFFIXES_TEXT}; for several inputs, a directory/ or a template with {{stem}}, {{name}}, {{parent}}."
)
_EXPRESSION_HELP = """\b
In EXPRESSION, x is the INPUT; in a later step, input is the chain's INPUT.
  operators     + - * / // % ** < <= == != >= > & | ~, with numbers, pi, nan and inf
  per voxel     abs sqrt exp log sin cos arctan2 floor round minimum maximum clip where isnan isin
  whole volume  mean std min max sum percentile, within --mask"""

# The keywords of options that several commands share.
_INPUT_KEYWORDS = ("mask", "select", "crop_to", "margin", "orient", "stack", "spacing", "axis_names", "ignore")
_STORAGE_KEYWORDS = ("force", "update", "compression", "chunks", "shards", "ngff", "channel_names", "resume")
_RUN_KEYWORDS = ("memory", "threads", "scratch", "scheduler", "tile", "dry_run", "json", "quiet")
_REDUCER_SPECIFIC_KEYWORDS = (
    *("count_include_pad", "divisor", "power", "ddof", "q", "labels", "lost_labels"),
    *("not_labels", "indices", "index_format"),
)
_AUXILIARY_INPUT_KEYWORDS = ("mask", "like", "by", "crop_to", "indices", "overlay")
_KEYWORDS_THAT_DISABLE_PREFETCH = ("dry_run", "update", "memory", "across", "stack")


def _prefetch_first_input(sources: Sequence[Location], keywords: Keywords) -> list[Location]:
    """Return `sources` with the first one prefetching, unless an option makes that useless or too large."""
    if not sources or any(keywords.get(keyword) for keyword in _KEYWORDS_THAT_DISABLE_PREFETCH):
        return list(sources)
    return [prefetch_input(sources[0]), *sources[1:]]


def _import_libraries(locations: Sequence[Location], keywords: Keywords) -> None:
    """Import the libraries that a job on `locations` and on the auxiliary inputs in `keywords` needs."""
    auxiliary_inputs = [Location(keywords[keyword]) for keyword in _AUXILIARY_INPUT_KEYWORDS if keywords.get(keyword)]
    auxiliary_inputs += map(Location, keywords.get("transform") or ())
    auxiliary_inputs += [Location(assignment.partition("=")[2]) for assignment in keywords.get("var") or ()]
    startup.import_format_libraries([*locations, *auxiliary_inputs])
    startup.import_library("llvmlite.binding")


def _prepare_jobs(jobs: Sequence[JobLocations], keywords: Keywords) -> list[JobLocations]:
    """Start prefetching the first input of `jobs`, import the libraries meanwhile, and return the jobs to run."""
    prepared = list(jobs)
    if prepared:
        prepared[0] = prepared[0]._replace(sources=_prefetch_first_input(prepared[0].sources, keywords))
    _import_libraries([location for job in jobs for location in (*job.sources, *job.outputs)], keywords)
    return prepared


def _run_jobs(
    parse_request: Callable[[Keywords], JobFactory], operation: str, jobs: Sequence[JobLocations], keywords: Keywords
) -> int:
    """Run `jobs` and return the exit code. `operation` names them in the summaries."""
    from poolcli.cli.output import run_and_report
    from poolcli.jobs import requests
    from poolcli.jobs.scheduler import run_batch
    from poolcli.jobs.tasks import Task

    make_job = parse_request(keywords)
    tasks = [Task(sources, make_job(sources[0], outputs)) for sources, outputs in jobs]
    return run_and_report(partial(run_batch, tasks, requests.parse_settings(keywords)), len(tasks), operation, keywords)


def _run_chain(**keywords: Any) -> int:
    """Run a command that computes a volume, and then the steps of its --then."""
    step_keywords = [keywords, *parse_then(keywords, parse_url_arguments)]
    operation = " then ".join(map(get_command, step_keywords))
    if get_command(step_keywords[-1]) == "stats":
        return _run_stats(operation, **keywords)
    jobs = _prepare_jobs(assign_outputs(keywords["inputs"], keywords, ("output", "indices")), keywords)
    from poolcli.jobs.requests import parse_chain_request

    return _run_jobs(parse_chain_request, operation, jobs, keywords)


def _run_unpool(**keywords: Any) -> int:
    jobs = _prepare_jobs(assign_outputs([keywords["pooled"]], keywords), keywords)
    from poolcli.jobs.requests import parse_unpool_request

    return _run_jobs(parse_unpool_request, "unpool", jobs, keywords)


def _run_pyramid(**keywords: Any) -> int:
    # Before the inputs, since a user who omits the reducer would otherwise be told that there is no input.
    get_pyramid_reducer(keywords["reducer"])
    if not keywords["in_place"]:
        jobs = assign_outputs(keywords["inputs"], keywords, job_placeholders=[LEVEL_PLACEHOLDER])
    elif keywords["output"]:
        raise UsageError(t"{Option('in_place')} writes into the input; remove {Option('output')}")
    else:
        sources = collect_inputs(keywords["inputs"], keywords["files_from"])
        stores = [source._replace(path=source.path.rstrip("/")) for source in sources]
        jobs = [JobLocations([store], [store]) for store in stores]
    jobs = _prepare_jobs(jobs, keywords)
    from poolcli.jobs.requests import parse_pyramid_request

    return _run_jobs(parse_pyramid_request, f"{keywords['reducer']} pyramid", jobs, keywords)


def _run_stats(operation: str = "stats", **keywords: Any) -> int:
    output = keywords["output"]
    if keywords["json"] and output is None and not keywords["dry_run"]:
        raise UsageError(
            t"the table and {Option('json')} would both go to standard output; add {Option('output', 'TABLE.tsv')}"
        )
    sources = _prefetch_first_input(collect_inputs(keywords["inputs"], keywords["files_from"]), keywords)
    _import_libraries(sources, keywords)
    from poolcli.cli.output import run_and_report
    from poolcli.jobs import requests
    from poolcli.jobs.table_writer import write_tables

    table_options, make_task = requests.parse_stats_request(keywords)
    settings = requests.parse_settings(keywords)
    input_groups = group_inputs(sources, settings.inputs.stacks_inputs)
    tasks = [make_task(group, output) for group in input_groups]
    run_tasks = partial(write_tables, tasks, table_options, settings, write_stdout=write_stdout)
    is_quiet = keywords["quiet"] or output is None
    return run_and_report(run_tasks, len(tasks), operation, keywords | {"quiet": is_quiet})


def _run_info(**keywords: Any) -> int:
    locations = collect_inputs(keywords["inputs"], keywords["files_from"])
    startup.import_format_libraries(locations)
    from poolcli.cli.info import print_info

    return print_info(locations, keywords["json"])


def _run_preview(**keywords: Any) -> int:
    output = keywords["output"] or ""
    if not output.lower().endswith(".png"):
        raise UsageError(t"preview writes a PNG; add {Option('output', 'IMAGE.png')}")
    selectors = parse_option(keywords, "select")
    world_position = parse_option(keywords, "at")
    display_range = parse_option(keywords, "range")
    locations = collect_inputs(keywords["inputs"], keywords["files_from"])
    memory_limit = parse_option(keywords, "memory")
    _import_libraries(locations, keywords)
    from poolcli.jobs.preview import PreviewJob

    preview = PreviewJob(
        output, keywords["overlay"], world_position, display_range, memory_limit, selectors, keywords["radiological"]
    )
    used_ranges = preview.write_image(locations, keywords["force"])
    if not is_given(keywords, "quiet"):
        automatic_ranges = [] if display_range else used_ranges
        print_message(format_preview_summary(output, len(locations), automatic_ranges))
    return 0


def _make_inputs_argument() -> click.Argument:
    return click.Argument(["inputs"], nargs=-1, type=INPUT_PATH_TYPE, metavar="INPUT...")


def _is_option_relevant(keyword: str, reducer: Reducer) -> bool:
    """Return whether the reducer-specific option `keyword` has an effect on `reducer`."""
    if keyword == "not_labels":
        return not reducer.accepts_label_maps
    return ("indices" if keyword == "index_format" else keyword) in reducer.options


def _build_pool_command(reducer: Reducer, name: str) -> Subcommand:
    """Return the command for `reducer`. It is hidden if `name` is an alias."""
    # The options of other reducers are accepted but hidden, so that the error can name their reducers.
    reducer_options = [
        make_option(keyword, is_hidden=not _is_option_relevant(keyword, reducer))
        for keyword in _REDUCER_SPECIFIC_KEYWORDS
    ]
    parameters = [
        _make_inputs_argument(),
        *make_options(*WINDOW_KINDS, "like", "shape", "radius", "across", *WINDOW_MODIFIERS),
        make_option("transform", "With --like: an affine, as for resample. Repeatable.", WINDOW_SECTION),
        *make_options(*_INPUT_KEYWORDS, "fill", "dtype"),
        *reducer_options,
        *_make_output_options(),
    ]
    examples = [f"{reducer.name} {example}" for example in reducer.examples]
    callback = partial(_run_chain, reducer=reducer.name)
    command = Subcommand(name, callback, parameters, f"{reducer.summary}\n\n{_INPUT_HELP}", examples)
    command.hidden = name != reducer.name
    return command


def _make_output_options() -> list[click.Parameter]:
    """Return the options of a command that writes one volume for each input."""
    keywords = ("files_from", *_STORAGE_KEYWORDS, "sidecars", "range", *_RUN_KEYWORDS)
    return [make_option("then"), make_option("output", _OUTPUT_HELP), *make_options(*keywords)]


def _build_resample_command() -> Subcommand:
    parameters = [
        _make_inputs_argument(),
        *(make_option(keyword, section=GRID_SECTION) for keyword in ("voxel_size", "shape", "like")),
        make_option("axes", "Axes to resample. Default: the spatial axes.", GRID_SECTION),
        *make_options("interpolation", "transform", *_INPUT_KEYWORDS),
        make_option("fill", "The value outside the input. Default: 0."),
        *make_options("dtype", "lost_labels", "not_labels"),
        *_make_output_options(),
    ]
    description = f"Resample to any spacing or grid, or through transforms (reslice, warp).\n\n{_INPUT_HELP}"
    examples = [
        "resample ct_series/ --orient RAS --voxel-size 1.5 -o ct.nii.gz",
        "resample prediction_dseg.nii.gz --like ct_series/ -o native_dseg.nii.gz",
        "resample T1w.nii.gz --like mni.nii.gz --transform warp.nii.gz --transform affine.mat -o out.nii.gz",
    ]
    return Subcommand("resample", partial(_run_chain, command="resample"), parameters, description, examples)


def _build_smooth_command() -> Subcommand:
    parameters = [
        _make_inputs_argument(),
        *make_options("sigma", "fwhm"),
        make_option("axes", "Axes to smooth. Default: the spatial axes.", GAUSSIAN_SECTION),
        *make_options(*_INPUT_KEYWORDS, "fill", "dtype", "not_labels"),
        *_make_output_options(),
    ]
    description = f"Gaussian smoothing (blur), without darkening at edges or masks.\n\n{_INPUT_HELP}"
    examples = [
        "smooth bold.nii.gz --fwhm 6mm --mask brain.nii.gz -o smooth.nii.gz",
        "smooth stack.tif --sigma x=2,y=2vox -o blurred.tif",
    ]
    return Subcommand("smooth", partial(_run_chain, command="smooth"), parameters, description, examples)


class _CalcCommand(Subcommand):
    """The `calc` command, whose expression may start with a minus sign."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        if args and args[0].startswith("-") and is_leading_expression(args[0]):
            args = [f" {args[0]}", *args[1:]]  # the space keeps click from reading it as options
        return super().parse_args(context, args)


def _build_calc_command() -> Subcommand:
    parameters = [
        click.Argument(["expression"]),
        _make_inputs_argument(),
        make_option("var"),
        *make_options(*_INPUT_KEYWORDS),
        make_option("fill", "The value of an excluded voxel. Default with --mask: 0."),
        make_option("dtype"),
        *_make_output_options(),
    ]
    description = f"Compute each voxel from an expression: threshold, scale, subtract.\n\n{_EXPRESSION_HELP}"
    examples = [
        "calc 'x > 0.41 * max(x)' pet.nii.gz --mask voi.nii.gz -o tumor.nii.gz",
        "calc 'x - before' after.nii.gz --var before=before.nii.gz -o change.nii.gz",
        "calc 'x > 300' ct.nii.gz --then 'max --radius 2' --then 'min --radius 2' -o bone.nii.gz",
    ]
    return _CalcCommand("calc", partial(_run_chain, command="calc"), parameters, description, examples)


def _build_stats_command() -> Subcommand:
    parameters = [
        _make_inputs_argument(),
        *make_options("by", "stats", "wide", "label_names", "units"),
        make_option("labels", "Only these labels, like 3,42,1000-2999. Default: all but 0.", section="Table"),
        *make_options(*_INPUT_KEYWORDS, "ddof"),
        make_option("output", "A .tsv or .csv. Default: TSV on standard output."),
        *make_options("files_from", "force", "update", *_RUN_KEYWORDS),
    ]
    description = f"Tabulate statistics for each ROI (label) and time point.\n\n{_INPUT_HELP}"
    examples = [
        "stats pet.nii.gz --by atlas.nii.gz",
        "stats bold.nii.gz --by atlas.nii.gz --stats mean --wide -o series.tsv",
        "stats seg.h5 --by seg.h5 --stats voxels,bbox,centroid -o objects.csv",
    ]
    return Subcommand("stats", _run_stats, parameters, description, examples)


def _build_convert_command() -> Subcommand:
    parameters = [
        _make_inputs_argument(),
        *make_options(*_INPUT_KEYWORDS, "fill", "dtype"),
        *_make_output_options(),
    ]
    description = f"Convert to another format; crop, mask or stack.\n\n{_INPUT_HELP}"
    examples = [
        "convert stack.h5:/raw -o stack.nii.gz --select z=100:300",
        "convert vol_*.nii.gz -o series.nii.gz --stack t",
    ]
    return Subcommand("convert", partial(_run_chain, command="convert"), parameters, description, examples)


def _build_pyramid_command() -> Subcommand:
    reducer_names = tuple(PYRAMID_REDUCERS)
    parameters = [
        click.Argument(
            ["reducer"], metavar="|".join(reducer_names), shell_complete=partial(complete_choice, reducer_names)
        ),
        _make_inputs_argument(),
        *make_options("levels", "factor"),
        make_option("axes", "The axes to downsample. Default: the spatial axes.", section="Levels"),
        *make_options("in_place", *_INPUT_KEYWORDS, "fill", "not_labels"),
        make_option("output", "An .ome.zarr, .ome.tif, .h5, or a name with {level}; for several inputs, {stem} too."),
        *make_options("files_from", *_STORAGE_KEYWORDS, *_RUN_KEYWORDS),
    ]
    description = f"Write a multiscale pyramid in one pass over the input.\n\n{_INPUT_HELP}"
    examples = [
        "pyramid avg stack.h5:/raw -o stack.ome.zarr",
        "pyramid avg slide.tif -o slide.ome.tif --compression gzip",
        "pyramid mode dseg.nii.gz -o 'dseg_{level}.nii.gz' --levels 2",
    ]
    return Subcommand("pyramid", _run_pyramid, parameters, description, examples)


def _build_unpool_command() -> Subcommand:
    grid_section = "Output grid (give one)"
    parameters = [
        click.Argument(["pooled"], type=INPUT_PATH_TYPE),
        make_option("indices", "The index map that max or min wrote."),
        make_option("index_format"),
        make_option("like", "Take the shape and geometry of the reference FILE.", grid_section),
        make_option("shape", "The shape before pooling.", grid_section),
        *make_options(*WINDOW_KINDS, *WINDOW_MODIFIERS),
        make_option("output", f"A {WRITABLE_SUFFIXES_TEXT}."),
        *make_options(*_STORAGE_KEYWORDS, *_RUN_KEYWORDS),
    ]
    description = "Scatter pooled values to their indices, among zeros.\n\nGive the window of the original pooling."
    examples = [
        "max T1w.nii.gz -o peaks.nii.gz -k 2 --indices argmax.nii.gz",
        "unpool peaks.nii.gz --indices argmax.nii.gz --like T1w.nii.gz -k 2 -o unpooled.nii.gz",
    ]
    return Subcommand("unpool", _run_unpool, parameters, description, examples)


def _build_info_command() -> Subcommand:
    parameters = [_make_inputs_argument(), *make_options("files_from", "json")]
    examples = ["info T1w.nii.gz stack.h5", "info --json stack.h5:/raw"]
    return Subcommand("info", _run_info, parameters, "Show axes, spacing and orientation, or list datasets.", examples)


def _build_preview_command() -> Subcommand:
    parameters = [
        _make_inputs_argument(),
        *make_options("select", "overlay", "at", "radiological"),
        make_option("range", "Display range (window/level), from black to white.", section="Image"),
        make_option("output", "The .png to write."),
        *make_options("files_from", "force", "memory", "quiet"),
    ]
    description = "Draw three orthogonal slices of each input as a PNG."
    examples = [
        "preview T1w.nii.gz dseg.nii.gz -o slices.png",
        "preview ct.nii.gz --overlay organs.nii.gz --range -160,240 -o check.png",
        "preview bold.nii.gz --select t=20 --radiological -o volume20.png",
    ]
    return Subcommand("preview", _run_preview, parameters, description, examples)


class _RootCommand(click.Group):
    """The `poolcli` command. It builds a subcommand only on demand, since a run needs just one."""

    def __init__(self, builders: dict[str, Callable[[], Subcommand]]) -> None:
        super().__init__(
            "poolcli",
            help="Downsample, bin, resample, project and measure scans and other large volumes.",
            context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
        )
        self._builders = builders

    def list_commands(self, context: click.Context) -> list[str]:
        return list(self._builders)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name in self._builders:
            return self._builders[name]()
        # Click suggests similar names from the registered commands.
        self.commands = {known_name: build_command() for known_name, build_command in self._builders.items()}
        return None

    def format_epilog(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        examples = [
            "avg T1w.nii.gz -o half.nii.gz -k 2",
            "mode dseg.nii.gz -o dseg_2mm.nii.gz --voxel-size 2",
            "stats pet.nii.gz --by dseg.nii.gz",
            "preview T1w.nii.gz half.nii.gz -o compare.png",
            "max --help",
        ]
        write_examples(formatter, examples)


def build_root_command() -> click.Group:
    """Return the `poolcli` command with all its subcommands."""
    builders: dict[str, Callable[[], Subcommand]] = {
        name: partial(_build_pool_command, reducer, name)
        for reducer in REDUCERS.values()
        for name in (reducer.name, *reducer.aliases)
    }
    builders |= {
        "resample": _build_resample_command,
        "smooth": _build_smooth_command,
        "calc": _build_calc_command,
        "stats": _build_stats_command,
        "convert": _build_convert_command,
        "pyramid": _build_pyramid_command,
        "unpool": _build_unpool_command,
        "info": _build_info_command,
        "preview": _build_preview_command,
    }
    add_version_option = click.version_option(poolcli.__version__, prog_name="poolcli", message="%(prog)s %(version)s")
    return add_version_option(_RootCommand(builders))
