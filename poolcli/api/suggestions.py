"""The errors for an unknown keyword and for a path in place of an array, with what the caller probably meant."""

import os
from collections.abc import Collection, Sequence

from poolcli.errors import UsageError, find_similar_name
from poolcli.formats.locations import parse_path_argument

_MIN_SIMILARITY = 0.75  # difflib's ratio; a lower one pairs unrelated options
# The names of PyTorch, Keras, NumPy, SciPy, scikit-image and xarray, with the keywords that they may mean, best first.
_FOREIGN_KEYWORDS = {
    ("kernel",): ("kernel_size", "pool_size", "block_size", "ksize", "window", "window_size", "window_shape", "k"),
    ("kernel", "factor"): ("factor", "factors", "downscale"),
    ("stride",): ("strides", "step", "s"),
    ("padding",): ("pad", "pads", "pad_width", "p"),
    ("ceil",): ("ceil_mode", "boundary"),
    ("axes",): ("axis", "dim", "dims"),
    ("size", "shape"): ("output_size", "size"),
    ("shape",): ("output_shape", "out_shape", "new_shape"),
    ("voxel_size",): ("zoom", "zooms", "scale_factor", "resolution", "target_spacing", "new_spacing", "pixdim"),
    ("interpolation",): ("order", "mode", "method", "interp"),
    ("like",): ("reference", "ref", "target"),
    ("fill",): ("cval", "fill_value"),
    ("divisor",): ("divisor_override",),
    ("power",): ("norm_type",),
    ("return_indices", "indices"): ("indices", "return_indices"),
    ("reducer",): ("func", "reduction"),
    ("by",): ("labels", "label_image"),
    ("threads",): ("n_jobs", "num_threads", "workers", "num_workers"),
    ("force",): ("overwrite",),
}


class UnknownKeywordError(UsageError, TypeError):
    """A function was called with a keyword that it does not accept."""


def _suggest_keyword(unknown_keyword: str, accepted_keywords: Collection[str]) -> str | None:
    """Return the one of `accepted_keywords` that `unknown_keyword` is another name for or a misspelling of."""
    for keywords, foreign_names in _FOREIGN_KEYWORDS.items():
        matches = [keyword for keyword in keywords if keyword in accepted_keywords]
        if matches and unknown_keyword in foreign_names:
            return matches[0]
    return find_similar_name(unknown_keyword, accepted_keywords, _MIN_SIMILARITY)


def make_unknown_keyword_error(
    function_name: str, unknown_keywords: Sequence[str], accepted_keywords: Collection[str]
) -> UnknownKeywordError:
    """Return the error for a call of `function_name` with `unknown_keywords`, each with its suggestion."""
    descriptions = []
    for keyword in unknown_keywords:
        suggestion = _suggest_keyword(keyword, accepted_keywords)
        descriptions.append(f"{keyword} (did you mean {suggestion}?)" if suggestion else keyword)
    return UnknownKeywordError(f"no such option for {function_name}: {', '.join(descriptions)}")


def validate_not_path(array: object, function_name: str) -> None:
    """Raise UsageError if `array`, the argument of the array function `function_name`, is a path or a URL."""
    if isinstance(array, str | os.PathLike):
        raise UsageError(
            f"{function_name} takes an array, not the path {parse_path_argument(array)}; "
            f"did you mean {function_name}_file(source, output, ...)?"
        )
