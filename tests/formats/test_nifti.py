"""NIfTI: geometry, scaling, units and header variants."""

import gzip
import struct
import zlib
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import zarr
from nibabel.affines import apply_affine, from_matvec
from nibabel.testing import data_path

import poolcli
from tests.support import files
from tests.support.commands import assert_cli_error, run_cli
from tests.support.files import OBLIQUE_AFFINE

SHEARED = OBLIQUE_AFFINE @ [[1, 0.3, 0, 0], [0, 1, 0, 0], [0, 0, 1, 5], [0, 0, 0, 1]]
VOLUME = files.make_noise((12, 10, 8))


def save_nifti(name="in.nii", array=VOLUME, image_class=nibabel.Nifti1Image, affine=OBLIQUE_AFFINE, **fields):
    """Write a file, then overwrite the header `fields` without nibabel's validation."""
    nibabel.save(image_class(array, affine, dtype=array.dtype), name)
    if fields:
        content = Path(name).read_bytes()
        header = image_class.header_class(content[: image_class.header_class.sizeof_hdr], check=False)
        for field, value in fields.items():
            header[field] = value
        Path(name).write_bytes(header.binaryblock + content[len(header.binaryblock) :])
    return name


def pool_and_load(source, reducer="max", output="out.nii.gz", **options):
    poolcli.pool_file(source, output, reducer, force=True, **options or {"kernel": 2})
    return nibabel.load(output)


def compute_world_coordinates(shape, affine):
    return apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))


@pytest.mark.parametrize(
    ("options", "margin"),
    [
        ({"kernel": 2}, 0),
        ({"kernel": (3, 2, 4), "stride": (2, 1, 3)}, 0),
        ({"kernel": 3, "stride": 2, "dilation": 2, "padding": ((1, 0), (2, 2), (0, 1))}, 1),
        ({"size": (6, 4, 8)}, 0),
        ({"global_": True, "axes": "SI"}, 0),
        ({"voxel_size": (2.4, 1.5, 3.2)}, 0),
    ],
)
def test_average_of_world_coordinates_matches_output_affine(options, margin):
    image = pool_and_load(save_nifti(array=compute_world_coordinates((24, 24, 24), OBLIQUE_AFFINE)), "avg", **options)
    interior = (slice(margin, -margin or None),) * 3
    # A voxel's value is its center's coordinate, so a window that covers part of a voxel is approximate.
    tolerance = 0.09 if "voxel_size" in options else 1e-4
    for affine in (image.get_sform(), image.affine):
        np.testing.assert_allclose(
            image.get_fdata()[interior], compute_world_coordinates(image.shape[:3], affine)[interior], atol=tolerance
        )


@pytest.mark.parametrize(("qform_code", "sform_code"), [(1, 0), (0, 4), (1, 2), (0, 0)])
@pytest.mark.parametrize("via", [None, "between.h5", "between.zarr", "between.ome.zarr"])
def test_qform_and_sform_after_pooling_keep_their_codes(qform_code, sform_code, via):
    image = nibabel.Nifti1Image(VOLUME, None)
    image.set_qform(OBLIQUE_AFFINE, qform_code)
    image.set_sform(SHEARED, sform_code)
    nibabel.save(image, "in.nii")
    if via:
        poolcli.pool_file("in.nii", via, "max", kernel=2)
    result = pool_and_load(via, kernel=1) if via else pool_and_load("in.nii")
    halving = from_matvec(2 * np.eye(3), [0.5] * 3)
    assert result.header["qform_code"] == qform_code
    assert result.header["sform_code"] == sform_code
    if qform_code:
        np.testing.assert_allclose(result.get_qform(), OBLIQUE_AFFINE @ halving, atol=1e-5)
    if sform_code:
        np.testing.assert_allclose(result.get_sform(), SHEARED @ halving, atol=1e-5)
    else:
        np.testing.assert_allclose(result.header.get_zooms(), [1.6, 2, 3.2], 1e-6)
    np.testing.assert_array_equal(result.dataobj, files.split_into_windows(VOLUME, 2).max(-1))


