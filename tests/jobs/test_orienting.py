"""--orient, against nibabel's `as_reoriented`."""

import json
from itertools import permutations, product
from pathlib import Path

import nibabel
import nrrd
import numpy as np
import pytest
import zarr
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform
from pydicom import uid

import poolcli
from poolcli.engine.planning.resources import PlannerConfig, override_planner_config
from poolcli.formats import raw
from poolcli.formats.dicom import pixels
from tests.support import ome_images
from tests.support.commands import assert_cli_error, run_cli
from tests.support.dicom_files import make_image, make_series, save_datasets, save_series
from tests.support.files import make_noise, read_volume

CODES = ["".join(letters) for pairs in permutations(["LR", "PA", "IS"]) for letters in product(*pairs)]
OBLIQUE_AFFINE = np.array([[-1, 0.2, 0.1, 30], [0.1, 0.3, -3, -20], [0.1, 2, 0.4, 7], [0, 0, 0, 1]])  # LSP
LPI_AFFINE = np.array([[-1.0, 0, 0, 30], [0, -2, 0, -20], [0, 0, -3, 7], [0, 0, 0, 1]])
SMALL_BUFFERS = PlannerConfig(
    target_step_bytes=256,
    step_byte_limits=(2048, 512),
    step_overhead_bytes=0,
    stream_read_block_bytes=256,
    chunked_read_block_bytes=64,
    raw_read_block_bytes=64,
    write_block_bytes=256,
    scan_slab_bytes=256,
    max_in_memory_copy_bytes=0,
    max_direct_transpose_bytes=0,
)


def reorient_image(image, code):
    return image.as_reoriented(ornt_transform(io_orientation(image.affine), axcodes2ornt(code)))


def save_image(name, shape=(11, 9, 7), affine=OBLIQUE_AFFINE, seed=0):
    nibabel.save(nibabel.Nifti1Image(make_noise(shape, seed=seed), affine), name)
    return nibabel.load(name)


def assert_same_image(name, expected):
    image = nibabel.load(name)
    np.testing.assert_allclose(image.get_fdata(), expected.get_fdata(), rtol=1e-5)
    np.testing.assert_allclose(image.affine, expected.affine, atol=1e-4)


@pytest.mark.parametrize("name", ["in.nii", "in.nii.gz"])
@pytest.mark.parametrize("shape", [(11, 9, 7), (11, 9, 7, 3), (11, 1, 7)])
def test_orient_every_code_equals_nibabel(name, shape):
    image = save_image(name, shape)
    for code in CODES:
        with override_planner_config(SMALL_BUFFERS):
            poolcli.convert_file(name, "out.nii.gz", orient=code.lower(), force=True)
        assert_same_image("out.nii.gz", reorient_image(image, code))


