"""Recognizes the arrays of xarray, dask and PyTorch without importing those libraries, and converts tensors."""

import sys
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from poolcli.errors import PoolError
from poolcli.model.boxes import Array
from poolcli.options.table import Keywords


class _DataArray(Protocol):
    @property
    def dims(self) -> Any: ...
    @property
    def coords(self) -> Any: ...


class _DaskArray(Protocol):
    @property
    def numblocks(self) -> Any: ...


class _Tensor(Protocol):
    @property
    def is_cuda(self) -> Any: ...


# The arrays whose type a result keeps. They are protocols, so that type checkers need none of the libraries.
type PreservedArray = _DataArray | _DaskArray | _Tensor


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    """Return whether `value` is an instance of that class, which is impossible unless its module is imported."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def is_xarray(value: object) -> bool:
    """Return whether `value` is an `xarray.DataArray`."""
    return _is_instance(value, "xarray", "DataArray")


def is_tensor(value: object) -> bool:
    """Return whether `value` is a `torch.Tensor`."""
    return _is_instance(value, "torch", "Tensor")


def is_masked_array(value: object) -> bool:
    """Return whether `value` is a `numpy.ma.MaskedArray`."""
    return _is_instance(value, "numpy.ma", "MaskedArray")


def find_dask_array(value: Any) -> Any:
    """Return the dask array that `value` is or that the xarray `value` wraps, or None."""
    if is_xarray(value) and value.chunks is not None:  # without chunks, `data` would load a file
        value = value.data
    return value if _is_instance(value, "dask.array", "Array") else None


def validate_not_dataset(value: Any) -> None:
    """Raise PoolError if `value` is an `xarray.Dataset`."""
    if _is_instance(value, "xarray", "Dataset"):
        names = ", ".join(map(str, value.data_vars))
        raise PoolError(f"is an xarray Dataset with the variables {names}; pass one of them, or use Dataset.map")


def _get_dtype_name(torch_dtype: object) -> str:
    return str(torch_dtype).removeprefix("torch.")


def _has_numpy_dtype(tensor: Any) -> bool:
    """Return whether `tensor` is not one of the narrow floats that NumPy lacks, such as bfloat16."""
    return not tensor.is_floating_point() or hasattr(np, _get_dtype_name(tensor.dtype))


def convert_from_tensor(tensor: Any) -> Array:
    """Return a NumPy view of the CPU `tensor`, or a float32 copy if NumPy lacks its dtype."""
    if tensor.device.type != "cpu":
        raise PoolError(f"is a tensor on the device {tensor.device}; expected the CPU; pass tensor.cpu()")
    try:
        array: Array = (tensor if _has_numpy_dtype(tensor) else tensor.float()).numpy(force=True)
    except (TypeError, RuntimeError) as error:  # sparse, nested or quantized
        raise PoolError(f"is a tensor that NumPy cannot read: {error}") from None
    return array


def convert_tensor_dtype(keywords: Keywords) -> Keywords:
    """Return `keywords` with a `torch.dtype` in `dtype` replaced by its name."""
    dtype = keywords.get("dtype")
    return {**keywords, "dtype": _get_dtype_name(dtype)} if _is_instance(dtype, "torch", "dtype") else keywords


def validate_no_gradient(arrays: Sequence[Any]) -> None:
    """Raise PoolError if autograd tracks one of `arrays`, since a result would silently end its graph."""
    torch: Any = sys.modules.get("torch")
    if any(is_tensor(array) and array.requires_grad for array in arrays) and torch.is_grad_enabled():
        raise PoolError(
            "is a tensor with requires_grad=True, and poolcli computes no gradients; "
            "pass tensor.detach(), or call it under torch.no_grad()"
        )


def convert_to_input_kind(result: Array, input_array: Any, requested_dtype: object = None) -> Any:
    """Return `result` as a tensor or a masked array, without a copy, if `input_array` is one.

    A float32 result of a bfloat16 tensor is rounded to bfloat16, unless `requested_dtype` is another type.
    """
    if is_masked_array(input_array):
        return np.ma.asarray(result)
    if not is_tensor(input_array):
        return result
    torch: Any = sys.modules.get("torch")
    tensor = torch.from_numpy(result)
    keeps_dtype = requested_dtype is None or str(requested_dtype) == "same"
    is_widened = input_array.dtype == torch.bfloat16 and result.dtype == np.float32
    return tensor.bfloat16() if is_widened and keeps_dtype else tensor