@pytest.mark.parametrize(("slope", "intercept"), [(0.5, -20), (-2, 7), (0, 5), (np.nan, np.nan)])
@pytest.mark.parametrize("reducer", ["max", "min", "avg", "sum", "lp", "median", "mode"])
def test_scaled_input_is_pooled_as_real_values(slope, intercept, reducer):
    stored = VOLUME % 5
    is_scaled = bool(slope) and not np.isnan(slope)
    real_values = stored * slope + intercept if is_scaled else stored
    source = save_nifti(array=stored, scl_slope=slope, scl_inter=intercept)
    option_sets = [{"kernel": 2}, {"kernel": 2, "ignore": float(real_values.flat[0])}]
    if reducer == "avg":
        option_sets.append({"kernel": 3, "padding": 1, "count_include_pad": True})
    for options in option_sets:
        expected = poolcli.pool(real_values.astype("f8"), reducer, **options)
        image = pool_and_load(source, reducer, **options)
        np.testing.assert_allclose(image.get_fdata(), expected, 1e-6)
        if reducer in ("max", "min", "mode"):
            assert image.get_data_dtype() == "i2"
        poolcli.pool_file(source, "out.npy", reducer, force=True, **options)
        np.testing.assert_allclose(files.load_volume("out.npy"), expected, 1e-6)
    if reducer in ("avg", "sum", "lp"):
        image = pool_and_load(source, reducer, kernel=2, dtype="same")
        expected = poolcli.pool(real_values, reducer, kernel=2)
        assert image.get_data_dtype() == "i2"
        assert np.abs(image.get_fdata() - expected).max() <= (abs(slope) if is_scaled else 1) / 2 + 1e-4


def test_unpool_of_scaled_input_fills_with_real_zeros():
    source = save_nifti(scl_slope=2, scl_inter=5)
    poolcli.pool_file(source, "out.nii", "max", kernel=2, indices="where.nii")
    assert nibabel.load("where.nii").get_data_dtype() == "i4"
    for grid in ({"like": source}, {"shape": VOLUME.shape}):
        poolcli.unpool_file("out.nii", "back.nii", indices="where.nii", kernel=2, force=True, **grid)
        restored = nibabel.load("back.nii")
        np.testing.assert_allclose(restored.affine, OBLIQUE_AFFINE, atol=1e-5)
        np.testing.assert_array_equal(
            files.split_into_windows(restored.get_fdata(), 2).sum(-1),
            files.split_into_windows(VOLUME, 2).max(-1) * 2 + 5,
        )


@pytest.mark.parametrize(
    "name",
    ["anatomical.nii", "resampled_anat_moved.nii", "example4d.nii.gz", "example_nifti2.nii.gz", "functional.nii"],
)
def test_nibabel_sample_keeps_values_affine_and_metadata(name):
    source = nibabel.load(data_path / name)
    image = pool_and_load(data_path / name, "avg")
    factors = (2, 2, 2, 1)[: source.ndim]
    np.testing.assert_allclose(image.get_fdata(), files.split_into_windows(source.get_fdata(), factors).mean(-1), 1e-6)
    np.testing.assert_allclose(image.affine, source.affine @ from_matvec(2 * np.eye(3), [0.5] * 3), atol=1e-4)
    assert type(image) is type(source)
    assert image.header.extensions[:-1] == source.header.extensions
    for field in ("descrip", "xyzt_units"):
        assert image.header[field] == source.header[field]
    assert image.header.get_zooms()[3:] == source.header.get_zooms()[3:]
    assert image.header["slice_end"] == 0
    assert image.header["cal_max"] == 0


