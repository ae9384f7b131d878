"""Records of parsed options, built from unparsed values by keyword, and the checks between options that need no file.

Each `parse_` function takes unparsed values by keyword: text from the command, or numbers from the Python API.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from poolcli.errors import Message, Option, UsageError, join_options
from poolcli.options.parsing import (
    AxisSelection,
    Extent,
    Label,
    Length,
    NamedValues,
    Spacing,
    VoxelLength,
    contains_zero,
    parse_integer,
    scale_lengths,
)
from poolcli.options.reducers import REDUCER_KEYWORDS, Reducer, get_reducer, list_reducers_with_option
from poolcli.options.table import (
    DEFAULT_STATISTICS,
    MAX_COMPRESSION_LEVELS,
    POSITION_STATISTICS,
    Keywords,
    get_percentile,
    is_given,
    parse_option,
    validate_choice,
)

INPUT_AXIS = "(the inputs)"  # the axis along which `across` stacks; a plain word might be an axis name in a file
DEFAULT_INTERPOLATION = "default"  # it depends on the input
_SIGMAS_PER_FWHM = math.sqrt(8 * math.log(2))
_MAX_IGNORED_VALUES = 64  # each adds one comparison per voxel
_POOLING_WINDOW_KINDS = ("kernel", "size", "global_", "voxel_size", "shape", "radius", "like", "across")
_UNPOOLING_WINDOW_KINDS = ("kernel", "size", "global_", "voxel_size")
_RESAMPLING_WINDOW_KINDS = ("voxel_size", "shape", "like")
_KERNEL_MODIFIERS = ("stride", "padding", "dilation", "ceil", "sliding")


class WindowOptions(NamedTuple):
    """Which input voxels each output voxel reduces. By default, exactly one."""

    kernel: tuple[int | Length, ...] = ()
    stride: tuple[int | Length, ...] = ()
    padding: tuple[tuple[int, int] | None, ...] = ((0, 0),)  # None is 'same'
    dilation: tuple[int, ...] = (1,)
    ceil: bool = False
    size: tuple[int, ...] = ()
    voxel_size: tuple[Extent, ...] = ()
    shape: tuple[int, ...] = ()  # alone, or with voxel_size
    radius: float | Length | VoxelLength | None = None
    like: bool = False  # a reference file gives the grid
    axes: tuple[int | str, ...] = ()
    interpolation: str | None = None  # set only for resample
    sigma: tuple[Extent, ...] = ()  # set only for smooth

    @property
    def defining_list(self) -> tuple[object, ...]:
        """The longest list that defines the window. Its length selects the axes, unless `axes` is set."""
        return max(self.kernel, self.size, self.voxel_size, self.shape, self.sigma, (self.radius,), key=len)


class ValueOptions(NamedTuple):
    """How the voxels of a window are reduced to one value."""

    reducer: str  # a key of REDUCERS
    ignore: tuple[int | float, ...] = ()
    count_include_pad: bool = False
    divisor: int | None = None
    power: float = 2.0
    ddof: int = 1
    q: float | None = None
    labels: tuple[Label, ...] = ()
    fill: int | float | None = None
    pads_with_zero: bool = False  # outputs outside the input are 0, whatever those without a valid voxel are
    masked: bool = False
    dtype: str | None = None
    index_format: str | None = None  # None unless an index map is requested
    not_labels: bool = False


class LevelOptions(NamedTuple):
    """The levels of a multiscale pyramid."""

    levels: int | None = None  # the number of levels after level 0
    factor: tuple[int, ...] = ()
    axes: tuple[int | str, ...] = ()


class ResourceOptions(NamedTuple):
    """The resources that a job may use. They do not affect its result."""

    memory: int | None = None  # in bytes
    threads: int | None = None
    tile: tuple[int, ...] = ()
    scheduler: str | None = None
    scratch: str | None = None  # a directory


class StorageOptions(NamedTuple):
    """How outputs are written."""

    compression: str | None = None
    compression_level: int | None = None  # of compression
    chunks: tuple[int, ...] = ()
    shards: tuple[int, ...] = ()
    ngff: str | None = None
    channel_names: tuple[str, ...] = ()
    range: tuple[float, float] | None = None  # the display range of a PNG, from black to white
    force: bool = False
    update: bool = False
    resume: bool = False

    @property
    def may_overwrite(self) -> bool:
        """Whether an existing output may be overwritten."""
        return self.force or self.update

    @property
    def skips_up_to_date(self) -> bool:
        """Whether a job whose output is up to date is skipped."""
        return (self.update or self.resume) and not self.force


def parse_window(keywords: Keywords, window_kinds: Sequence[str] = _POOLING_WINDOW_KINDS) -> WindowOptions:
    """Parse the window options. `window_kinds` lists the keywords that define a window in this command."""
    _validate_window_kind(keywords, window_kinds)
    if is_given(keywords, "across"):
        return WindowOptions(size=(1,), axes=(INPUT_AXIS,))
    if is_given(keywords, "sliding"):
        if is_given(keywords, "stride") or is_given(keywords, "padding"):
            raise UsageError(
                t"{Option('sliding')} sets the stride to 1 and the padding to same; "
                t"remove {Option('stride')} and {Option('padding')}"
            )
        keywords = {**keywords, "stride": 1, "padding": "same"}
    window = WindowOptions(
        kernel=parse_option(keywords, "kernel"),
        stride=parse_option(keywords, "stride"),
        padding=parse_option(keywords, "padding"),
        dilation=parse_option(keywords, "dilation"),
        ceil=parse_option(keywords, "ceil"),
        size=(1,) if is_given(keywords, "global_") else parse_option(keywords, "size"),
        voxel_size=parse_option(keywords, "voxel_size"),
        shape=parse_option(keywords, "shape"),
        radius=parse_option(keywords, "radius"),
        like=is_given(keywords, "like"),
        axes=_parse_axes(keywords),
    )
    _validate_positional_lists(window)
    return window


def _validate_window_kind(keywords: Keywords, window_kinds: Sequence[str]) -> None:
    """Raise UsageError unless `keywords` has exactly one of `window_kinds`, and only options that apply to it."""
    given_kinds = [kind for kind in window_kinds if is_given(keywords, kind)]
    if "voxel_size" in given_kinds and "shape" in given_kinds:
        given_kinds.remove("shape")  # together they define one grid
    if "across" in given_kinds and "like" in given_kinds:
        raise UsageError(
            t"give exactly one of {Option('across')} and {Option('like')}: "
            t"first resample the inputs onto one grid, and then reduce across them"
        )
    if len(given_kinds) != 1:
        found = t"; found {join_options(given_kinds)}" if given_kinds else ""
        example = Option(window_kinds[0], 2)
        combination = (
            t"; {Option('voxel_size')} and {Option('shape')} may be combined" if "shape" in window_kinds else ""
        )
        raise UsageError(t"give exactly one of {join_options(window_kinds)}, such as {example}{found}{combination}")
    if "kernel" not in given_kinds and any(is_given(keywords, keyword) for keyword in _KERNEL_MODIFIERS):
        raise UsageError(
            t"{join_options(_KERNEL_MODIFIERS)} go with {Option('kernel')} only, not with {Option(given_kinds[0])}"
        )
    if is_given(keywords, "axes") and given_kinds[0] in ("across", "like"):
        raise UsageError(t"{Option('axes')} does not go with {Option(given_kinds[0])}, which sets the axes; remove it")


def _parse_axes(keywords: Keywords) -> tuple[int | str, ...]:
    axes: tuple[int | str, ...] = parse_option(keywords, "axes")
    if len(set(axes)) < len(axes):
        raise UsageError(t"{Option('axes', keywords['axes'])} names an axis twice; give each axis once")
    return axes


def _validate_positional_lists(window: WindowOptions) -> None:
    """Raise UsageError if the per-axis lists of `window` differ in length, or if its padding is too wide."""
    lists = (window.defining_list, window.voxel_size, window.shape, window.stride, window.padding, window.dilation)
    if any(isinstance(values, NamedValues) for values in lists):
        return  # validated later, against the volume's axes
    lengths = {len(values) for values in lists if len(values) > 1}
    if window.axes:
        lengths.add(len(window.axes))
    if len(lengths) > 1:
        found = " and ".join(map(str, sorted(lengths)))
        raise UsageError(f"lists of {found} values do not match; give one value, or one per pooled axis")
    if not window.kernel:
        return
    for axis in range(max(lengths, default=1)):
        kernel = window.kernel[axis % len(window.kernel)]
        padding = window.padding[axis % len(window.padding)]
        dilation = window.dilation[axis % len(window.dilation)]
        if isinstance(kernel, int) and (problem := describe_invalid_padding(kernel, padding, dilation)):
            raise UsageError(problem)


def describe_invalid_padding(kernel: int, padding: tuple[int, int] | None, dilation: int) -> Message | None:
    """Return an error message if a window of `kernel` voxels would lie entirely in `padding`; otherwise None."""
    span = dilation * (kernel - 1) + 1
    if padding and max(padding) >= span:
        return t"{Option('padding', max(padding))} leaves a window of span {span} empty; use at most {span - 1}"
    return None


def parse_values(keywords: Keywords) -> ValueOptions:
    """Parse the reducer and its options. A true value of `indices` requests an index map."""
    reducer = get_reducer(keywords["reducer"])
    has_index_map = bool(keywords.get("indices"))
    _validate_reducer_options(keywords, reducer, has_index_map)
    has_mask = is_given(keywords, "mask")
    fill = parse_option(keywords, "fill")
    return ValueOptions(
        reducer=reducer.name,
        ignore=parse_ignored(keywords),
        count_include_pad=parse_option(keywords, "count_include_pad"),
        divisor=parse_option(keywords, "divisor"),
        power=parse_option(keywords, "power"),
        ddof=parse_option(keywords, "ddof"),
        q=parse_option(keywords, "q"),
        labels=parse_option(keywords, "labels"),
        fill=0 if fill is None and has_mask else fill,
        masked=has_mask,
        dtype=parse_option(keywords, "dtype"),
        index_format=_parse_index_format(keywords) if has_index_map else None,
        not_labels=parse_option(keywords, "not_labels"),
    )


def _validate_reducer_options(keywords: Keywords, reducer: Reducer, has_index_map: bool) -> None:
    """Raise UsageError if `keywords` has an option of another reducer, or lacks one that is required."""
    for keyword in REDUCER_KEYWORDS:
        is_set = has_index_map if keyword == "indices" else is_given(keywords, keyword)
        if is_set and keyword not in reducer.options:
            reducer_names = " and ".join(list_reducers_with_option(keyword))
            raise UsageError(t"{Option(keyword)} goes with {reducer_names} only, not with {reducer.name}")
    if is_given(keywords, "index_format") and not has_index_map:
        raise UsageError(t"{Option('index_format')} needs an index map; add {Option('indices', 'FILE')}")
    if "q" in reducer.options and not is_given(keywords, "q"):
        raise UsageError(t"{reducer.name} needs {Option('q')}; add {Option('q', 95)}, or any number from 0 to 100")


def _parse_index_format(keywords: Keywords) -> str:
    index_format: str = parse_option(keywords if keywords.get("index_format") else {}, "index_format")
    return index_format


def parse_ignored(keywords: Keywords) -> tuple[int | float, ...]:
    """Parse the values of the voxels to exclude."""
    ignored: tuple[int | float, ...] = parse_option(keywords, "ignore")
    if len(ignored) > _MAX_IGNORED_VALUES:
        raise UsageError(t"{Option('ignore')} takes at most {_MAX_IGNORED_VALUES} values, not {len(ignored)}")
    return ignored


def parse_pooling(keywords: Keywords) -> tuple[WindowOptions, ValueOptions]:
    """Parse the window and the reducer's options, and apply the rules that involve both."""
    window = parse_window(keywords)
    values = parse_values(keywords)
    if values.count_include_pad and (window.like or window.shape or window.radius):
        raise UsageError(
            t"{Option('count_include_pad')} goes with {Option('kernel')}, whose padding it counts; remove it"
        )
    if values.fill is None and (window.like or window.shape):
        # The outside of a label map is background, so every voxel of a window there matches the label 0.
        matches_background = contains_zero(values.labels) and not values.ignore
        values = values._replace(fill=int(matches_background))
    return window, values


