"""The table of reducers. A reducer's row defines everything except its arithmetic, which is in kernels/."""

from typing import Literal, NamedTuple

from poolcli.errors import UsageError

# For type checkers; a test checks these against the table.
type ReducerName = Literal[
    "max", "min", "avg", "mean", "sum", "lp", "median", "mode", "std", "var", "snr", "percentile", "fraction"
]
type PyramidReducerName = Literal["max", "min", "avg", "mean", "mode"]


class Reducer(NamedTuple):
    """A function that reduces the voxels of a window to one value."""

    name: str
    summary: str  # for --help
    examples: tuple[str, ...]  # command-line arguments, for --help
    # The default output dtype: that of the input, since the result is one of the window's values;
    # a float; or one that is wide enough for the window's sum.
    result_kind: Literal["selected", "float", "total"]
    aliases: tuple[str, ...] = ()
    options: tuple[str, ...] = ()  # the keywords that only some reducers accept
    # The algorithm for a window that is too large for one kernel call: mergeable states, a sort, or value counts.
    large_window_algorithm: Literal["states", "sorting", "counting"] = "states"
    supports_partial_voxels: bool = True  # it accepts windows that cover fractions of voxels
    preserves_units: bool = True  # a window of equal values gives that value, so units and ranges remain valid
    conserves_sum: bool = False  # the sum of the outputs must equal that of the inputs
    is_categorical: bool = False  # values are categorical: an RGB color is one value, and a PNG colors each label
    reduces_label_matches: bool = False  # it reduces only whether each voxel equals one of some labels
    supports_pyramids: bool = False  # `pyramid` accepts it

    @property
    def has_mergeable_state(self) -> bool:
        """Whether a window reduces to a state of fixed size, which merges with that of another window."""
        return self.large_window_algorithm == "states"

    @property
    def counts_values(self) -> bool:
        """Whether a large window is reduced by counting each distinct value."""
        return self.large_window_algorithm == "counting"

    @property
    def accepts_label_maps(self) -> bool:
        """Whether its result is meaningful on a label map."""
        return self.result_kind == "selected" or self.reduces_label_matches


