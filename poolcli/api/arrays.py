"""The Python functions on arrays. Each returns the kind of array that it was given."""

# A preserved array is also array-like, so each overload for one precedes a general one that it overlaps.
# mypy: disable-error-code="overload-overlap"

from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

from numpy.typing import ArrayLike

from poolcli.api.adapters import (
    PoolKeywords,
    ResampleKeywords,
    Sliceable,
    SmoothKeywords,
    UnpoolKeywords,
    export_function,
)
from poolcli.api.dispatch import add_array_error_context, pool_array
from poolcli.api.kinds import PreservedArray
from poolcli.api.unpooling import unpool_array
from poolcli.model.boxes import Array
from poolcli.options.reducers import ReducerName

# A list of arrays requires `stack` or `across`.
type _PoolInput = ArrayLike | Sliceable | PreservedArray | Sequence[Sliceable | PreservedArray]


@overload
def pool[Kind: PreservedArray](
    array: Kind | Sequence[Kind],
    reducer: ReducerName,
    *,
    return_indices: Literal[False] = False,
    **options: Unpack[PoolKeywords],
) -> Kind: ...
@overload
def pool(
    array: _PoolInput, reducer: ReducerName, *, return_indices: Literal[False] = False, **options: Unpack[PoolKeywords]
) -> Array: ...
@overload
def pool[Kind: PreservedArray](
    array: Kind | Sequence[Kind],
    reducer: ReducerName,
    *,
    return_indices: Literal[True],
    **options: Unpack[PoolKeywords],
) -> tuple[Kind, Kind]: ...
@overload
def pool(
    array: _PoolInput, reducer: ReducerName, *, return_indices: Literal[True], **options: Unpack[PoolKeywords]
) -> tuple[Array, Array]: ...
@overload
def pool[Kind: PreservedArray](
    array: Kind | Sequence[Kind], reducer: ReducerName, *, return_indices: bool, **options: Unpack[PoolKeywords]
) -> Kind | tuple[Kind, Kind]: ...
@overload
def pool(
    array: _PoolInput, reducer: ReducerName, *, return_indices: bool, **options: Unpack[PoolKeywords]
) -> Array | tuple[Array, Array]: ...
@export_function
def pool(
    array: _PoolInput, reducer: ReducerName, *, return_indices: bool = False, **options: Unpack[PoolKeywords]
) -> Any:
    """Reduce each window of `array` with `reducer`. Give one window, such as `kernel`.

    An xarray gives an xarray with pooled coordinates, a dask array a lazy one, and a CPU tensor a tensor. Any other
    `array` gives a NumPy array; one of h5py or zarr is streamed. With `return_indices`, the result is a pair of the
    values and the index map.

    >>> pool([3, 6, 9], "avg", kernel=3, stride=1, padding=1)
    array([4.5, 6. , 7.5])
    """
    results = pool_array(array, {"reducer": reducer, "return_indices": return_indices, **options})
    return (results[0], results[1]) if return_indices else results[0]


@overload
def resample[Kind: PreservedArray](array: Kind | Sequence[Kind], **options: Unpack[ResampleKeywords]) -> Kind: ...
@overload
def resample(array: _PoolInput, **options: Unpack[ResampleKeywords]) -> Array: ...
@export_function
def resample(array: _PoolInput, **options: Unpack[ResampleKeywords]) -> Any:
    """Resample `array` to a `shape`, to a `voxel_size`, or onto the grid of `like`, a file or an xarray.

    >>> resample([0.0, 4.0], shape=4, interpolation="linear")
    array([0., 1., 3., 4.])
    """
    return pool_array(array, {"command": "resample", **options})[0]


@overload
def smooth[Kind: PreservedArray](array: Kind | Sequence[Kind], **options: Unpack[SmoothKeywords]) -> Kind: ...
@overload
def smooth(array: _PoolInput, **options: Unpack[SmoothKeywords]) -> Array: ...
@export_function
def smooth(array: _PoolInput, **options: Unpack[SmoothKeywords]) -> Any:
    """Smooth `array` with a Gaussian of `sigma` or `fwhm`. The weights are normalized over the voxels that are used.

    >>> smooth([2, 2, 2], sigma=1)
    array([2., 2., 2.])
    """
    return pool_array(array, {"command": "smooth", **options})[0]


@overload
def unpool[Kind: PreservedArray](
    values: Kind, indices: ArrayLike | Sliceable, **options: Unpack[UnpoolKeywords]
) -> Kind: ...
@overload
def unpool(values: ArrayLike, indices: ArrayLike, **options: Unpack[UnpoolKeywords]) -> Array: ...
@export_function
def unpool(
    values: ArrayLike | PreservedArray, indices: ArrayLike | Sliceable, **options: Unpack[UnpoolKeywords]
) -> Any:
    """Scatter `values` to their `indices` in an array of zeros with the shape of the array `like`, or with `shape`.

    Give the window of the original pooling. It needs almost no working memory, so `memory` and `tile` have no effect.

    >>> unpool([5, 4], [1, 3], shape=4, kernel=2)
    array([0, 5, 0, 4])
    """
    with add_array_error_context():
        return unpool_array(values, indices, options)