def validate_keeps_labels(interpolation: str) -> None:
    """Raise UsageError unless `interpolation` selects input values, as --lost-labels requires."""
    if interpolation not in ("label", "nearest"):
        raise UsageError(t"{Option('lost_labels')} goes with label and nearest only, not with {interpolation}")


def parse_resampling(keywords: Keywords) -> tuple[WindowOptions, ValueOptions]:
    """Parse the options of `resample`. The reducer is a placeholder until the interpolation is known."""
    interpolation = parse_option(keywords, "interpolation") or DEFAULT_INTERPOLATION
    window = parse_window(keywords, _RESAMPLING_WINDOW_KINDS)._replace(interpolation=interpolation)
    if is_given(keywords, "lost_labels") and interpolation != DEFAULT_INTERPOLATION:
        validate_keeps_labels(interpolation)
    values = parse_values({**keywords, "reducer": "avg", "lost_labels": False})
    if interpolation == "cubic" and (values.masked or values.ignore):
        raise UsageError(
            t"cubic interpolation cannot exclude voxels, as {Option('mask' if values.masked else 'ignore')} does; "
            t"use {Option('interpolation', 'linear')}"
        )
    return window, values._replace(pads_with_zero=values.fill is None and bool(window.like or window.shape))


def parse_smoothing(keywords: Keywords) -> tuple[WindowOptions, ValueOptions]:
    """Parse the options of `smooth`. A full width at half maximum is converted to a standard deviation."""
    if is_given(keywords, "sigma") == is_given(keywords, "fwhm"):
        raise UsageError(t"give exactly one of {Option('sigma')} and {Option('fwhm')}, such as {Option('fwhm', '6mm')}")
    sigma = parse_option(keywords, "sigma") or scale_lengths(parse_option(keywords, "fwhm"), 1 / _SIGMAS_PER_FWHM)
    window = WindowOptions(sigma=sigma, axes=_parse_axes(keywords))
    _validate_positional_lists(window)
    return window, parse_values({**keywords, "reducer": "avg"})


