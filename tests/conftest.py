import os

import pytest

from poolcli.engine.planning.resources import override_planner_config
from poolcli.kernels.cpu import schedule
from tests.support.settings import ROOT, SMALL_PLANNER_CONFIG

# General kernels need no compiling, and tests/kernels/test_tiers.py checks that the tuned ones are bit-identical.
# POOLCLI_KERNELS=tuned runs every test on those instead.
os.environ.setdefault("POOLCLI_KERNELS", "general")
# Kept between runs, but apart from the user's own cache.
os.environ.setdefault("POOLCLI_CACHE_DIR", str(ROOT / ".venv" / "kernels"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_buffer_limits(monkeypatch):
    """Shrink every buffer size, so that tiny volumes take the code paths of huge ones."""
    monkeypatch.setattr(schedule, "choose_block_shape", schedule.choose_block_shape.__wrapped__)  # without its cache
    monkeypatch.setattr(schedule, "BLOCK_BYTES", 64)
    monkeypatch.setattr(schedule, "OVERLAP_BLOCK_BYTES", 64)
    monkeypatch.setattr(schedule, "WIDE_BLOCK_BYTES", 256)
    with override_planner_config(SMALL_PLANNER_CONFIG):
        yield
