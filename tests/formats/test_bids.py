"""The fields of a BIDS sidecar that a job updates or omits."""

import json
from pathlib import Path

import pytest

from tests.support import files
from tests.support.commands import run_cli


@pytest.mark.parametrize("repetition_time", ["2.5", [2.5]])
def test_repetition_time_that_is_not_a_number_is_omitted_when_time_is_pooled(repetition_time):
    files.save_volume("in.nii", files.make_noise((2, 2, 2, 4)))
    Path("in.json").write_text(json.dumps({"RepetitionTime": repetition_time, "EchoTime": 0.03}))
    run_cli("avg in.nii -o out.nii -k 2 --axes t --sidecars")
    assert json.loads(Path("out.json").read_text()) == {"EchoTime": 0.03}