def parse_operation(keywords: Keywords) -> tuple[WindowOptions, ValueOptions]:
    """Parse the options of the command in `keywords["command"]`: resample, smooth, or by default a reducer."""
    parsers = {"resample": parse_resampling, "smooth": parse_smoothing}
    return parsers.get(keywords.get("command", ""), parse_pooling)(keywords)


def parse_unpooling(keywords: Keywords) -> tuple[WindowOptions, str]:
    """Parse the window and index format of an unpooling, whose `like` and `shape` describe the output instead."""
    window = parse_window({**keywords, "like": None, "shape": None}, _UNPOOLING_WINDOW_KINDS)
    return window, _parse_index_format(keywords)


def parse_levels(keywords: Keywords) -> LevelOptions:
    """Parse the options that define the levels of a pyramid."""
    factors = parse_option(keywords, "factor")
    if factors and max(factors) == 1:
        raise UsageError(t"{Option('factor')} must be 2 or more on some axis, not {keywords['factor']!r}")
    return LevelOptions(levels=parse_option(keywords, "levels"), factor=factors, axes=_parse_axes(keywords))


def parse_resources(keywords: Keywords) -> ResourceOptions:
    """Parse the options that limit memory and threads."""
    return ResourceOptions(
        memory=parse_option(keywords, "memory"),
        threads=parse_option(keywords, "threads"),
        tile=parse_option(keywords, "tile"),
        scheduler=parse_option(keywords, "scheduler"),
        scratch=parse_option(keywords, "scratch"),
    )


