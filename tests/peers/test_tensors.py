"""The array functions on PyTorch tensors."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import poolcli

BATCH = torch.randn(2, 3, 6, 8, 10, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last_3d])
def test_pool_and_unpool_tensor_match_torch(memory_format):
    batch = BATCH.contiguous(memory_format=memory_format)
    values, indices = poolcli.pool(batch, "max", kernel=2, return_indices=True)
    torch.testing.assert_close((values, indices), functional.max_pool3d(batch, 2, return_indices=True))
    unpooled = poolcli.unpool(values, indices, like=batch, kernel=2)
    torch.testing.assert_close(unpooled, functional.max_unpool3d(values, indices, 2))


def test_functions_tensor_input_returns_tensor():
    images = BATCH[:, :, 0]
    torch.testing.assert_close(poolcli.calc(BATCH, "x * y", var={"y": BATCH}, then="convert"), BATCH**2)
    torch.testing.assert_close(poolcli.pool(images, "avg", kernel=(2, 2)), functional.avg_pool2d(images, 2))
    torch.testing.assert_close(poolcli.resample(BATCH, shape=(3, 4, 5)), functional.avg_pool3d(BATCH, 2))
    torch.testing.assert_close(poolcli.pool(list(BATCH), "avg", across=True), BATCH.mean(0))
    expected = poolcli.smooth(BATCH.numpy(), sigma=1, mask=BATCH.numpy() > 0)
    torch.testing.assert_close(
        poolcli.smooth(BATCH, sigma=1, mask=BATCH > 0), torch.from_numpy(expected), equal_nan=True
    )


def test_pool_bfloat16_keeps_dtype_unless_overridden():
    batch = BATCH.bfloat16()
    expected = functional.avg_pool3d(batch.float(), 2)
    torch.testing.assert_close(poolcli.pool(batch, "avg", kernel=2), expected.bfloat16())
    torch.testing.assert_close(poolcli.pool(batch, "avg", kernel=2, dtype="float32"), expected)
    torch.testing.assert_close(poolcli.pool(batch, "avg", kernel=2, dtype=torch.float64), expected.double())


def test_functions_requires_grad_accepted_where_no_graph_is_lost():
    batch = BATCH.clone().requires_grad_()
    with torch.no_grad():
        torch.testing.assert_close(poolcli.pool(batch, "max", kernel=2), functional.max_pool3d(batch, 2))
    poolcli.convert_file(batch, "out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), BATCH)


@pytest.mark.parametrize(
    ("tensor", "expected_message"),
    [
        (BATCH.clone().requires_grad_(), r"requires_grad=True.*tensor\.detach"),
        (BATCH.to("meta"), r"device meta.*tensor\.cpu"),
        (BATCH.to_sparse(), "to_dense"),
        (BATCH.cfloat(), "complex"),
    ],
    ids=["gradient", "device", "sparse", "complex"],
)
def test_pool_unsupported_tensor_raises_pool_error(tensor, expected_message):
    with pytest.raises(poolcli.PoolError, match=expected_message):
        poolcli.pool(tensor, "max", kernel=2)
