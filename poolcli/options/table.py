"""The table of options. The command's flags and help, the Python keywords' documentation and validation come from it.

docs/architecture.md lists the steps of adding an option.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

from poolcli.errors import Option, UsageError
from poolcli.options import parsing
from poolcli.options.reducers import INTERPOLATION_REDUCERS

type Keywords = Mapping[str, Any]  # unparsed option values by Python keyword; a missing key equals None

NGFF_VERSIONS = ("0.4", "0.5", "0.6")
INDEX_FORMATS = ("flat", "array", "coords")
STACK_AXES = ("t", "c", "z")
# By codec; 0 if it has no levels.
MAX_COMPRESSION_LEVELS = {"none": 0, "gzip": 9, "lzf": 0, "zstd": 22, "blosc": 9, "lz4": 0, "lzw": 0}
COMPRESSIONS = tuple(MAX_COMPRESSION_LEVELS)
DEFAULT_STATISTICS = ("voxels", "volume", "mean", "std", "min", "max")
POSITION_STATISTICS = ("centroid", "peak")  # each has one column per coordinate
_NAMED_STATISTICS = (*DEFAULT_STATISTICS, "sum", "median", *POSITION_STATISTICS, "bbox")

# The sections of the command's help.
WINDOW_SECTION = "Window (give one kind; L is 2, x=2,y=2, or 2,2,1 in poolcli info's axis order)"
GRID_SECTION = "Output grid (L is 2, x=2,y=2, or 2,2,1 in poolcli info's axis order)"
GAUSSIAN_SECTION = "Gaussian (give one width; L is 2mm, x=2,y=2mm, or 2,2,1vox in poolcli info's axis order)"
STORAGE_SECTION = "Storage"
RESOURCES_SECTION = "Resources"
MESSAGES_SECTION = "Messages"


class OptionSpec(NamedTuple):
    """The declaration of one option."""

    keyword: str  # in Python; the flag is derived from it
    metavar: str  # the value's placeholder in the command's help; empty for a switch
    help: str  # for the command
    python_help: str = ""  # for the Python functions, if it differs from `help`
    parse: Callable[[Any], Any] | None = None  # None keeps the value as it is
    expected: str = ""  # describes the valid values in an error message
    default: Any = None  # the parsed value of an absent option
    form: Literal["scalar", "list", "per_axis"] = "scalar"  # a per_axis list may name its axes
    choices: tuple[str, ...] = ()  # for shell completion; without `expected`, also the only valid values
    short_flag: str = ""
    is_repeatable: bool = False

    @property
    def is_switch(self) -> bool:
        """Whether the option takes no value on the command line."""
        return not self.metavar


def get_percentile(statistic: str) -> float | None:
    """Return the percentile, from 0 to 100, of a `statistic` such as median or p95; None for any other."""
    if statistic == "median":
        return 50.0
    match = re.fullmatch(r"p(\d+(?:\.\d+)?)", statistic)
    return parsing.parse_percent(match[1]) if match else None


def _parse_statistic(value: Any) -> str:
    name = str.lower(value)
    if name not in _NAMED_STATISTICS and get_percentile(name) is None:
        raise ValueError
    return name


# Constructors for the rows that share a kind of value.
_list_option = partial(OptionSpec, form="list", default=())
_per_axis_option = partial(OptionSpec, metavar="L", form="per_axis", default=())
_counts_option = partial(
    _per_axis_option,
    parse=partial(parsing.parse_axis_list, parsing.parse_integer),
    expected="whole numbers from 1, such as 2 or 2,2,1",
)
_extents_option = partial(
    _per_axis_option,
    parse=partial(parsing.parse_axis_list, parsing.parse_extent),
    expected="whole numbers from 1, or lengths such as 10mm",
)
_positive_integer_option = partial(
    OptionSpec, metavar="N", parse=parsing.parse_integer, expected="a whole number from 1"
)
_nonnegative_integer_option = partial(
    OptionSpec, metavar="N", parse=partial(parsing.parse_integer, minimum=0), expected="a whole number from 0"
)
_switch_option = partial(OptionSpec, metavar="", default=False)

_WINDOW_OPTIONS = (
    _extents_option(
        "kernel",
        short_flag="-k",
        help="Kernel (bin) size, in voxels or like 10mm.",
        python_help='Kernel (bin) size, in voxels or like "10mm". One value, one per axis in array order, or {"z": 2}.',
    ),
    _per_axis_option(
        "voxel_size",
        help="Output spacing: mm, unless um, nm or A follows.",
        python_help='Output spacing, in mm unless a unit follows, as in "0.5um".',
        parse=parsing.parse_lengths,
        expected="sizes above 0, such as 2 or 0.5um",
    ),
    _switch_option(
        "global_",
        help="Global pooling; with --axes, a projection (MIP).",
        python_help="Global pooling; with `axes`, a projection, such as a MIP.",
    ),
    _counts_option("size", help="PyTorch's adaptive pooling; windows may overlap."),
    OptionSpec(
        "like",
        "FILE",
        help="Resample onto the grid of the reference FILE.",
        python_help="A reference file, onto whose grid the input is resampled. For unpooling, the original volume.",
    ),
    _counts_option(
        "shape",
        help="Resample to this shape; with --voxel-size, crop or pad.",
        python_help="Resample the same field of view to this shape; with `voxel_size`, crop or pad around the center. "
        "For unpooling, the shape before pooling.",
    ),
    OptionSpec(
        "radius",
        "R",
        help="Sliding spherical kernel, like 3mm or 1.5vox.",
        python_help='A sliding spherical kernel (structuring element): its radius in voxels, or as "3mm" or "1.5vox".',
        parse=parsing.parse_radius,
        expected="a distance above 0, such as 2, 1.5vox or 3mm",
    ),
    _switch_option(
        "across",
        help="Reduce voxelwise across all inputs.",
        python_help="Reduce voxelwise across a list of inputs, with no window.",
    ),
    _list_option(
        "axes",
        "L",
        help="Axes to pool: numbers, x,y,z,t,c or LR,AP,SI. Default: the spatial axes.",
        python_help='The axes to pool: numbers, names such as "t", or "LR", "AP", "SI". Default: the spatial axes.',
        parse=partial(parsing.parse_list, parsing.parse_axis),
        expected="axis numbers, names or directions, such as 0,1 or t or SI",
    ),
)
_RESAMPLING_OPTIONS = (
    OptionSpec(
        "interpolation",
        "METHOD",
        help="area (antialiased), label, nearest, linear or cubic. Default: area, or label for a label map.",
        choices=tuple(INTERPOLATION_REDUCERS),
    ),
    _list_option(
        "transform",
        "FILE",
        help="With --like: an ITK, ANTs or .lta transform, fsl:FILE, ras:FILE or inverse:FILE. Repeatable.",
        python_help='With `like`: an ITK, ANTs or .lta transform, "fsl:FILE", "ras:FILE" or "inverse:FILE"; '
        "or a list of them, in the order of antsApplyTransforms.",
        is_repeatable=True,
    ),
)
_gaussian_width_option = partial(
    _per_axis_option,
    parse=partial(parsing.parse_lengths, allows_zero=True),
    expected="widths of 0 or more, such as 6mm or 1.5vox",
)
_GAUSSIAN_OPTIONS = (
    _gaussian_width_option("sigma", help="Standard deviation, like 2mm or 1.5vox."),
    _gaussian_width_option("fwhm", help="Full width at half maximum, like 6mm."),
)
_KERNEL_OPTIONS = (
    _switch_option(
        "sliding",
        help="A window at every voxel: -s 1 -p same.",
        python_help='A window at every voxel: the same as stride=1, padding="same".',
    ),
    _extents_option("stride", short_flag="-s", help="Step between windows. Default: the kernel size."),
    _per_axis_option(
        "padding",
        short_flag="-p",
        help="N, BEFORE:AFTER or same. Default: 0.",
        python_help='Voxels of padding on both sides, a (before, after) pair per axis, or "same".',
        parse=partial(parsing.parse_axis_list, parsing.parse_padding),
        expected="N or BEFORE:AFTER (0 or more), or same",
        default=((0, 0),),
    ),
    _counts_option("dilation", short_flag="-d", help="Step between a window's voxels. Default: 1.", default=(1,)),
    _switch_option("ceil", help="Keep a last, partial window."),
)
_INPUT_OPTIONS = (
    OptionSpec(
        "mask",
        "FILE",
        help="Exclude voxels where FILE is 0 or NaN.",
        python_help="Exclude the voxels where this array or file is 0 or NaN.",
    ),
    OptionSpec(
        "select",
        "PARTS",
        help="Crop or index, like t=5:,c=1,z=100:300.",
        python_help='Crop or index the input, as in "t=5:,c=1" or {"t": slice(5, None)}. An index drops its axis.',
        parse=parsing.parse_selection,
        expected="parts such as t=5:,c=1,z=100:300, with no step",
        default=(),
    ),
    OptionSpec(
        "crop_to",
        "FILE",
        help="Crop to the bounding box of FILE's non-zero voxels.",
        python_help="Crop the input to the bounding box of the non-zero voxels of this array, or file on any grid.",
    ),
    _per_axis_option(
        "margin",
        help="Widen that box, in voxels or like 10mm.",
        python_help='Widen the box of `crop_to` on each side, in voxels or like "10mm". One value, or one per axis.',
        parse=partial(parsing.parse_axis_list, parsing.parse_margin),
        expected="whole numbers from 0, or lengths such as 10mm",
    ),
    OptionSpec(
        "orient",
        "CODE",
        help="Reorient: permute and flip the axes, like RAS or LPS.",
        python_help='Permute and flip the spatial axes to these axis codes of nibabel, such as "RAS" or "LPS".',
        parse=parsing.parse_orientation_code,
        expected="three letters, one each of R or L, A or P and S or I, such as RAS",
    ),
    OptionSpec(
        "stack",
        "NAME",
        help="Stack all inputs along a new axis: t, c or z.",
        python_help='Stack a list of inputs along a new axis: "t", "c" or "z".',
        choices=STACK_AXES,
    ),
    _per_axis_option(
        "spacing",
        help="Set or override the voxel size, like 5,2,2um.",
        python_help="Set or override the input's voxel size, in mm unless a unit follows.",
        parse=parsing.parse_spacings,
        expected="sizes above 0, such as 2 or 5,2,2um",
    ),
    OptionSpec(
        "axis_names",
        "NAMES",
        help="Set or override the axis names, like zyxc.",
        parse=parsing.parse_axis_names,
        expected="a different name for each axis, such as zyxc or time,z,y,x",
        default=(),
    ),
)
_VALUE_OPTIONS = (
    _list_option(
        "ignore",
        "V",
        help="Exclude voxels equal to V or nan. Repeatable.",
        python_help="Exclude the voxels that equal this value, or any of these. NaN is allowed.",
        parse=parsing.parse_ignored_values,
        expected="numbers or nan",
        is_repeatable=True,
    ),
    OptionSpec(
        "fill",
        "V",
        help="The output value of an empty window.",
        python_help="The output value of an empty window. With `like`, `shape` or `mask`, the default is 0.",
        parse=parsing.parse_number,
        expected="a number or nan",
    ),
    OptionSpec(
        "dtype",
        "NAME",
        help="Output data type: same, float32, uint8...",
        python_help='The output data type, or "same" for that of the input.',
        parse=parsing.parse_dtype_name,
        expected=f"same or one of {', '.join(parsing.DTYPES)}",
        choices=("same", *parsing.DTYPES),
    ),
    _switch_option("count_include_pad", help="Count the padding in the divisor."),
    _positive_integer_option("divisor", help="Divide by this instead of by the voxel count."),
    OptionSpec(
        "power",
        "P",
        help="The exponent of the norm. Default: 2.",
        parse=parsing.parse_positive_float,
        expected="a finite number above 0",
        default=2.0,
    ),
    _nonnegative_integer_option("ddof", help="Delta degrees of freedom. Default: 1.", default=1),
    OptionSpec(
        "q",
        "P",
        help="The percentile, from 0 to 100.",
        parse=parsing.parse_percent,
        expected="a number from 0 to 100",
    ),
    _list_option(
        "labels",
        "L",
        help="The labels to count, like 3,42,1000-2999. Default: any but 0.",
        python_help='The labels to count, as in [3, range(10, 20)] or "3,10-19". Default: any but 0.',
        parse=parsing.parse_labels,
        expected="numbers or ascending ranges, such as 3,42,1000-2999 or -5--1",
    ),
    _switch_option("lost_labels", help="Report the labels that the output lacks."),
    _switch_option("not_labels", help="Pool the input even if it is marked as a label map."),
)
_EXPRESSION_OPTIONS = (
    _list_option(
        "var",
        "NAME=FILE",
        help="Another volume, by its name in the expression. Repeatable.",
        python_help="Other arrays or files, as a mapping from their names in the expression.",
        is_repeatable=True,
    ),
)
_CHAIN_OPTIONS = (
    _list_option(
        "then",
        "STEP",
        help="Apply one more command to the result, like 'max --radius 2'. Repeatable.",
        python_help='More commands to apply to the result: "max --radius 2", Step("max", radius=2), or a list of them.',
        is_repeatable=True,
    ),
)
_INDEX_MAP_OPTIONS = (
    OptionSpec(
        "indices",
        "FILE",
        help="Also write the index map (argmax or argmin).",
        python_help="The file of the index map (argmax or argmin), which pooling writes and unpooling reads.",
    ),
    _switch_option("return_indices", help="Also return the index map (argmax or argmin), for max and min."),
    OptionSpec(
        "index_format",
        "F",
        help="flat (default; PyTorch), array (ONNX), coords.",
        python_help='The convention of the index map: "flat" (the default, as PyTorch), "array" (as ONNX) or "coords".',
        default="flat",
        choices=INDEX_FORMATS,
    ),
)
_LEVEL_OPTIONS = (
    _nonnegative_integer_option("levels", help="Levels after level 0. Default: until no spatial axis exceeds 256."),
    _counts_option(
        "factor",
        help="Downsampling factor per level. Default: 2; on anisotropic data, 1 on coarse axes at first.",
    ),
    _switch_option("in_place", help="Add the levels to an OME-Zarr input, and keep its level 0 unchanged."),
)
_TABLE_OPTIONS = (
    OptionSpec(
        "by",
        "FILE",
        help="A label map or atlas; each label (ROI) but 0 gets its rows.",
        python_help="A label map or atlas, as an array or a file. Each label (ROI) but 0 gets its rows.",
    ),
    _list_option(
        "stats",
        "LIST",
        help="voxels,volume,mean,std,min,max (the default), sum, median, percentiles like p95, centroid, peak, bbox.",
        parse=partial(parsing.parse_list, _parse_statistic),
        expected=f"{', '.join(_NAMED_STATISTICS)} and percentiles from p0 to p100",
        default=DEFAULT_STATISTICS,
    ),
    _switch_option("wide", help="For one statistic: a column for each region, as in a time-series matrix."),
    OptionSpec(
        "label_names",
        "FILE",
        help="A BIDS dseg.tsv, FreeSurfer LUT or ITK-SNAP label file. Default: a _dseg.tsv beside the label map.",
    ),
    OptionSpec(
        "units",
        "UNIT",
        help="The unit of volumes and coordinates, like um. Default: mm.",
        parse=parsing.parse_length_unit,
        expected="a unit of length, such as mm, um or nm",
        choices=("m", "cm", "mm", "um", "nm", "angstrom"),
    ),
)
_IMAGE_OPTIONS = (
    OptionSpec("overlay", "FILE", help="Outline this label map or mask over each input."),
    OptionSpec(
        "at",
        "X,Y,Z",
        help="World coordinates of the slices: mm, unless a unit follows.",
        parse=parsing.parse_world_position,
        expected="X,Y,Z, such as -30,12,4.5",
        default=(),
    ),
    _switch_option("radiological", help="Show the subject's left on the right."),
)
_FILE_OPTIONS = (
    OptionSpec("output", "OUTPUT", short_flag="-o", help="The file to write."),
    OptionSpec("files_from", "FILE", help="Read input paths from FILE or -, one per line."),
    _switch_option("force", short_flag="-f", help="Overwrite existing outputs."),
    _switch_option("update", help="Skip up-to-date outputs; overwrite the rest."),
    _switch_option("sidecars", help="Also write updated BIDS .json, .bval and .bvec."),
    OptionSpec(
        "range",
        "LOW,HIGH",
        help="Display range (window/level) of a .png.",
        python_help="The display range (window/level) of a PNG output, from black to white, such as (-160, 240).",
        parse=parsing.parse_value_range,
        expected="LOW,HIGH, such as -160,240",
    ),
)
_STORAGE_OPTIONS = (
    OptionSpec(
        "compression",
        "NAME",
        help=f"The codec: {', '.join(COMPRESSIONS)}; gzip:6 sets a level.",
        parse=str,
        expected="NAME or NAME:LEVEL",
        choices=COMPRESSIONS,
    ),
    _counts_option("chunks", help="The chunk shape of HDF5 and Zarr output."),
    _counts_option("shards", help="The shard shape of Zarr output."),
    OptionSpec("ngff", "V", help="The OME-Zarr version: 0.4, 0.5 (default) or 0.6.", parse=str, choices=NGFF_VERSIONS),
    _list_option(
        "channel_names",
        "A,B",
        help="A name for each channel of OME output.",
        parse=partial(parsing.parse_list, str.strip),
        expected="names",
    ),
    _switch_option("resume", help="Continue an interrupted run into Zarr."),
)
_RESOURCE_OPTIONS = (
    OptionSpec(
        "memory",
        "SIZE",
        help="Memory limit of the whole process, like 256M or 4G.",
        python_help='The limit on working memory, in bytes or as "256M".',
        parse=parsing.parse_byte_count,
        expected="a size such as 512M, 4G or 1.5GiB",
    ),
    _positive_integer_option("threads", help="Thread count. Default: the CPUs that this process may use."),
    OptionSpec(
        "scratch",
        "DIR",
        help="The directory for scratch files. Default: that of the output.",
        parse=parsing.parse_existing_directory,
        expected="an existing directory",
    ),
    OptionSpec("scheduler", "ADDRESS", help="Run on the dask.distributed scheduler at this address."),
    _counts_option("tile", help="Output voxels per step, on each pooled axis."),
)
_MESSAGE_OPTIONS = (
    _switch_option(
        "dry_run", help="Print the plan and write nothing.", python_help="Write nothing; put the plan in the report."
    ),
    _switch_option("json", help="Print one JSON line per input."),
    _switch_option(
        "quiet",
        short_flag="-q",
        help="No summary and no progress bar.",
        python_help="Has no effect, since the functions print nothing.",
    ),
)
SECTIONS: dict[str, tuple[OptionSpec, ...]] = {
    WINDOW_SECTION: _WINDOW_OPTIONS,
    "With -k": _KERNEL_OPTIONS,
    "Resampling": _RESAMPLING_OPTIONS,
    GAUSSIAN_SECTION: _GAUSSIAN_OPTIONS,
    "Expression": _EXPRESSION_OPTIONS,
    "Levels": _LEVEL_OPTIONS,
    "Table": _TABLE_OPTIONS,
    "Image": _IMAGE_OPTIONS,
    "Input": _INPUT_OPTIONS,
    "Values": _VALUE_OPTIONS,
    "Index map": _INDEX_MAP_OPTIONS,
    "Chain": _CHAIN_OPTIONS,
    "Files": _FILE_OPTIONS,
    STORAGE_SECTION: _STORAGE_OPTIONS,
    RESOURCES_SECTION: _RESOURCE_OPTIONS,
    MESSAGES_SECTION: _MESSAGE_OPTIONS,
}
OPTIONS = {spec.keyword: spec for specs in SECTIONS.values() for spec in specs}
UNSET_VALUES = {keyword: False if spec.is_switch else None for keyword, spec in OPTIONS.items()}  # before parsing


def is_given(keywords: Keywords, keyword: str) -> bool:
    """Return whether `keywords` has a value for the option `keyword`. A switch counts only if it is true.

    The command has an empty tuple for a repeatable option that is absent.
    """
    value = keywords.get(keyword)
    if OPTIONS[keyword].is_repeatable and isinstance(value, tuple):
        return bool(value)
    return bool(value) if OPTIONS[keyword].is_switch else value is not None


def parse_option(keywords: Keywords, keyword: str) -> Any:
    """Return the parsed value of the option `keyword`, or its default. Raise UsageError if the value is invalid."""
    spec = OPTIONS[keyword]
    value = keywords.get(keyword)
    if value is None:
        return spec.default
    if spec.is_switch:
        return bool(value)
    if spec.form != "scalar" and isinstance(value, tuple) and len(value) == 1 and isinstance(value[0], str):
        value = value[0]  # a repeatable option that is given once
    if spec.parse is not None:
        value = _apply_parser(spec, spec.parse, value)
    if spec.choices and not spec.expected:
        validate_choice(keyword, value)
    return value


def _apply_parser(spec: OptionSpec, parse: Callable[[Any], Any], value: Any) -> Any:
    """Return `parse(value)`, allowing for named axes, and convert its failure to a UsageError."""
    has_named_axes = isinstance(value, Mapping) or (isinstance(value, str) and "=" in value)
    expected = spec.expected
    if spec.form == "per_axis" and has_named_axes:
        parse = partial(parsing.parse_named_values, parse)
        expected = f"one AXIS=VALUE for each axis, with {expected}"
    try:
        return parse(value)
    except ValueError, TypeError, OverflowError:
        raise UsageError(t"{Option(spec.keyword)} takes {expected}, not {value!r}") from None


def validate_choice(keyword: str, value: object) -> None:
    """Raise UsageError unless `value` is one of the choices of the option `keyword`."""
    choices = OPTIONS[keyword].choices
    if value not in choices:
        raise UsageError(t"{Option(keyword)} must be one of {', '.join(choices)}, not {value!r}")