def parse_storage(keywords: Keywords) -> StorageOptions:
    """Parse the options that determine how outputs are written."""
    codec, compression_level = _parse_compression(parse_option(keywords, "compression"))
    return StorageOptions(
        compression=codec,
        compression_level=compression_level,
        chunks=parse_option(keywords, "chunks"),
        shards=parse_option(keywords, "shards"),
        ngff=parse_option(keywords, "ngff"),
        channel_names=parse_option(keywords, "channel_names"),
        range=parse_option(keywords, "range"),
        force=parse_option(keywords, "force"),
        update=parse_option(keywords, "update"),
        resume=parse_option(keywords, "resume"),
    )


def _parse_compression(text: str | None) -> tuple[str | None, int | None]:
    """Return the codec and the level in `text`, such as gzip:6. Each is None if it is absent."""
    if text is None:
        return None, None
    codec, colon, level_text = text.lower().partition(":")
    validate_choice("compression", codec)
    if not colon:
        return codec, None
    max_level = MAX_COMPRESSION_LEVELS[codec]
    try:
        level = parse_integer(level_text)
    except ValueError:
        level = None
    if level is None or level > max_level:
        expected = f"levels 1 to {max_level}" if max_level else "no level"
        raise UsageError(t"{Option('compression', codec)} takes {expected}, not {level_text!r}")
    return codec, level


