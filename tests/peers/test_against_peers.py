"""Needs the `peers` extra: make peers."""

import random
import subprocess
from contextlib import suppress

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch
import torch.nn.functional as functional

import poolcli
from tests.support import files
from tests.support.files import OBLIQUE_AFFINE


@pytest.mark.parametrize("batch", range(40))
def test_random_configurations_agree_with_pytorch(batch):
    compared = 0
    for seed in range(100 * batch, 100 * batch + 100):
        rng = random.Random(seed)
        rank, kind = rng.randint(1, 3), rng.choice(["max", "avg", "adaptive_max", "adaptive_avg", "lp"])
        shape = [rng.randint(1, 2), rng.randint(1, 3), *(rng.randint(4, 14) for _ in range(rank))]
        array = np.asarray(files.make_noise(shape, "f4", seed) % 5, order=rng.choice("CF"))
        kernel, stride, size = ([rng.randint(1, maximum) for _ in range(rank)] for maximum in (4, 3, 16))
        padding, dilation = [rng.randint(0, k // 2) for k in kernel], [rng.choice([1, 1, 2]) for _ in kernel]
        ceil, counts_padding = rng.random() < 0.5, rng.random() < 0.5
        fixed = {"kernel": kernel, "stride": stride}
        options, arguments = {
            "max": (
                fixed | {"padding": padding, "dilation": dilation, "ceil": ceil},
                (kernel, stride, padding, dilation, ceil, True),
            ),
            "avg": (
                fixed | {"padding": padding, "ceil": ceil, "count_include_pad": counts_padding},
                (kernel, stride, padding, ceil, counts_padding),
            ),
            "adaptive_max": ({"size": size}, (size, True)),
            "adaptive_avg": ({"size": size}, (size,)),
            "lp": (fixed, (2, *(values if rank > 1 else values[0] for values in (kernel, stride)))),
        }[kind]
        options["axes"], reducer = range(2, 2 + rank), kind.removeprefix("adaptive_")
        try:
            expected = getattr(functional, f"{kind}_pool{rank}d")(torch.from_numpy(array.copy()), *arguments)
        except RuntimeError:
            with pytest.raises(poolcli.PoolError, match="does not fit"):
                poolcli.pool(array, reducer, **options)
            continue
        compared += 1
        if reducer != "max":
            np.testing.assert_allclose(poolcli.pool(array, reducer, **options), expected, 1e-5, err_msg=str(seed))
            continue
        values, indices = poolcli.pool(array, "max", return_indices=True, **options)
        np.testing.assert_array_equal(values, expected[0], str(seed))
        np.testing.assert_array_equal(indices, expected[1], str(seed))
        if kind == "max" and max(dilation) == 1 and not ceil:
            with suppress(ValueError):  # PyTorch refuses some sizes that its own pooling starts from
                unpooled = getattr(functional, f"max_unpool{rank}d")(*expected, kernel, stride, padding, shape[2:])
                np.testing.assert_array_equal(poolcli.unpool(values, indices, like=array, **options), unpooled)
    assert compared > 80


@pytest.mark.parametrize("factors", [(2, 2, 2), (3, 1, 4), (5, 2, 3)])
def test_grid_after_binning_equals_simpleitk(factors):
    image = nibabel.Nifti1Image(files.make_noise((31, 24, 17), "f4"), OBLIQUE_AFFINE)
    image.set_qform(OBLIQUE_AFFINE, 1)
    nibabel.save(image, "in.nii.gz")
    poolcli.pool_file("in.nii.gz", "out.nii.gz", "avg", kernel=factors)
    actual, expected = sitk.ReadImage("out.nii.gz"), sitk.BinShrink(sitk.ReadImage("in.nii.gz"), factors)
    for getter_name in ("GetSize", "GetOrigin", "GetSpacing", "GetDirection"):
        np.testing.assert_allclose(getattr(actual, getter_name)(), getattr(expected, getter_name)(), atol=1e-4)
    np.testing.assert_allclose(sitk.GetArrayFromImage(actual), sitk.GetArrayFromImage(expected), 1e-5)


@pytest.mark.parametrize(
    ("niimath_options", "reducer", "options"),
    [
        ("-subsamp2offc", "avg", {"kernel": 2, "ceil": True}),
        ("-kernel boxv 3 -dilF", "max", {"kernel": 3, "stride": 1, "padding": "same"}),
        ("-kernel boxv 3 -fmean", "avg", {"kernel": 3, "stride": 1, "padding": "same"}),
        ("-Tmean", "avg", {"global_": True, "axes": "t"}),
    ],
)
def test_output_read_by_niimath_equals_its_own(niimath_options, reducer, options):
    files.save_volume("in.nii.gz", files.make_noise((13, 10, 9, 3)) + 1, affine=np.diag([-2.0, 2, 3, 1]))
    poolcli.pool_file("in.nii.gz", "actual.nii.gz", reducer, **options)
    subprocess.run(["niimath", "in.nii.gz", *niimath_options.split(), "expected.nii.gz"], check=True)
    subprocess.run(["niimath", "actual.nii.gz", "-add", "0", "reread.nii.gz"], check=True)
    actual, expected = nibabel.load("reread.nii.gz"), nibabel.load("expected.nii.gz")
    np.testing.assert_allclose(actual.get_fdata(), expected.get_fdata(), 1e-5)
    np.testing.assert_allclose(actual.affine, expected.affine)


@pytest.mark.parametrize("name", ["out.nrrd", "out.mha"])
@pytest.mark.parametrize("source", ["in.nii", "in.nii.gz"])
def test_itk_output_in_simpleitk_overlays_nifti_output(name, source):
    files.save_volume(source, files.make_noise((12, 14, 16)), affine=OBLIQUE_AFFINE)
    for output in (name, "out.nii"):
        poolcli.pool_file(source, output, "avg", kernel=(2, 3, 4))
    actual, expected = sitk.ReadImage(name), sitk.ReadImage("out.nii")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(actual), sitk.GetArrayFromImage(expected))
    for getter_name in ("GetOrigin", "GetSpacing", "GetDirection"):
        np.testing.assert_allclose(getattr(actual, getter_name)(), getattr(expected, getter_name)(), atol=1e-4)


@pytest.mark.parametrize("name", ["in.nrrd", "in.nhdr", "in.mha", "in.mhd"])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_file_from_simpleitk_keeps_world_coordinates(name, is_compressed):
    array = files.make_noise((12, 14, 16))
    sitk.WriteImage(sitk.ReadImage(files.save_volume("in.nii", array, affine=OBLIQUE_AFFINE)), name, is_compressed)
    poolcli.convert_file(name, "out.nii")
    np.testing.assert_array_equal(files.load_volume("out.nii"), array)
    np.testing.assert_allclose(nibabel.load("out.nii").affine, OBLIQUE_AFFINE, atol=1e-4)
