"""Adapts Python calls to jobs: the types and documentation of keywords, and the conversion of arrays to sources."""

import functools
import inspect
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, SupportsIndex, TypedDict, get_args

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from poolcli.api.kinds import convert_from_tensor, is_masked_array, is_tensor, is_xarray, validate_not_dataset
from poolcli.api.suggestions import make_unknown_keyword_error
from poolcli.errors import PoolError, UsageError, add_error_context
from poolcli.formats.locations import Location, parse_input_location, parse_url
from poolcli.formats.metadata.attributes import apply_axis_names
from poolcli.model.axis_options import override_axis_names, override_spacing
from poolcli.model.boxes import Array, AxisOrder, convert_to_ndarray
from poolcli.model.volume import VolumeMetadata
from poolcli.options.records import parse_inputs
from poolcli.options.reducers import REDUCER_KEYWORDS, list_reducers_with_option
from poolcli.options.steps import Step, list_then_steps
from poolcli.options.table import OPTIONS, UNSET_VALUES, Keywords
from poolcli.runtime import system

if TYPE_CHECKING:
    from poolcli.formats.base import Source

type Path = str | os.PathLike[str]
# Any list may also be command-line text, such as "2,2,1". A list with a value per axis may be a mapping.
type PerAxis[Value] = Value | str | Sequence[Value | str] | Mapping[str, Value | str] | Mapping[int, Value | str]
type Counts = PerAxis[SupportsIndex] | NDArray[np.integer[Any]]
type Numbers = PerAxis[float | np.number[Any]] | NDArray[Any]
type Labels = Numbers | Sequence[float | str | range]
type Padding = PerAxis[SupportsIndex | Sequence[SupportsIndex]]
type IndexFormat = Literal["flat", "array", "coords"]
type Names = str | Sequence[str]
type Selection = str | Mapping[str, int | slice | str] | Mapping[int, int | slice | str]
type PathOrArray = Path | ArrayLike | Sliceable

_INPUT_PARAMETERS = ("array", "source", "sources", "values", "pooled")  # the names of a function's main input


class Sliceable(Protocol):
    """An array of NumPy, h5py, zarr, dask, xarray or a similar library."""

    @property
    def shape(self) -> tuple[Any, ...]: ...
    @property
    def dtype(self) -> Any: ...
    def __getitem__(self, index: Any, /) -> Any: ...


# Each key of these dictionaries has a row in the table of options.
class _WindowKeywords(TypedDict, total=False):
    kernel: Counts | None
    stride: Counts | None
    padding: Padding | None
    dilation: Counts | None
    ceil: bool
    sliding: bool
    size: Counts | None
    global_: bool
    voxel_size: Numbers | None
    shape: Counts | None
    axes: Counts | None
    index_format: IndexFormat | None


class _InputKeywords(TypedDict, total=False):
    mask: PathOrArray | None
    select: Selection | None
    crop_to: PathOrArray | None
    margin: Counts | None
    orient: str | None
    stack: Literal["t", "c", "z"] | None
    spacing: Numbers | None
    axis_names: Names | None
    ignore: Numbers | None


class _ResourceKeywords(TypedDict, total=False):
    memory: int | str | None
    threads: int | None
    tile: Counts | None


class _FileJobKeywords(_ResourceKeywords, total=False):
    force: bool
    update: bool
    scheduler: str | None
    scratch: Path | None
    dry_run: bool
    quiet: bool


class _VolumeFileKeywords(_FileJobKeywords, total=False):
    resume: bool
    compression: str | None
    chunks: Counts | None
    shards: Counts | None
    ngff: Literal["0.4", "0.5", "0.6"] | None
    channel_names: Names | None


class _TableKeywords(_InputKeywords, total=False):
    by: PathOrArray | None
    stats: Names | None
    wide: bool
    labels: Labels | None
    label_names: Path | None
    units: str | None
    ddof: int | None


class _ChainKeywords(_InputKeywords, total=False):
    then: str | Step | Sequence[str | Step] | None