class InputOptions(NamedTuple):
    """Which voxels of which files form the main input, and the overrides of its axes."""

    select: tuple[AxisSelection, ...] = ()
    stack: str | None = None
    across: bool = False
    spacing: tuple[Spacing, ...] = ()
    axis_names: tuple[str, ...] = ()
    has_crop_to: bool = False  # a file gives a bounding box
    margin: tuple[int | Length, ...] = ()
    orient: str | None = None
    matched_values: tuple[Label, ...] = ()  # of `ignore` and `labels`; matched in each input under its own scaling

    @property
    def stacks_inputs(self) -> bool:
        """Whether all inputs are stacked into one volume."""
        return self.across or self.stack is not None


def parse_inputs(keywords: Keywords) -> InputOptions:
    """Parse the options that define the main input."""
    if is_given(keywords, "across") and is_given(keywords, "stack"):
        raise UsageError(
            t"give {Option('stack')} to keep the inputs along a new axis, "
            t"or {Option('across')} to reduce them; not both"
        )
    if is_given(keywords, "margin") and not is_given(keywords, "crop_to"):
        raise UsageError(t"{Option('margin')} widens a bounding box; add {Option('crop_to', 'FILE')}, or remove it")
    input_labels = () if is_given(keywords, "by") else parse_option(keywords, "labels")
    return InputOptions(
        select=parse_option(keywords, "select"),
        stack=parse_option(keywords, "stack"),
        across=parse_option(keywords, "across"),
        spacing=parse_option(keywords, "spacing"),
        axis_names=parse_option(keywords, "axis_names"),
        has_crop_to=is_given(keywords, "crop_to"),
        margin=parse_option(keywords, "margin"),
        orient=parse_option(keywords, "orient"),
        matched_values=(*parse_ignored(keywords), *input_labels),
    )


class TableOptions(NamedTuple):
    """The statistics of a table, in column order, and their parameters."""

    statistics: tuple[str, ...] = DEFAULT_STATISTICS
    ignore: tuple[int | float, ...] = ()
    ddof: int = 1
    labels: tuple[Label, ...] = ()  # of the label map; by default, all but 0
    is_wide: bool = False  # a column for each region
    unit: str | None = None  # of volumes and coordinates; None is mm, or the file's unit if that is unknown

    @property
    def quantiles(self) -> dict[str, float]:
        """The order statistics, which need all values of a region, each with its quantile from 0 to 1."""
        percentiles = {name: get_percentile(name) for name in self.statistics}
        return {name: percentile / 100 for name, percentile in percentiles.items() if percentile is not None}

    @property
    def averaging_statistics(self) -> list[str]:
        """The statistics that do arithmetic on the values."""
        return [name for name in self.statistics if name in ("mean", "std", "sum") or name in self.quantiles]

    def list_columns(self, coordinate_names: Sequence[str], axis_names: Sequence[str]) -> list[str]:
        """Return the column names of the statistics.

        A position has one column for each of `coordinate_names`, and a bounding box has two for each of `axis_names`.
        """
        columns = []
        for name in self.statistics:
            if name == "bbox":
                columns += [f"bbox_{bound}_{axis}" for bound in ("start", "stop") for axis in axis_names]
            elif name in POSITION_STATISTICS:
                columns += [f"{name}_{coordinate}" for coordinate in coordinate_names]
            else:
                columns.append(name)
        return columns


def parse_table(keywords: Keywords) -> TableOptions:
    """Parse the options that define a table of statistics."""
    statistics = parse_option(keywords, "stats")
    if len(set(statistics)) < len(statistics):
        raise UsageError(t"{Option('stats', keywords['stats'])} names a statistic twice; give each once")
    for keyword in ("labels", "label_names", "wide"):
        if is_given(keywords, keyword) and not is_given(keywords, "by"):
            raise UsageError(t"{Option(keyword)} needs a label map; add {Option('by', 'FILE')}")
    is_wide = parse_option(keywords, "wide")
    if is_wide and (len(statistics) > 1 or statistics[0] in (*POSITION_STATISTICS, "bbox")):
        raise UsageError(
            t"{Option('wide')} takes one statistic with one value per region, not {','.join(statistics)}; "
            t"give one, such as {Option('stats', 'mean')}"
        )
    return TableOptions(
        statistics=statistics,
        ignore=parse_ignored(keywords),
        ddof=parse_option(keywords, "ddof"),
        labels=parse_option(keywords, "labels"),
        is_wide=is_wide,
        unit=parse_option(keywords, "units"),
    )
