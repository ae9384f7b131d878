"""The fastest way to run an in-memory job with each peer library.

Each make_*_call function returns a function without arguments, or None if the peer cannot run the job.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce

import numpy as np
import onnx
import onnxruntime
import scipy.ndimage
import SimpleITK as sitk
import tensorstore
import tinybrain
import torch
import torch.nn.functional as functional

from poolcli.runtime.system import count_usable_cpus

THREAD_COUNT = count_usable_cpus()
torch.set_num_threads(THREAD_COUNT)
sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(THREAD_COUNT)


@dataclass
class Job:
    """An in-memory benchmark: the shape, dtype and storage order of its input, and the reducer with its options."""

    shape: tuple
    dtype: str
    reducer: str
    options: dict = field(default_factory=dict)
    order: str = "C"
    is_segmented: bool = False  # as in electron microscopy: large smooth cells with large labels

    @cached_property
    def array(self):
        rng = np.random.default_rng(0)
        if self.is_segmented:
            seeds = np.ones([n // 2 + 1 for n in self.shape], bool)
            seeds.flat[rng.integers(0, seeds.size, seeds.size // 4000)] = False
            nearest = scipy.ndimage.distance_transform_edt(seeds, return_distances=False, return_indices=True)
            cells = np.ravel_multi_index(nearest, seeds.shape) + 2**40
            array = cells[np.ix_(*((np.arange(n) + rng.integers(0, 2, n)) // 2 for n in self.shape))]
        elif self.reducer == "mode":  # patches with ragged edges, like a segmentation
            coarse = rng.integers(0, 200, [n // 5 + 2 for n in self.shape])
            array = coarse[np.ix_(*((np.arange(n) + rng.integers(0, 2, n)) // 5 for n in self.shape))]
        else:
            array = rng.integers(0, 250, self.shape, np.uint8)
        array = array.astype(self.dtype)
        if array.dtype.kind == "f":
            array += rng.random(self.shape, np.float32).astype(self.dtype)
        if "ignore" in self.options:
            array[rng.random(self.shape, np.float32) < 0.5] = 0
        return np.asarray(array, order=self.order)

    @cached_property
    def mask(self):
        return sum(axis**2 for axis in np.ogrid[tuple(slice(-1, 1, n * 1j) for n in self.shape)]) < 0.8

    @property
    def axes(self):
        return tuple(self.options.get("axes", range(len(self.shape))))

    @property
    def window_parameters(self):
        """The kernel size, stride, padding and dilation; None for windows without a kernel size."""
        if "kernel" not in self.options:
            return None
        get = self.options.get
        return get("kernel"), get("stride", get("kernel")), get("padding", 0), get("dilation", 1)

    @property
    def factors(self):
        """The downsampling factor of each axis, for plain non-overlapping windows; otherwise None."""
        if (
            self.window_parameters
            and self.window_parameters[1:] == (self.window_parameters[0], 0, 1)
            and not self.has_option("ignore", "return_indices")
        ):
            kernels = dict(
                zip(self.axes, np.broadcast_to(self.window_parameters[0], len(self.axes)).tolist(), strict=True)
            )
            return [kernels.get(axis, 1) for axis in range(len(self.shape))]
        return None

    def has_option(self, *names):
        """Return whether any of the options `names` is set."""
        return any(name in self.options for name in names)

    @property
    def is_too_slow_for_naive_peers(self):
        """Whether peers that visit every voxel of every window would take minutes."""
        return (
            bool(self.window_parameters)
            and (self.window_parameters[0] / self.window_parameters[1]) ** len(self.axes) > 100
        )

    def crop_to_windows(self):
        """Return the array cropped to a multiple of `factors`."""
        return self.array[tuple(slice(n - n % factor) for n, factor in zip(self.shape, self.factors, strict=True))]


def _slice_axis(array, axis, start, stop, step=1):
    return array[(slice(None),) * axis + (slice(start, stop, step),)]


def _reduce_separably(job, array, merge, identity, dtype):
    """Reduce `array` with the ufunc `merge` axis by axis, slowest first, so that the longest runs do the most work."""
    for axis in sorted(job.axes, reverse=job.order == "F"):
        length = array.shape[axis]
        if job.window_parameters:
            kernel, stride, padding, dilation = job.window_parameters
            if padding:
                array = np.pad(
                    array,
                    [(padding, padding) if other_axis == axis else (0, 0) for other_axis in range(array.ndim)],
                    constant_values=identity,
                )
            span = (length + 2 * padding - dilation * (kernel - 1) - 1) // stride * stride + 1
            taps = [_slice_axis(array, axis, i * dilation, i * dilation + span, stride) for i in range(kernel)]
            array = reduce(lambda total, tap: merge(total, tap, out=total), taps[2:], merge(*taps[:2], dtype=dtype))
        elif job.options.get("size") == 1:
            array = merge.reduce(array, axis, dtype, keepdims=True)
        else:
            ratio = job.options["voxel_size"] if job.has_option("voxel_size") else length / job.options["size"]
            window_starts = np.arange(math.ceil(length / ratio - 1e-9)) * ratio
            first = np.floor(window_starts + 1e-9).astype(int)
            window_stops = np.minimum(window_starts + ratio, length)
            total = None
            for tap in range(math.ceil(ratio) + 1):
                overlap = (np.minimum(first + tap + 1, window_stops) - np.maximum(first + tap, window_starts)).clip(0)
                is_covered = overlap > 1e-9
                part = array.take(np.where(is_covered, first + tap, first), axis)
                if merge is np.add:
                    weights = overlap if job.has_option("voxel_size") else is_covered
                    part = part * (weights / 1).astype(dtype).reshape([-1] + [1] * (array.ndim - 1 - axis))
                total = part if total is None else merge(total, part, out=total)
            array = total
    return array


def make_numpy_call(job):
    array = job.array
    reducer = job.reducer
    if job.has_option("return_indices"):
        if job.options.get("size") == 1 and len(job.axes) == 1:
            axis = job.axes[0]
            return lambda: (np.take_along_axis(array, indices := array.argmax(axis, keepdims=True), axis), indices)
        return None
    if reducer == "median":
        if job.options.get("size") == 1:
            return lambda: np.median(array, job.axes, keepdims=True)
        view_windows = np.lib.stride_tricks.sliding_window_view
        if job.factors:
            window_slices = tuple(slice(None, None, factor) for factor in job.factors)
            return lambda: np.median(view_windows(array, job.factors)[window_slices], range(array.ndim, 2 * array.ndim))
    if reducer in ("median", "mode"):
        return None
    if reducer in ("max", "min"):
        merge = np.maximum if reducer == "max" else np.minimum
        if job.has_option("ignore"):  # the data is non-negative, so zeros never affect a maximum
            return None if reducer == "min" else partial(_reduce_separably, job, array, merge, 0, array.dtype)
        return partial(_reduce_separably, job, array, merge, 0 if reducer == "max" else 255, array.dtype)
    tap_count = job.window_parameters[0] ** len(job.axes) if job.window_parameters else math.inf
    float_type = np.float32 if array.itemsize <= 2 or array.dtype == np.float32 else np.float64
    sum_type = (
        float_type
        if array.dtype.kind == "f" or not job.window_parameters
        else np.min_scalar_type(int(np.iinfo(array.dtype).max) * tap_count)
    )
    sum_type = np.uint64 if np.dtype(sum_type) == object else np.promote_types(sum_type, array.dtype)

    def sum_windows(values, dtype=sum_type):
        return _reduce_separably(job, values, np.add, 0, dtype)

    if reducer == "sum":
        return lambda: sum_windows(array)
    if reducer == "lp":
        power = job.options.get("power", 2)
        return lambda: sum_windows(np.abs(array, dtype=float_type) ** power, float_type) ** (1 / power)
    if job.has_option("ignore"):
        return lambda: sum_windows(array) / np.maximum(sum_windows(array != 0, np.uint8), 1, dtype=float_type)
    ones = [
        np.ones([n if other_axis == axis else 1 for other_axis, n in enumerate(job.shape)], float_type)
        for axis in job.axes
    ]
    counts = [
        _reduce_separably(Job(job.shape, "", "", job.options | {"axes": [axis]}), axis_ones, np.add, 0, float_type)
        for axis, axis_ones in zip(job.axes, ones, strict=True)
    ]
    count = reduce(np.multiply, [axis_count if np.ptp(axis_count) else axis_count.flat[0] for axis_count in counts])
    if job.has_option("dtype"):
        return lambda: np.rint(np.divide(sum_windows(array), count, dtype=float_type)).astype(array.dtype)
    return lambda: np.divide(sum_windows(array), count, dtype=float_type)


def _convert_to_batch(job):
    """Return the array as (N, C, *spatial), and a function that restores a result's axes.

    Both are None unless the pooled axes are last, or directly precede one channel axis.
    """
    array = job.array
    axes = job.axes
    if job.order == "F":
        array, axes = array.T, tuple(sorted(array.ndim - 1 - axis for axis in axes))
    restore = (lambda result: result.T) if job.order == "F" else (lambda result: result)
    if axes == tuple(range(array.ndim - len(axes), array.ndim)):
        batch_shape = array.shape[: array.ndim - len(axes)]
        return array.reshape(1, -1, *array.shape[len(batch_shape) :]), lambda result: restore(
            result.reshape(*batch_shape, *result.shape[2:])
        )
    if axes == tuple(range(array.ndim - 1)):
        return np.moveaxis(array, -1, 0)[None], lambda result: restore(np.moveaxis(result[0], 0, -1))
    return None, None


def make_pytorch_call(job):
    batch, restore = _convert_to_batch(job)
    if batch is None or job.has_option("ignore", "voxel_size", "dtype") or job.reducer not in ("max", "avg", "lp"):
        return None
    if job.is_too_slow_for_naive_peers:
        return None
    returns_indices = job.has_option("return_indices")
    rank = len(job.axes)
    if returns_indices and job.order == "F":
        return None
    if job.window_parameters:
        kernel, stride, padding, dilation = job.window_parameters
        arguments = {
            "max": (kernel, stride, padding, dilation, False, returns_indices),
            "avg": (kernel, stride, padding, False, False),
            "lp": (job.options.get("power", 2), kernel, stride),
        }[job.reducer]
        function = getattr(functional, f"{job.reducer}_pool{rank}d")
    elif job.reducer != "lp":
        function = getattr(functional, f"adaptive_{job.reducer}_pool{rank}d")
        arguments = (job.options["size"], *[True] * returns_indices)
    else:
        return None
    is_native_dtype = batch.dtype in ("f4", "f8") or (
        job.reducer == "max" and job.window_parameters and batch.dtype in ("u1", "i2", "i4", "i8")
    )

    def call():
        result = function(torch.from_numpy(batch if is_native_dtype else batch.astype("f4")), *arguments)
        return tuple(restore(part.numpy()) for part in result) if returns_indices else restore(result.numpy())

    return call


def make_onnx_call(job):
    batch, restore = _convert_to_batch(job)
    name = {"max": "MaxPool", "avg": "AveragePool", "lp": "LpPool"}.get(job.reducer)
    returns_indices = job.has_option("return_indices")
    rank = len(job.axes)
    if (
        batch is None
        or not name
        or job.has_option("ignore", "dtype", "power")
        or (returns_indices and job.order == "F")
    ):
        return None
    if job.is_too_slow_for_naive_peers and (job.window_parameters[0] > 7 or job.reducer != "max"):
        return None
    if job.window_parameters:
        kernel, stride, padding, dilation = job.window_parameters
        settings = {
            "kernel_shape": [kernel] * rank,
            "strides": [stride] * rank,
            "pads": [padding] * 2 * rank,
            "dilations": [dilation] * rank,
        }
    elif job.options.get("size") == 1 and not returns_indices:
        name = "Global" + name
        settings = {}
    else:
        return None
    is_native_dtype = batch.dtype == "f4" or (name == "MaxPool" and batch.dtype in ("u1", "f8"))
    element_type = onnx.helper.np_dtype_to_tensor_dtype(batch.dtype if is_native_dtype else np.dtype("f4"))
    outputs = [("y", element_type), ("i", onnx.TensorProto.INT64)][: 1 + returns_indices]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(name, ["x"], [label for label, _ in outputs], **settings)],
        "pool",
        [onnx.helper.make_tensor_value_info("x", element_type, batch.shape)],
        [onnx.helper.make_tensor_value_info(label, element, None) for label, element in outputs],
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 19)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREAD_COUNT
    options.add_session_config_entry(
        "session.force_spinning_stop", "1"
    )  # spinning threads would slow the next measurement
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def call():
        results = session.run(None, {"x": np.ascontiguousarray(batch, None if is_native_dtype else "f4")})
        return tuple(map(restore, results)) if returns_indices else restore(results[0])

    return call


def make_tensorstore_call(job):
    method = {"avg": "mean"}.get(job.reducer, job.reducer)
    if not job.factors or method in ("sum", "lp"):
        return None
    context = tensorstore.Context({"data_copy_concurrency": {"limit": THREAD_COUNT}})
    store = tensorstore.array(job.crop_to_windows(), context=context, copy=False, write=False)
    return lambda: tensorstore.downsample(store, job.factors, method).read(order=job.order).result()


def make_tinybrain_call(job):
    functions = {
        "avg": tinybrain.downsample_with_averaging,
        "max": tinybrain.downsample_with_max_pooling,
        "mode": tinybrain.downsample_segmentation,
    }
    # At other factors its mode only takes every n-th voxel.
    if (
        not job.factors
        or job.reducer not in functions
        or len(job.shape) != 3
        or (job.reducer == "mode" and max(job.factors) != 2)
    ):
        return None
    if job.reducer == "avg" and max(job.factors) == 2 and job.dtype not in ("u1", "u2", "f4", "f8"):
        return None
    to_fortran_order = (lambda array: array) if job.order == "F" else np.transpose
    array = np.asfortranarray(to_fortran_order(job.crop_to_windows()))
    factors = job.factors[:: 1 if job.order == "F" else -1]
    return lambda: to_fortran_order(functions[job.reducer](array, tuple(factors))[0])


def make_simpleitk_call(job):
    if (
        len(job.shape) not in (2, 3)
        or job.order == "F"
        or job.dtype == "f2"
        or job.has_option("ignore", "return_indices")
    ):
        return None
    image = sitk.GetImageFromArray(job.array)
    if job.factors and job.reducer == "avg":
        return lambda: sitk.GetArrayFromImage(sitk.BinShrink(image, job.factors[::-1]))
    if (
        job.reducer == "avg"
        and job.window_parameters
        and job.window_parameters[1:] == (1, job.window_parameters[0] // 2, 1)
    ):
        radius = [job.window_parameters[2] * (axis in job.axes) for axis in range(len(job.shape))][::-1]
        return lambda: sitk.GetArrayFromImage(sitk.BoxMean(image, radius))
    return None


def make_scipy_call(job):
    if (
        not job.window_parameters
        or job.window_parameters[1::2] != (1, 1)
        or job.dtype == "f2"
        or job.has_option("ignore", "return_indices")
    ):
        return None
    kernel, _, padding, _ = job.window_parameters
    size = [kernel if axis in job.axes else 1 for axis in range(len(job.shape))]
    valid_slices = tuple(
        slice(kernel // 2 - padding, n - kernel // 2 + padding) if kernel > 1 else slice(n)
        for kernel, n in zip(size, job.shape, strict=True)
    )
    filters = {"max": scipy.ndimage.maximum_filter, "min": scipy.ndimage.minimum_filter}
    if not padding:  # SciPy cannot exclude the padding from these
        filters |= {"avg": partial(scipy.ndimage.uniform_filter, output="f4"), "median": scipy.ndimage.median_filter}
    return (
        (lambda: filters[job.reducer](job.array, size, mode="nearest")[valid_slices])
        if job.reducer in filters
        else None
    )


PEERS = {
    "NumPy": make_numpy_call,
    "tinybrain": make_tinybrain_call,
    "tensorstore": make_tensorstore_call,
    "ONNX Runtime": make_onnx_call,
    "SimpleITK": make_simpleitk_call,
    "PyTorch": make_pytorch_call,
    "SciPy": make_scipy_call,
}


def get_imaging_peers(job):
    """Return the peer calls, by name, for std, var, percentile, fraction, masks and spheres; {} for other jobs."""
    array = job.array

    def sum_windows(values, dtype):
        return _reduce_separably(job, values, np.add, 0, dtype)

    def split_windows():
        blocks = job.crop_to_windows().reshape(
            [n for size, factor in zip(job.shape, job.factors, strict=True) for n in (size // factor, factor)]
        )
        return blocks, (1, 3, 5)

    if job.has_option("radius"):
        radius = job.options["radius"]
        footprint = np.linalg.norm(np.indices([2 * radius + 1] * 3) - radius, axis=0) <= radius
        return {"NumPy": partial(_merge_shifted_copies, array, footprint, job.reducer)}
    if job.has_option("mask"):
        return {
            "NumPy": lambda: (
                sum_windows(array * job.mask, "i4") / np.maximum(sum_windows(job.mask, "u1"), 1, dtype="f4")
            )
        }
    if job.reducer == "fraction":
        return {"NumPy": lambda: sum_windows((array == job.options["labels"]).view("u1"), "u1") / np.float32(8)}
    if job.reducer == "percentile":
        return {"NumPy": lambda: np.percentile(split_windows()[0], job.options["q"], split_windows()[1])}
    if job.reducer not in ("std", "var"):
        return {}
    values, axes = split_windows() if job.factors else (array, job.axes)
    keepdims_option = {"keepdims": not job.factors}
    return {
        "NumPy": lambda: getattr(values, job.reducer)(axes, "f4", ddof=1, **keepdims_option),
        "PyTorch": lambda: getattr(torch.from_numpy(values).float(), job.reducer)(axes, **keepdims_option).numpy(),
    }


def _merge_shifted_copies(array, footprint, reducer):
    """Merge one shifted slice of `array` per voxel of `footprint`. The values must be small and non-negative."""

    def merge_copies(values, merge):
        padded = np.pad(values, len(footprint) // 2)
        parts = (padded[tuple(map(slice, start, start + array.shape, strict=True))] for start in np.argwhere(footprint))
        return reduce(lambda total, part: merge(total, part, out=total), parts, np.zeros_like(values))

    if reducer == "max":
        return merge_copies(array, np.maximum)
    return merge_copies(array, np.add) / merge_copies(np.ones(array.shape, "u1"), np.add).astype("f4")


def get_unpooling_peers(job, values, indices):
    """Return the peer calls, by name, that scatter `values` to `indices`."""

    def unpool_with_numpy():
        result = np.zeros(job.shape, values.dtype)
        result.reshape(-1)[indices.reshape(-1)] = values.reshape(-1)
        return result

    def unpool_with_pytorch():
        tensors = (torch.from_numpy(array)[None, None] for array in (values, indices))
        return functional.max_unpool3d(*tensors, *job.window_parameters[:3], job.shape)[0, 0].numpy()

    return {"NumPy": unpool_with_numpy, "PyTorch": unpool_with_pytorch}