_REDUCER_ROWS = (
    Reducer(
        name="max",
        summary="Maximum of each window: max pooling, dilate, or MIP.",
        examples=(
            "stack.h5:/raw -o small.h5 -k 3 -s 2 -p 1 --indices argmax.h5",
            "angio.nii.gz -o mip.png --global --axes SI",
        ),
        result_kind="selected",
        options=("indices",),
        supports_pyramids=True,
    ),
    Reducer(
        name="min",
        summary="Minimum of each window: erode, or minimum projection.",
        examples=(
            "swi.nii.gz -o slab.nii.gz -k 10mm -s 1 -p same --axes SI",
            "mask.nii.gz -o eroded.nii.gz -k 3 -s 1 -p 1",
        ),
        result_kind="selected",
        options=("indices",),
        supports_pyramids=True,
    ),
    Reducer(
        name="avg",
        summary="Mean of each window: bin, downsample, or project (alias: mean).",
        examples=(
            "T1w.nii.gz -o half.nii.gz -k 2",
            "bold.nii.gz -o mean.nii.gz --global --axes t",
            "scans/*.nii.gz -o 'out/{stem}_2mm.nii.gz' --voxel-size 2",
        ),
        result_kind="float",
        aliases=("mean",),
        options=("count_include_pad", "divisor"),
        supports_pyramids=True,
    ),
    Reducer(
        name="sum",
        summary="Sum of each window: bin, or project. Exact for integers.",
        examples=("stack.h5:/raw -o binned.h5 -k 2,2", "mask.nii.gz -o count.npy --global"),
        result_kind="total",
        preserves_units=False,
        conserves_sum=True,
    ),
    Reducer(
        name="lp",
        summary="Lp norm of each window.",
        examples=("features.npy -o norms.npy -k 2", "features.npy -o cubic.npy -k 3 -s 2 --power 3"),
        result_kind="float",
        options=("power",),
        supports_partial_voxels=False,
        preserves_units=False,
    ),
    Reducer(
        name="median",
        summary="Median of each window: median filter.",
        examples=(
            "T1w.nii.gz -o denoised.nii.gz -k 3 -s 1 -p same --dtype same",
            "bold.nii.gz -o median.nii.gz --global --axes t",
        ),
        result_kind="float",
        large_window_algorithm="sorting",
        supports_partial_voxels=False,
    ),
    Reducer(
        name="mode",
        summary="Most frequent value (majority vote), for label maps.",
        examples=(
            "dseg.nii.gz -o dseg_2mm.nii.gz --voxel-size 2 --lost-labels",
            "stack.h5:/labels -o labels.h5 -k 4",
        ),
        result_kind="selected",
        options=("lost_labels",),
        large_window_algorithm="counting",
        is_categorical=True,
        supports_pyramids=True,
    ),
    Reducer(
        name="fraction",
        summary="Fraction of each window with some labels: partial volume.",
        examples=(
            "aseg.nii.gz -o cortex.nii.gz --labels 3,42 --like pet.nii.gz",
            "sub-*/lesion.nii.gz -o overlap.nii.gz --across",
        ),
        result_kind="float",
        options=("labels",),
        preserves_units=False,
        reduces_label_matches=True,
    ),
    Reducer(
        name="std",
        summary="Standard deviation of each window.",
        examples=("bold.nii.gz -o tstd.nii.gz --global --axes t", "T1w.nii.gz -o texture.nii.gz --radius 3mm"),
        result_kind="float",
        options=("ddof",),
        supports_partial_voxels=False,
        preserves_units=False,
    ),
    Reducer(
        name="var",
        summary="Variance of each window.",
        examples=("sub-*/gm.nii.gz -o variance.nii.gz --across", "stack.h5:/raw -o noise.h5 -k 4 --ddof 0"),
        result_kind="float",
        options=("ddof",),
        supports_partial_voxels=False,
        preserves_units=False,
    ),
    Reducer(
        name="snr",
        summary="Mean divided by standard deviation: SNR, or tSNR.",
        examples=("bold.nii.gz -o tsnr.nii.gz --select t=5: --global --axes t --mask brain.nii.gz",),
        result_kind="float",
        options=("ddof",),
        supports_partial_voxels=False,
        preserves_units=False,
    ),
    Reducer(
        name="percentile",
        summary="Percentile of each window.",
        examples=("angio.nii.gz -o robust_mip.png --q 99 --global --axes SI",),
        result_kind="float",
        options=("q",),
        large_window_algorithm="sorting",
        supports_partial_voxels=False,
    ),
)
REDUCERS = {reducer.name: reducer for reducer in _REDUCER_ROWS}
# The reducer whose rules for types, scaling and label maps each method of `resample` follows.
INTERPOLATION_REDUCERS = {"area": "avg", "label": "mode", "nearest": "max", "linear": "avg", "cubic": "avg"}
PYRAMID_REDUCERS = {name: REDUCERS[name] for name in sorted(REDUCERS) if REDUCERS[name].supports_pyramids}
REDUCER_KEYWORDS = tuple(dict.fromkeys(keyword for reducer in _REDUCER_ROWS for keyword in reducer.options))


def get_reducer(name: str, candidates: dict[str, Reducer] = REDUCERS, description: str = "the reducer") -> Reducer:
    """Return the one of `candidates` with this `name` or alias. `description` is the subject of the UsageError."""
    for reducer in candidates.values():
        if name in (reducer.name, *reducer.aliases):
            return reducer
    raise UsageError(f"{description} must be one of {', '.join(candidates)}, not {name!r}")


def get_pyramid_reducer(name: str) -> Reducer:
    """Return the reducer with this `name` or alias. Raise UsageError unless `pyramid` accepts it."""
    return get_reducer(name, PYRAMID_REDUCERS, "a pyramid's reducer")


def list_reducers_with_option(keyword: str) -> list[str]:
    """Return the names of the reducers that accept the reducer-specific option `keyword`."""
    return [name for name, reducer in REDUCERS.items() if keyword in reducer.options]