@pytest.mark.parametrize("suffix", ["nii", "mgz", "nrrd", "mha", "h5", "zarr", "ome.zarr"])
def test_orient_between_formats_keeps_world_coordinates(suffix):
    image = save_image("in.nii", (11, 9, 7, 3))
    poolcli.convert_file("in.nii", f"stored.{suffix}")
    run_cli(f"convert stored.{suffix} --orient AIR -o oriented.{suffix}")
    poolcli.convert_file(f"oriented.{suffix}", "out.nii")
    result = nibabel.load("out.nii")
    expected = reorient_image(image, "AIR")
    np.testing.assert_array_equal(result.get_fdata().squeeze(), expected.get_fdata())
    np.testing.assert_allclose(result.affine, expected.affine, atol=1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_orient_with_overlapping_windows_equals_pooling_the_reoriented_file(seed):
    rng = np.random.default_rng(seed)
    code = str(rng.choice(CODES))
    save_image("in.nii", (13, 10, 12), seed=seed)
    name = str(rng.choice(["stored.nii.gz", "stored.h5", "stored.zarr"]))
    poolcli.convert_file("in.nii", name, chunks=None if name.endswith(".gz") else (4, 3, 5))
    start = int(rng.integers(3))
    nibabel.save(reorient_image(nibabel.load("in.nii").slicer[start:, :, 1:], code), "oriented.nii")
    window = [{"kernel": (3, 1, 2), "stride": 1}, {"voxel_size": 2.5}, {"kernel": 2}, {"size": (1, 2, 3)}][seed % 4]
    poolcli.pool_file("oriented.nii", "expected.nii", "avg", **window)
    with override_planner_config(SMALL_BUFFERS):
        poolcli.pool_file(name, "out.nii.gz", "avg", orient=code, select=f"x={start}:,z=1:", **window)
    assert_same_image("out.nii.gz", nibabel.load("expected.nii"))


def test_orient_dicom_takes_an_unnamed_list_in_xyz_order():
    save_series("series", make_noise((6, 8, 12)))
    run_cli("convert series -o plain.nii")
    expected = reorient_image(nibabel.load("plain.nii"), "RAS")
    run_cli("convert series --orient RAS -o out.nii.gz")
    assert_same_image("out.nii.gz", expected)
    run_cli("max series --orient RAS -k 3,2,1 -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), expected.get_fdata().reshape(4, 3, 4, 2, 6).max(axis=(1, 3)))
    run_cli("convert series --orient SPL -o storage_order.nii")
    assert_same_image("storage_order.nii", reorient_image(expected, "SPL"))


def test_orient_compressed_dicom_decodes_each_frame_once(monkeypatch):
    datasets = make_series(make_noise((12, 16, 16)))
    for dataset in datasets:
        dataset.compress(uid.RLELossless)
    save_datasets("series", datasets)
    decoded_frames = []
    decode_frame = pixels.decode_frame
    monkeypatch.setattr(pixels, "decode_frame", lambda *args: decoded_frames.append(1) or decode_frame(*args))
    with override_planner_config(SMALL_BUFFERS._replace(step_byte_limits=(8192,))):
        poolcli.pool_file("series", "out.nii.gz", "avg", kernel=3, sliding=True, orient="IRA")
    assert len(decoded_frames) == 12


@pytest.mark.parametrize(("code", "needs_scratch"), [("LPI", False), ("RPI", False), ("RAI", False), ("RAS", True)])
def test_orient_stream_uses_scratch_only_to_flip_a_large_block(code, needs_scratch, monkeypatch):
    save_image("in.nii.gz", affine=LPI_AFFINE)
    stream_sources = []
    initialize = raw.StreamSource.__init__
    monkeypatch.setattr(raw.StreamSource, "__init__", lambda *args: stream_sources.append(1) or initialize(*args))
    with override_planner_config(SMALL_BUFFERS):
        report = poolcli.convert_file("in.nii.gz", "out.nii", orient=code, dry_run=True)
        poolcli.convert_file("in.nii.gz", "out.nii", orient=code)
    assert report.plan["scratch"] == needs_scratch
    assert len(stream_sources) == 2


def test_orient_truncated_stream_reports_the_truncation():
    save_image("in.nii.gz", (40, 40, 40), LPI_AFFINE)
    Path("in.nii.gz").write_bytes(Path("in.nii.gz").read_bytes()[:30_000])
    with override_planner_config(SMALL_BUFFERS), pytest.raises(poolcli.PoolError, match="truncated"):
        poolcli.convert_file("in.nii.gz", "out.nii", orient="RAS", threads=2)


@pytest.mark.parametrize("code", ["RAS", "SLA"])
def test_orient_sparse_store_equals_nibabel(code):
    values = np.zeros((11, 9, 7), "i2")
    values[[0, 5, 10], [8, 4, 0], [6, 0, 3]] = 1, 2, 3
    array = zarr.create_array("in.zarr", data=values, chunks=(2, 3, 2), attributes={"affine": LPI_AFFINE.tolist()})
    assert array.nchunks_initialized == 3
    with override_planner_config(SMALL_BUFFERS):
        poolcli.convert_file("in.zarr", "out.nii", orient=code)
    assert_same_image("out.nii", reorient_image(nibabel.Nifti1Image(values, LPI_AFFINE), code))


def test_orient_nifti_header_follows_the_axes():
    image = nibabel.Nifti1Image(make_noise((5, 6, 8, 2), "f4"), None)
    image.set_qform(LPI_AFFINE, 1)
    image.set_sform(np.diag([1.1, 1, 1, 1]) @ LPI_AFFINE, 4)
    header = image.header
    header.set_dim_info(freq=0, phase=1, slice=2)
    header.set_slice_times([None, 0, 0.3, 0.1, 0.4, 0.2, None, None])
    header.set_intent("z score")
    nibabel.save(image, "in.nii")
    run_cli("convert in.nii --orient SRA -o out.nii")
    result = nibabel.load("out.nii").header
    index_transform = np.linalg.solve(image.affine, reorient_image(image, "SRA").affine)
    np.testing.assert_allclose(result.get_qform(), header.get_qform() @ index_transform, atol=1e-4)
    np.testing.assert_allclose(result.get_sform(), header.get_sform() @ index_transform, atol=1e-4)
    assert (result["qform_code"], result["sform_code"], result.get_intent()[0]) == (1, 4, "z score")
    assert result.get_dim_info() == (1, 2, 0)
    assert result.get_slice_times() == header.get_slice_times()[::-1]


@pytest.mark.parametrize(
    ("code", "expected_fields"),
    [
        ("RAS", {"PhaseEncodingDirection": "j", "SliceTiming": [2, 1, 0]}),
        ("IRP", {"PhaseEncodingDirection": "k-", "SliceTiming": [0, 1, 2], "SliceEncodingDirection": "i"}),
    ],
)
def test_orient_sidecars_describe_the_same_directions(code, expected_fields):
    save_image("dwi.nii", (4, 5, 3, 2), LPI_AFFINE)
    fields = {"PhaseEncodingDirection": "j-", "SliceTiming": [0, 1, 2], "EffectiveEchoSpacing": 0.001}
    Path("dwi.json").write_text(json.dumps(fields))
    np.savetxt("dwi.bvec", [[0.6, 0], [0.8, 0.6], [0, 0.8]])
    run_cli(f"convert dwi.nii --orient {code} --sidecars -o out.nii")

    def read_world_gradients(stem):
        linear = nibabel.load(f"{stem}.nii").affine[:3, :3]
        fsl_flip = np.diag([-np.sign(np.linalg.det(linear)), 1, 1])
        return linear / np.linalg.norm(linear, axis=0) @ fsl_flip @ np.loadtxt(f"{stem}.bvec")

    np.testing.assert_allclose(read_world_gradients("out"), read_world_gradients("dwi"), atol=1e-6)
    assert json.loads(Path("out.json").read_text()) == fields | expected_fields


def test_orient_nrrd_keeps_gradients_and_measurement_frame():
    header = {
        "space": "left-posterior-superior",
        "space directions": [[np.nan] * 3, [1, 0, 0], [0, 2, 0], [0, 0, 3]],
        "kinds": ["list", "domain", "domain", "domain"],
        "measurement frame": np.array([[0.0, 1, 0], [1, 0, 0], [0, 0, 1]]),
        "modality": "DWMRI",
        "DWMRI_b-value": "1000",
        "DWMRI_gradient_0000": "0 0 0",
        "DWMRI_gradient_0001": "0.6 0.8 0",
    }
    values = make_noise((2, 4, 5, 6))
    nrrd.write("in.nrrd", values, header)
    run_cli("convert in.nrrd --orient SRA -o out.nrrd")
    result, result_header = nrrd.read("out.nrrd")
    np.testing.assert_array_equal(result, values[:, ::-1, ::-1].transpose(0, 3, 1, 2))
    np.testing.assert_array_equal(result_header["measurement frame"], header["measurement frame"])
    assert result_header["DWMRI_gradient_0001"] == "0.6 0.8 0"


@pytest.mark.parametrize("mask_name", ["mask.nii.gz", "mask.npy", "permuted_mask.nii.gz"])
def test_orient_mask_of_the_whole_file_is_aligned(mask_name):
    image = save_image("in.nii.gz", (11, 9, 7, 2))
    mask = nibabel.Nifti1Image((make_noise((11, 9, 7), seed=1) > 60).astype("u1"), OBLIQUE_AFFINE)
    nibabel.save(mask, "mask.nii.gz")
    nibabel.save(reorient_image(mask, "IAL"), "permuted_mask.nii.gz")
    np.save("mask.npy", mask.dataobj)
    run_cli(f"convert in.nii.gz --mask {mask_name} --select x=2:,t=1 --orient RAS -o out.nii")
    masked = nibabel.Nifti1Image(image.get_fdata()[..., 1] * mask.get_fdata(), OBLIQUE_AFFINE)
    assert_same_image("out.nii", reorient_image(masked.slicer[2:], "RAS"))
    options = {"by": mask_name, "stats": "mean,centroid"}
    oriented_table = poolcli.stats("in.nii.gz", orient="RAS", **options)
    for name, column in poolcli.stats("in.nii.gz", **options).items():
        assert oriented_table[name].tolist() == pytest.approx(column.tolist())


@pytest.mark.parametrize("code", ["RSP", "RIP", "RAS"])
@pytest.mark.parametrize("suffix", ["nii", "nii.gz"])
def test_orient_joins_inputs_of_different_orientations(code, suffix):
    images = [save_image(f"{index}.nii", seed=index) for index in range(3)]
    names = [f"stored_{index}.{suffix}" for index in range(3)]
    for image, name, stored_code in zip(images, names, ["LSP", "RAS", "ILA"], strict=True):
        nibabel.save(reorient_image(image, stored_code), name)
    stack = np.stack([image.get_fdata() for image in images], axis=-1)
    with override_planner_config(SMALL_BUFFERS):
        poolcli.convert_file(names, "stack.nii", stack="t", orient=code)
        poolcli.pool_file(names, "max.nii", "max", across=True, orient=code)
    assert_same_image("stack.nii", reorient_image(nibabel.Nifti1Image(stack, OBLIQUE_AFFINE), code))
    assert_same_image("max.nii", reorient_image(nibabel.Nifti1Image(stack.max(axis=-1), OBLIQUE_AFFINE), code))


@pytest.mark.parametrize("reference_affine", [LPI_AFFINE, OBLIQUE_AFFINE])
def test_orient_with_like_gives_the_reference_grid(reference_affine):
    save_image("in.nii.gz", affine=LPI_AFFINE)
    save_image("reference.nii", (4, 3, 3), reference_affine @ np.diag([2, 2, 2, 1]))
    run_cli("avg in.nii.gz --like reference.nii -o expected.nii")
    run_cli("avg in.nii.gz --like reference.nii --orient RAS -o out.nii")
    assert_same_image("out.nii", nibabel.load("expected.nii"))


def test_orient_index_map_refers_to_the_reoriented_input():
    nibabel.save(reorient_image(save_image("in.nii", (4, 6, 8), LPI_AFFINE), "RAS"), "oriented.nii")
    run_cli("max oriented.nii -k 2 -o expected.nii --indices expected_indices.nii")
    run_cli("max in.nii --orient RAS -k 2 -o out.nii --indices indices.nii")
    assert_same_image("indices.nii", nibabel.load("expected_indices.nii"))
    assert_cli_error(
        "unpool out.nii --indices indices.nii -k 2 --like in.nii -o unpooled.nii",
        expected_message=["orientation LPI", "--orient RAS"],
    )


def test_orient_plane_uses_the_letters_of_its_axes():
    image = save_image("in.nii", affine=LPI_AFFINE)
    run_cli("convert in.nii --select y=2 --orient SAR -o out.nii")
    np.testing.assert_array_equal(nibabel.load("out.nii").get_fdata(), image.get_fdata()[::-1, 2, ::-1].T)
    assert nibabel.aff2axcodes(nibabel.load("out.nii").affine)[:2] == ("S", "R")


def test_orient_ome_label_images_follow_their_image():
    save_image("in.nii", (8, 6, 4), LPI_AFFINE)
    labels = save_image("labels.nii", (8, 6, 4), LPI_AFFINE, seed=1)
    run_cli("convert in.nii -o in.ome.zarr")
    run_cli("convert labels.nii -o in.ome.zarr/labels/cells")
    run_cli("convert in.ome.zarr --select x=2: --orient SRA -o out.ome.zarr")
    run_cli("convert out.ome.zarr/labels/cells -o out.nii")
    assert_same_image("out.nii", reorient_image(labels.slicer[2:], "SRA"))
    assert read_volume("out.ome.zarr").shape == read_volume("out.ome.zarr/labels/cells").shape


def test_orient_ome_image_with_anatomical_axes_moves_its_coarser_labels():
    directions = ["superior-to-inferior", "right-to-left", "anterior-to-posterior"]
    axes = [
        axis | {"orientation": {"type": "anatomical", "value": direction}}
        for axis, direction in zip(ome_images.make_axes("zyx", "millimeter"), directions, strict=True)
    ]
    dataset = ome_images.make_dataset("0", [3, 2, 1], [10, 20, 30])
    ome_images.save_image("in.ome.zarr", [make_noise((4, 6, 8))], axes=axes, datasets=[dataset])
    np.save("labels.npy", make_noise((4, 3, 4), seed=1))
    run_cli("convert labels.npy --spacing 3,4,2 -o in.ome.zarr/labels/cells")
    run_cli("convert in.ome.zarr --orient RAS -o out.ome.zarr")
    for path in ("", "/labels/cells"):
        poolcli.convert_file(f"in.ome.zarr{path}", "plain.nii", force=True)
        poolcli.convert_file(f"out.ome.zarr{path}", "out.nii", force=True)
        assert_same_image("out.nii", reorient_image(nibabel.load("plain.nii"), "RAS"))
    output_axes = ome_images.read_ome("out.ome.zarr")["multiscales"][0]["axes"]
    expected_directions = ["inferior-to-superior", "posterior-to-anterior", "left-to-right"]
    assert [axis["orientation"]["value"] for axis in output_axes] == expected_directions


def test_orient_pyramid_batch_equals_nibabel():
    images = [save_image(f"in_{index}.nii.gz", seed=index) for index in range(2)]
    run_cli("pyramid max in_0.nii.gz in_1.nii.gz --levels 1 --orient RAS -o {stem}_{level}.nii")
    for index, image in enumerate(images):
        assert_same_image(f"in_{index}_0.nii", reorient_image(image, "RAS"))


@pytest.mark.parametrize("code", ["RA", "RAL", "XYZ", "RASS", "RAS+"])
def test_orient_invalid_code_is_a_usage_error(code):
    save_image("in.nii")
    assert_cli_error(f"convert in.nii --orient {code} -o out.nii", expected_message=["--orient", code], exit_code=2)


def test_orient_without_an_orientation_is_an_error():
    np.save("in.npy", make_noise((3, 4, 5)))
    assert_cli_error("convert in.npy --orient RAS -o out.nii", expected_message=["no orientation", "--orient RAS"])
    with pytest.raises(poolcli.PoolError, match="no orientation"):
        poolcli.pool(make_noise((3, 4, 5)), "max", kernel=1, orient="RAS")


@pytest.mark.parametrize("interpolation", ["area", "linear", "cubic"])
@pytest.mark.parametrize("code", ["RAS", "IRA"])
@pytest.mark.parametrize("positions", [range(0, 24, 2), [0, 1, 2, 3, 4, 5, 6, 9, 12, 15, 18, 21]])
def test_orient_before_resampling_equals_reorienting_its_result(interpolation, code, positions):
    planes = make_noise((12, 10, 14))
    save_datasets("series", [make_image(plane, (0, 0, z)) for plane, z in zip(planes, positions, strict=True)])
    options = {"shape": 9, "interpolation": interpolation}
    poolcli.resample_file("series", "plain.nii", **options)
    with override_planner_config(SMALL_BUFFERS._replace(step_byte_limits=(2**14,))):
        poolcli.resample_file("series", "out.nii.gz", orient=code, **options)
    result = nibabel.load("out.nii.gz")
    expected = reorient_image(nibabel.load("plain.nii"), code)
    np.testing.assert_allclose(result.get_fdata(), expected.get_fdata(), atol=1e-3)
    np.testing.assert_allclose(result.affine, expected.affine, atol=1e-4)
