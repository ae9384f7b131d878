"""A real scheduler and worker processes, on loopback."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import nibabel
import numpy as np
import pytest

import poolcli
from poolcli.engine.planning.resources import PlannerConfig, override_planner_config
from tests.support import files
from tests.support.commands import COMMAND, assert_cli_error
from tests.support.pooling import force_two_passes
from tests.support.servers import start_cluster

pytestmark = pytest.mark.xdist_group("cluster")
VOLUME = files.make_noise((70, 80, 90))


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with start_cluster(tmp_path_factory.mktemp("cluster"), 2) as (address, _):
        yield address


@pytest.fixture
def small_steps():
    config = PlannerConfig(max_whole_window_bytes=2**16, step_byte_limits=(2**17,), pyramid_step_byte_limits=(0,))
    with override_planner_config(config):
        yield


@pytest.mark.parametrize(
    ("input_path", "output_path", "reducer", "options"),
    [
        ("v3.zarr", "out.zarr", "avg", {"kernel": 3, "stride": 2, "padding": 1, "chunks": 8, "tile": 8}),
        ("gzip.h5", "out.h5", "max", {"kernel": 2, "indices": "indices.h5", "chunks": 16, "tile": 8}),
        ("in.nii.gz", "out.nii.gz", "mode", {"kernel": 2, "tile": (35, 40, 3)}),
        ("in.nii.zst", "out.nii.zst", "max", {"kernel": 2, "tile": (35, 40, 3)}),
        ("c.npy", "out.npy", "median", {"size": 9, "tile": 3}),
        ("plain.h5", "out.nii", "sum", {"global_": True}),
    ],
)
def test_pool_file_on_cluster_equals_local_result(address, input_path, output_path, reducer, options, small_steps):
    files.save_volume(input_path, VOLUME)
    poolcli.pool_file(input_path, output_path, reducer, scheduler=address, **options)
    window_options = {name: value for name, value in options.items() if name not in ("chunks", "tile", "indices")}
    expected = poolcli.pool(VOLUME, reducer, return_indices="indices" in options, **window_options)
    if "indices" in options:
        expected, indices = expected
        np.testing.assert_array_equal(files.load_volume("indices.h5"), indices)
        poolcli.unpool_file(
            output_path, "unpooled.zarr", indices="indices.h5", like=input_path, kernel=2, scheduler=address
        )
        expected_unpooled = poolcli.unpool(expected, indices, like=VOLUME, kernel=2)
        np.testing.assert_array_equal(files.load_volume("unpooled.zarr"), expected_unpooled)
    np.testing.assert_array_equal(files.load_volume(output_path), expected)
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize(
    ("reducer", "options"),
    [
        ("avg", {"like": "oblique.nii"}),
        ("max", {"radius": 2}),
        ("std", {"kernel": 3, "mask": "mask.nii"}),
        ("fraction", {"shape": (9, 11, 13), "labels": [1, 2]}),
    ],
)
def test_oblique_grids_spheres_and_masks_on_cluster_equal_local_result(address, reducer, options):
    oblique_affine = nibabel.affines.from_matvec(3 * nibabel.eulerangles.euler2mat(z=0.3), [20, 5, 5])
    for name, array, affine in (
        ("in.nii", VOLUME % 4, np.eye(4)),
        ("mask.nii", VOLUME % 3, np.eye(4)),
        ("oblique.nii", VOLUME[:15, :15, :15], oblique_affine),
    ):
        nibabel.save(nibabel.Nifti1Image(array, affine), name)
    poolcli.pool_file("in.nii", "local.nii", reducer, **options)
    poolcli.pool_file("in.nii", "cluster.nii", reducer, scheduler=address, tile=8, **options)
    assert files.load_volume("local.nii").any()
    np.testing.assert_array_equal(files.load_volume("cluster.nii"), files.load_volume("local.nii"))


def test_two_passes_on_cluster_equal_local_result(address, monkeypatch):
    two_pass_executions = force_two_passes(monkeypatch)
    poolcli.pool_file(files.save_volume("c.npy", VOLUME), "out.npy", "avg", kernel=9, stride=2, scheduler=address)
    assert len(two_pass_executions) == 1
    np.testing.assert_array_equal(files.load_volume("out.npy"), poolcli.pool(VOLUME, "avg", kernel=9, stride=2))


@pytest.mark.parametrize("reducer", ["avg", "mode"])
def test_pyramid_on_cluster_equals_pooling_each_level(address, reducer, small_steps):
    poolcli.pyramid_file(
        files.save_volume("v3.zarr", VOLUME, (16,) * 3), "out.zarr", reducer, levels=6, chunks=16, scheduler=address
    )
    for level in range(7):
        expected = poolcli.pool(VOLUME, reducer, kernel=2**level, ceil=True, dtype="same")
        np.testing.assert_array_equal(files.load_volume(f"out.zarr:/{level}"), expected)


def test_error_on_worker_is_reported_with_input_path(address):
    files.save_volume("c.npy", VOLUME + 200)
    assert_cli_error(
        f"max c.npy -o out.zarr -k 2 --dtype uint8 --scheduler {address}", expected_message=["c.npy", "does not fit"]
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_job_with_input_missing_on_worker_fails(address):
    files.save_volume("c.npy", VOLUME)  # each process has its own /proc/self
    assert_cli_error(
        f"max /proc/self/cwd/c.npy -o out.zarr -k 2 --scheduler {address}", expected_message=["cannot see", "c.npy"]
    )


def test_job_with_unreachable_scheduler_fails_without_output(monkeypatch):
    monkeypatch.setattr("poolcli.engine.cluster.CONNECT_TIMEOUT_SECONDS", 1)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused_socket.getsockname()[1]}"
        with pytest.raises(poolcli.PoolError, match=address):
            poolcli.pool_file(files.save_volume("c.npy", VOLUME), "out.zarr", "max", kernel=2, scheduler=address)
    assert os.listdir() == ["c.npy"]


def start_partial_job(address):
    """Start a slow job, and return its input array and its process once it has written 10 chunks."""
    array = np.tile(files.make_noise((16, 192, 192), "i4"), (6, 1, 1))
    arguments = (
        f"median {files.save_volume('c.npy', array)} -o out.zarr -k 7 -s 1 --chunks 32 --tile 32 --scheduler {address}"
    )
    environment = os.environ | {"POOLCLI_WORKER_WAIT": "2"}
    process = subprocess.Popen([*COMMAND, *arguments.split()], stderr=subprocess.PIPE, text=True, env=environment)
    deadline = time.monotonic() + 120
    while len(list(Path().glob(".*.part/c/*/*/*"))) < 10:
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return array, process


def test_job_survives_loss_of_one_worker_but_fails_on_loss_of_all(tmp_path_factory):
    with start_cluster(tmp_path_factory.mktemp("cluster"), 2) as (address, (_, first_worker, second_worker)):
        array, process = start_partial_job(address)
        first_worker.kill()
        message = process.communicate(timeout=200)[1]
        assert process.returncode == 0, message
        np.testing.assert_array_equal(files.load_volume("out.zarr"), poolcli.pool(array, "median", kernel=7, stride=1))
        assert not list(Path().rglob("*.partial"))
        os.rename("out.zarr", "first_output")
        _, process = start_partial_job(address)
        second_worker.kill()
        assert "has no workers" in process.communicate(timeout=60)[1]
        assert process.returncode == 1
        assert sorted(os.listdir()) == ["c.npy", "first_output"]


def test_job_after_scheduler_loss_fails_without_output(tmp_path_factory):
    with start_cluster(tmp_path_factory.mktemp("cluster"), 1) as (address, (scheduler, _)):
        _, process = start_partial_job(address)
        scheduler.kill()
        message = process.communicate(timeout=90)[1]
        assert process.returncode == 1
        assert address in message
        assert "Traceback" not in message
        assert os.listdir() == ["c.npy"]


def test_job_with_input_replaced_while_running_fails_without_output(address):
    array, process = start_partial_job(address)
    np.save("new.npy", array + 1)
    os.replace("new.npy", "c.npy")
    assert "was replaced" in process.communicate(timeout=90)[1]
    assert process.returncode == 1
    assert not os.path.exists("out.zarr")


@pytest.mark.parametrize("name", ["in.nii", "in.nii.gz", "in.zarr"])
@pytest.mark.parametrize("code", ["LPS", "IRP"])
def test_orient_and_crop_on_cluster_equal_local_result(address, name, code):
    nibabel.save(nibabel.Nifti1Image(VOLUME, np.eye(4)), "source.nii")
    poolcli.convert_file("source.nii", name)
    region = np.zeros(VOLUME.shape, bool)
    region[5:60, 3:70, 20:] = True
    options = {"kernel": 3, "stride": 2, "orient": code, "crop_to": region}
    poolcli.pool_file(name, "local.nii", "avg", **options)
    with override_planner_config(PlannerConfig(stream_read_block_bytes=2**14)):
        poolcli.pool_file(name, "cluster.nii", "avg", scheduler=address, tile=8, **options)
    assert Path("cluster.nii").read_bytes() == Path("local.nii").read_bytes()


@pytest.mark.parametrize("input_path", ["in.nii.gz", "v3.zarr"])
def test_chain_on_cluster_equals_local_result(address, input_path, small_steps):
    files.save_volume(input_path, VOLUME)
    files.save_volume("mask.npy", VOLUME > 30)
    steps = ["max -k 3 --sliding --mask mask.npy", "calc '(input - x) / percentile(x, 90) * mean(x) > -9'", "avg -k 2"]
    for name, scheduler in (("local", None), ("cluster", address)):
        poolcli.calc_file(input_path, f"{name}.npy", "x - min(x)", then=steps, scheduler=scheduler)
        poolcli.calc_file(input_path, f"{name}.tsv", "x + 1", then=[*steps, "stats"], scheduler=scheduler)
    np.testing.assert_array_equal(files.load_volume("cluster.npy"), files.load_volume("local.npy"))
    assert Path("cluster.tsv").read_text() == Path("local.tsv").read_text()


def test_tiff_pyramid_on_cluster_has_the_bytes_of_a_local_one(address, small_steps):
    files.save_volume("c.npy", files.make_noise((3, 600, 530)))
    poolcli.pyramid_file("c.npy", "local.ome.tif", "avg", compression="gzip")
    poolcli.pyramid_file("c.npy", "cluster.ome.tif", "avg", compression="gzip", scheduler=address)
    assert Path("cluster.ome.tif").read_bytes() == Path("local.ome.tif").read_bytes()
