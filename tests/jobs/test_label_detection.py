"""The recognition of label maps that their files do not declare."""

import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from PIL import Image

from poolcli.engine.readers import read_box
from poolcli.engine.scratch import ScratchCopier
from poolcli.formats.adapters import SourceAdapter
from poolcli.formats.arrays import ArraySource, LazySource
from poolcli.formats.locations import Location, parse_input_location
from poolcli.formats.registry import open_source
from poolcli.jobs.label_detection import is_undeclared_label_map
from poolcli.jobs.runner import JobRunner, JobSettings
from poolcli.model.boxes import make_full_box
from poolcli.model.volume import VolumeMetadata
from poolcli.options.records import InputOptions
from tests.support import files
from tests.support.commands import run_cli

SHAPE = (96, 80, 64)


def make_parcellation(dtype="i2"):
    coarse_labels = np.random.default_rng(0).integers(0, 40, np.floor_divide(SHAPE, 8))
    return np.kron(coarse_labels, np.ones((8, 8, 8))).astype(dtype)


def make_lesions():
    lesions = np.zeros(SHAPE, "u1")
    lesions[3:5, 4:6, 5:7] = 1
    lesions[80, 70, 60] = 2
    return lesions


def make_padded_ct(shape=SHAPE):
    """Return noise of which most voxels, including the first slices, are constant padding."""
    image = np.full(shape, -1024, "i2")
    image[30:60, 30:50, 4:] = np.random.default_rng(0).normal(40, 10, image[30:60, 30:50, 4:].shape)
    return image


def detect_in_file(name):
    with open_source(parse_input_location(str(name))) as source:
        return is_undeclared_label_map(source)


@pytest.mark.parametrize("suffix", [".nii.gz", ".npy", ".zarr"])
@pytest.mark.parametrize(
    ("stem", "values", "expected"),
    [
        ("regions", make_parcellation(), True),
        ("regions", make_parcellation("f4"), True),
        ("regions", make_parcellation("f4") + 0.5, False),
        ("lesion_seg", make_lesions(), True),
        ("lesions", make_lesions(), False),
        ("ct_segment", make_padded_ct(), False),
        ("labels", files.make_noise(SHAPE), False),
    ],
)
def test_detection_agrees_with_the_colors_of_preview(stem, values, expected, suffix):
    name = files.save_volume(stem + suffix, values)
    assert detect_in_file(name) == expected
    run_cli("preview", name, "-o out.png")
    assert (np.ptp(np.asarray(Image.open("out.png")), axis=2) > 60).any() == expected


def test_detection_with_isolated_wrong_labels_finds_a_label_map():
    labels = make_parcellation()
    generator = np.random.default_rng(1)
    is_wrong = generator.random(SHAPE) < 0.05
    labels[is_wrong] = generator.integers(1, 40, is_wrong.sum())
    assert detect_in_file(files.save_volume("prediction.nii.gz", labels))


@pytest.mark.parametrize("starts_with_labels", [True, False])
def test_detection_in_a_series_uses_its_first_volume(starts_with_labels):
    volumes = [make_parcellation(), make_padded_ct()][:: 1 if starts_with_labels else -1]
    assert detect_in_file(files.save_volume("series.nii.gz", np.stack(volumes, axis=-1))) == starts_with_labels


def test_detection_in_a_stream_leaves_it_readable():
    name = files.save_volume("regions.nii.gz", make_parcellation())
    with open_source(parse_input_location(str(name))) as source:
        assert is_undeclared_label_map(source)
        np.testing.assert_array_equal(read_box(source, make_full_box(source.volume.shape)), make_parcellation())


@pytest.mark.parametrize("code", ["LAS", "RAI", "SAR"])
def test_detection_in_a_reoriented_stream_makes_no_copy(code, monkeypatch):
    name = files.save_volume("regions.nii.gz", np.tile(make_parcellation(), (4, 4, 2)))
    monkeypatch.delattr(ScratchCopier, "copy_source")
    with ExitStack() as exit_stack:
        runner = JobRunner(JobSettings(inputs=InputOptions(orient=code)), exit_stack, "out.nii")
        assert is_undeclared_label_map(runner.open_main_input([parse_input_location(str(name))]).source)


def test_detection_in_a_stack_of_streams_leaves_it_readable():
    volumes = [make_parcellation(), make_padded_ct()]
    names = [files.save_volume(f"{index}.nii.gz", values) for index, values in enumerate(volumes)]
    with ExitStack() as exit_stack:
        runner = JobRunner(JobSettings(inputs=InputOptions(stack="t")), exit_stack, "out.nii")
        source = runner.open_main_input([parse_input_location(str(name)) for name in names]).source
        assert is_undeclared_label_map(source)
        np.testing.assert_array_equal(read_box(source, make_full_box(source.volume.shape)), np.stack(volumes, axis=-1))


@pytest.mark.parametrize("source_type", [ArraySource, LazySource])
def test_detection_in_an_array_finds_a_label_map(source_type):
    labels = make_parcellation()
    assert is_undeclared_label_map(
        source_type(labels, VolumeMetadata.from_shape(SHAPE, labels.dtype), Location("array"))
    )


def test_detection_in_a_padded_ct_reads_only_its_first_slices():
    class CountingSource(SourceAdapter):
        voxel_count = 0

        def read_box(self, box, out):
            self.voxel_count += out.size
            self.inner.read_box(box, out)

    image = make_padded_ct((256, 256, 200))
    with open_source(parse_input_location(str(files.save_volume("ct.nii", image)))) as file_source:
        source = CountingSource(file_source, file_source.volume)
        assert not is_undeclared_label_map(source)
    assert 0 < source.voxel_count <= 0.05 * image.size


def test_detection_module_does_not_import_pillow():
    script = "import sys, poolcli.jobs.label_detection; assert 'PIL' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