@pytest.mark.parametrize(
    "image_class", [nibabel.Nifti1Pair, nibabel.Nifti2Pair, nibabel.AnalyzeImage, nibabel.Spm2AnalyzeImage]
)
@pytest.mark.parametrize("name", ["in.hdr", "in.img", "in.hdr.gz", "IN.HDR"])
def test_pair_by_either_name_matches_nibabel(image_class, name):
    image = image_class(VOLUME, None)  # an affine would make SPM's class write a .mat, through SciPy
    image.header.set_zooms((2, 3, 4))
    if image_class is nibabel.Spm2AnalyzeImage:
        image.header["origin"][:3] = 3, 4, 5
    elif image_class is not nibabel.AnalyzeImage:
        image.set_sform(OBLIQUE_AFFINE)
    image.to_filename(name)
    # nibabel's own loader fails noisily on a gzipped Analyze pair without a .mat.gz.
    image.to_filename("reference.hdr")
    result = pool_and_load(name)
    np.testing.assert_array_equal(result.dataobj, files.split_into_windows(VOLUME, 2).max(-1))
    np.testing.assert_allclose(
        result.affine, nibabel.load("reference.hdr").affine @ from_matvec(2 * np.eye(3), [0.5] * 3), atol=1e-5
    )


@pytest.mark.parametrize("header_name", ["in.hdr", "in.hdr.gz"])
@pytest.mark.parametrize("mat_name", ["in.mat", "in.mat.gz"])
def test_analyze_pair_with_spm_mat_uses_its_affine_silently(header_name, mat_name):
    nibabel.Spm2AnalyzeImage(VOLUME, OBLIQUE_AFFINE).to_filename("reference.hdr")
    nibabel.Spm2AnalyzeImage(VOLUME, None).to_filename(header_name)
    content = Path("reference.mat").read_bytes()
    Path(mat_name).write_bytes(gzip.compress(content) if mat_name.endswith(".gz") else content)
    assert run_cli(f"convert {header_name} -o out.nii -q").stderr == ""
    np.testing.assert_allclose(nibabel.load("out.nii").affine, OBLIQUE_AFFINE, atol=1e-4)


def test_file_with_irregular_gzip_or_offset_is_read():
    content = Path(save_nifti()).read_bytes()
    expected = files.split_into_windows(VOLUME, 2).max(-1)
    Path("members.nii.gz").write_bytes(gzip.compress(content[:100]) + gzip.compress(content[100:]) + bytes(30))
    Path("inflated.nii.gz").write_bytes(content)
    Path("deflated.nii").write_bytes(gzip.compress(content))
    Path("gap.nii").write_bytes(
        content[:108] + struct.pack("<f", 416) + content[112:352] + b"\xff" * 64 + content[352:]
    )
    for name in ("members.nii.gz", "inflated.nii.gz", "deflated.nii", "gap.nii", save_nifti("zero.nii", vox_offset=0)):
        np.testing.assert_array_equal(pool_and_load(name).dataobj, expected)


def test_gzip_output_has_one_member():
    pool_and_load(files.save_volume("c.npy", files.make_noise((100, 100, 100))), kernel=1, threads=2)
    inflater = zlib.decompressobj(31)
    assert len(inflater.decompress(Path("out.nii.gz").read_bytes())) > 2 * 100**3
    assert inflater.eof
    assert not inflater.unused_data


def test_time_axis_after_pooling_has_scaled_step_and_offset():
    source = save_nifti(
        array=files.make_noise((4, 4, 4, 6)), toffset=10, pixdim=[-1, 0.8, 1, 1.6, 2, 1, 1, 1], xyzt_units=10
    )
    header = pool_and_load(source, "avg", kernel=3, axes="t").header
    assert header.get_data_shape() == (4, 4, 4, 2)
    assert header["pixdim"][4] == 6
    assert header["toffset"] == 12
    assert pool_and_load(source, "avg", global_=True, axes="t").shape == (4, 4, 4)
    assert pool_and_load(source, kernel=(2, 2)).shape == (2, 2, 4, 6)