class PoolKeywords(_WindowKeywords, _ChainKeywords, _ResourceKeywords, total=False):
    """The options of `pool`."""

    radius: float | str | None
    like: Path | Sliceable | None
    transform: Path | Sequence[Path] | None
    across: bool
    dtype: DTypeLike | None
    count_include_pad: bool
    divisor: int | None
    power: float | None
    ddof: int | None
    q: float | None
    labels: Labels | None
    fill: float | None
    not_labels: bool
    scratch: Path | None


class _WeightedMeanKeywords(_ChainKeywords, _ResourceKeywords, total=False):
    axes: Counts | None
    dtype: DTypeLike | None
    fill: float | None
    not_labels: bool
    scratch: Path | None


class ResampleKeywords(_WeightedMeanKeywords, total=False):
    """The options of `resample`."""

    voxel_size: Numbers | None
    shape: Counts | None
    like: Path | Sliceable | None
    interpolation: Literal["area", "label", "nearest", "linear", "cubic"] | None
    transform: Path | Sequence[Path] | None


class SmoothKeywords(_WeightedMeanKeywords, total=False):
    """The options of `smooth`."""

    sigma: Numbers | None
    fwhm: Numbers | None


class CalcKeywords(_ChainKeywords, _ResourceKeywords, total=False):
    """The options of `calc`."""

    var: Mapping[str, PathOrArray] | Names | None
    dtype: DTypeLike | None
    fill: float | None
    scratch: Path | None


class UnpoolKeywords(_WindowKeywords, _ResourceKeywords, total=False):
    """The options of `unpool`."""

    like: ArrayLike | Sliceable | None
    spacing: Numbers | None


class StatsKeywords(_TableKeywords, _ResourceKeywords, total=False):
    """The options of `stats`."""

    scheduler: str | None
    scratch: Path | None


class ConvertFileKeywords(_ChainKeywords, _VolumeFileKeywords, total=False):
    """The options of `convert_file`."""

    fill: float | None
    dtype: DTypeLike | None
    sidecars: bool
    range: Numbers | None


class PoolFileKeywords(PoolKeywords, ConvertFileKeywords, total=False):
    """The options of `pool_file`."""

    indices: Path | None
    lost_labels: bool


class ResampleFileKeywords(ResampleKeywords, ConvertFileKeywords, total=False):
    """The options of `resample_file`."""

    lost_labels: bool


class SmoothFileKeywords(SmoothKeywords, ConvertFileKeywords, total=False):
    """The options of `smooth_file`."""


class CalcFileKeywords(CalcKeywords, ConvertFileKeywords, total=False):
    """The options of `calc_file`."""


class UnpoolFileKeywords(_WindowKeywords, _VolumeFileKeywords, total=False):
    """The options of `unpool_file`."""

    like: Path | None


class PyramidFileKeywords(_InputKeywords, _VolumeFileKeywords, total=False):
    """The options of `pyramid_file`."""

    in_place: bool
    levels: int | None
    factor: Counts | None
    axes: Counts | None
    fill: float | None
    not_labels: bool


class StatsFileKeywords(_TableKeywords, _FileJobKeywords, total=False):
    """The options of `stats_file`."""


def export_function[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wrap an API `function` whose last parameter is `**options: Unpack[...]`.

    The wrapper rejects unknown keywords, and its errors name options as keywords instead of flags.
    Its signature and docstring list every option.
    """
    signature = _expand_signature(function)
    accepted_keywords = frozenset(signature.parameters)
    input_parameter = next(name for name in signature.parameters if name in _INPUT_PARAMETERS)

    @functools.wraps(function)
    def wrapper(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if not keywords.keys() <= accepted_keywords:
            if "global" in keywords:  # the flag's name, which only ** can pass
                keywords["global_"] = keywords.pop("global")
            if unknown_keywords := sorted(keywords.keys() - accepted_keywords):
                raise make_unknown_keyword_error(function.__name__, unknown_keywords, accepted_keywords)
        try:
            system.validate_platform()
            # Any option can be given a URL, and its error would otherwise quote the URL's credentials.
            keywords.update({name: parse_url(value) for name, value in keywords.items() if isinstance(value, str)})
            if not isinstance(keywords.get("crop_to"), str | os.PathLike | None):
                keywords["crop_to"] = _wrap_array(keywords["crop_to"], "the array in crop_to")
            main_input = arguments[0] if arguments else keywords.get(input_parameter)
            if isinstance(main_input, list | tuple) and main_input:
                main_input = main_input[0]
            if type(main_input) is not np.ndarray and is_xarray(main_input):
                keywords.update(_align_xarrays(main_input, keywords))
            return function(*arguments, **keywords)
        except PoolError as error:
            error.switch_to_keywords()
            raise

    vars(wrapper)["__signature__"] = signature
    wrapper.__doc__ = f"{inspect.getdoc(function)}\n\nKeywords:\n{_format_keyword_help(signature)}"
    return wrapper


def _align_xarrays(main_input: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """Return `keywords` with the dimensions of the xarray `main_input` on each xarray in `mask`, `by` and `var`."""
    from poolcli.api.xarray_inputs import align_dimensions

    def align_value(value: Any, keyword: str) -> Any:
        if isinstance(value, Step):
            return Step(value.command, value.expression, **_align_xarrays(main_input, value.options))
        return align_dimensions(value, main_input, keyword) if is_xarray(value) else value

    aligned = {name: align_value(value, name) if name in ("mask", "by") else value for name, value in keywords.items()}
    if isinstance(variables := keywords.get("var"), Mapping):
        aligned["var"] = {name: align_value(value, "var") for name, value in variables.items()}
    if steps := list_then_steps(keywords):
        aligned["then"] = [align_value(step, "then") for step in steps]
    return aligned


def _expand_signature(function: Callable[..., object]) -> inspect.Signature:
    """Return the signature of `function` with one keyword-only parameter for each key of its `**options`."""
    signature = inspect.signature(function)
    *parameters, options_parameter = signature.parameters.values()
    (typed_dict,) = get_args(options_parameter.annotation)
    annotations = typed_dict.__annotations__
    for keyword in sorted(annotations, key=list(OPTIONS).index):
        parameter = inspect.Parameter(
            keyword, inspect.Parameter.KEYWORD_ONLY, default=UNSET_VALUES[keyword], annotation=annotations[keyword]
        )
        parameters.append(parameter)
    return signature.replace(parameters=parameters)


def _format_keyword_help(signature: inspect.Signature) -> str:
    """Return one line of documentation for each keyword-only parameter of `signature`."""
    has_reducer = "reducer" in signature.parameters
    lines = []
    for keyword, parameter in signature.parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            description = OPTIONS[keyword].python_help or OPTIONS[keyword].help
            if has_reducer and keyword in REDUCER_KEYWORDS:
                description += f" For {', '.join(list_reducers_with_option(keyword))} only."
            lines.append(f"    {keyword}: {description}\n")
    return "".join(lines)


def is_lazy_array(array: object) -> bool:
    """Return whether converting `array` to NumPy might read a whole file."""
    if isinstance(array, np.ndarray) or not isinstance(getattr(array, "dtype", None), np.dtype):
        return False
    return (hasattr(array, "chunks") or hasattr(array, "is_proxy")) and not _is_loaded_xarray(array)


def _is_loaded_xarray(array: Any) -> bool:
    return is_xarray(array) and bool(array.variable._in_memory)


def convert_to_numpy(array: Any) -> Array:
    """Return `array` as a NumPy array, without a copy if it is in memory. A masked element is an error."""
    if type(array) is np.ndarray:
        return array
    if is_tensor(array):
        return convert_from_tensor(array)
    validate_not_dataset(array)
    if isinstance(array, list | tuple) and any(map(is_masked_array, array)):
        array = np.ma.asarray(array)  # np.asarray would drop the masks of the rows
    return convert_to_ndarray(array)


def _get_memory_order(array: Array) -> AxisOrder:
    """Return the axes of `array` by decreasing stride."""
    if array.flags.c_contiguous:
        return tuple(range(array.ndim))
    # The position of an axis of length 1 has no effect, and a broadcast axis is best read outermost.
    return tuple(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis] or math.inf)))


def describe_array(array: Any) -> VolumeMetadata:
    """Return the metadata of a NumPy `array`, of an xarray, or of a lazy array, which is assumed to be in C order."""
    data = array.values if _is_loaded_xarray(array) else array
    order = _get_memory_order(data) if isinstance(data, np.ndarray) else ()
    if not all(isinstance(length, int | np.integer) for length in array.shape):
        raise PoolError(f"cannot pool an array whose shape is not known, {array.shape}; compute its chunk sizes first")
    volume = VolumeMetadata.from_shape(data.shape, data.dtype, order)
    if not is_xarray(array):  # an xarray.Variable has names but no coordinates
        dimensions = getattr(array, "dims", ())
        return apply_axis_names(volume, list(map(str, dimensions))) if isinstance(dimensions, tuple) else volume
    from poolcli.api.xarray_inputs import apply_dimensions

    return apply_dimensions(volume, array)


def override_metadata(volume: VolumeMetadata, keywords: Keywords) -> VolumeMetadata:
    """Return `volume` with the axis names and the spacing in `keywords`."""
    input_options = parse_inputs(keywords)
    return override_spacing(override_axis_names(volume, input_options.axis_names), input_options.spacing)


def wrap_described_array(data: Array, volume: VolumeMetadata) -> Source:
    """Return a source for `data`, whose metadata is `volume`."""
    from poolcli.formats.arrays import ArraySource

    return ArraySource(data, volume, Location("the array"))


def _wrap_array(array: Any, display_name: str = "the array") -> Source:
    """Return a source for `array` without reading it. `display_name` replaces a path in messages."""
    from poolcli.formats.arrays import ArraySource, LazySource
    from poolcli.formats.base import Source

    if isinstance(array, Source):
        return array
    location = Location(display_name)
    with add_error_context(display_name):
        if is_lazy_array(array):
            return LazySource(array, describe_array(array), location)
        data = convert_to_numpy(array)
        volume = describe_array(array if is_xarray(array) else data)
    return ArraySource(data, volume, location, mapped_file=getattr(array, "filename", None))


def resolve_inputs(inputs: Any, is_list: bool) -> list[Location | Source]:
    """Return a location for each path and a source for each array in `inputs`, a function's first argument.

    Unless `is_list` is true, a sequence is the data of a single array.
    """
    if not is_list or not isinstance(inputs, Sequence) or isinstance(inputs, str):
        return [parse_input_location(inputs) if isinstance(inputs, str | os.PathLike) else _wrap_array(inputs)]
    if not inputs:
        raise UsageError("the list of inputs is empty")
    return [
        parse_input_location(item) if isinstance(item, str | os.PathLike) else _wrap_array(item, f"array {index}")
        for index, item in enumerate(inputs)
    ]


def wrap_auxiliary_arrays(keywords: Keywords) -> dict[str, Any]:
    """Return a copy of `keywords` with a source for each array in `mask`, `by`, `like` or `var`, in steps too."""
    wrapped = dict(keywords)
    for keyword in ("mask", "by", "like"):
        if not isinstance(keywords.get(keyword), str | os.PathLike | None):
            wrapped[keyword] = _wrap_array(keywords[keyword], f"the array in {keyword}")
    if isinstance(variables := keywords.get("var"), Mapping):
        wrapped["var"] = {
            name: value if isinstance(value, str | os.PathLike) else _wrap_array(value, f"the array in var[{name!r}]")
            for name, value in variables.items()
        }
    if steps := list_then_steps(keywords):
        wrapped["then"] = [
            Step(step.command, step.expression, **wrap_auxiliary_arrays(step.options))
            if isinstance(step, Step)
            else step
            for step in steps
        ]
    return wrapped