def test_intent_after_pooling_is_kept_cleared_or_refused():
    assert pool_and_load(save_nifti(intent_code=3, intent_p1=12)).header.get_intent()[0] == "none"
    assert pool_and_load(save_nifti(intent_code=1002), "mode").header.get_intent()[0] == "label"
    assert_cli_error("avg in.nii -o mean.nii -k 2", expected_message=["in.nii", "label map", "mode"])
    assert pool_and_load("in.nii", "avg", kernel=2, not_labels=True).header.get_intent()[0] == "none"
    assert_cli_error("max", save_nifti(intent_code=3006), "-o mean.nii -k 2", expected_message="CIFTI")


def test_rgb_input_is_pooled_per_channel():
    channels = files.make_noise((6, 4, 2, 3), "u1")
    source = save_nifti(array=channels.view([("R", "u1"), ("G", "u1"), ("B", "u1")])[..., 0])
    windows = files.split_into_windows(channels, (2, 2, 2, 1))
    np.testing.assert_array_equal(np.asarray(pool_and_load(source).dataobj)["G"], windows.max(-1)[..., 1])
    np.testing.assert_array_equal(pool_and_load(source, "avg").dataobj, windows.mean(-1))


def test_lengths_and_directions_follow_units_and_affine():
    permuted_affine = np.array([[0, 0, -500, 0], [250, 0, 0, 0], [0, 1000, 0, 0], [0, 0, 0, 1.0]])
    source = save_nifti(affine=permuted_affine, xyzt_units=3)
    assert pool_and_load(source, voxel_size=1).shape == (3, 10, 4)
    assert pool_and_load(source, voxel_size="500x2000x500um").shape == (6, 5, 8)
    for direction, expected_axis in {"RL": 2, "AP": 0, "is": 1}.items():
        assert pool_and_load(source, global_=True, axes=direction).shape.index(1) == expected_axis


def test_long_axis_is_written_as_nifti_2():
    assert isinstance(pool_and_load(files.save_volume("c.npy", files.make_noise((70000,)))), nibabel.Nifti2Image)


def test_axes_are_transposed_only_when_named():
    array = files.make_noise((2, 4, 6, 8))
    with h5py.File("in.h5", "w") as file:
        dataset = file.create_dataset("d", data=array)
        dataset.attrs["element_size_um"] = [3, 2, 1]
    assert pool_and_load("in.h5", kernel=1).header.get_zooms() == (3, 2, 1, 1)
    np.testing.assert_array_equal(files.load_volume("out.nii.gz"), array.transpose(1, 2, 3, 0))
    with h5py.File("in.h5", "a") as file:
        for dimension, name in zip(file["d"].dims, "tzyx", strict=True):
            dimension.label = name
    assert pool_and_load("in.h5", kernel=1).header.get_zooms() == (1, 2, 3, 1)
    np.testing.assert_array_equal(files.load_volume("out.nii.gz"), array.T)
    poolcli.pool_file("out.nii.gz", "out.ome.zarr", "max", kernel=1)
    np.testing.assert_array_equal(zarr.open_array("out.ome.zarr/0"), array)


def test_spm_mat_in_new_process_gives_its_affine():
    pytest.importorskip("scipy")
    nibabel.Spm2AnalyzeImage(VOLUME, OBLIQUE_AFFINE).to_filename("in.hdr")
    run_cli("convert in.hdr -o out.nii", cwd=".")  # in a new process, since the command starts with SciPy hidden
    np.testing.assert_allclose(nibabel.load("out.nii").affine, OBLIQUE_AFFINE, atol=1e-5)


@pytest.mark.parametrize("xyzt_units", [4, 7, 2 + 56])
def test_undefined_unit_code_is_rejected(xyzt_units):
    source = save_nifti(array=files.make_noise((4, 4, 4, 2)), xyzt_units=xyzt_units)
    assert_cli_error(f"convert {source} -o out.nii", expected_message=["xyzt_units", "nifti_tool"])
