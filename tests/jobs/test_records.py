"""The option record that outputs store."""

import json

import pytest

from poolcli.jobs.records import format_record, record_level_options, record_value_options, record_window_options
from poolcli.options.records import InputOptions, LevelOptions, StorageOptions, ValueOptions, WindowOptions


def record_input_options(options):
    return json.loads(format_record({}, options, StorageOptions()))


@pytest.mark.parametrize(
    ("options_type", "record_options"),
    [
        (WindowOptions, record_window_options),
        (ValueOptions, record_value_options),
        (LevelOptions, record_level_options),
        (InputOptions, record_input_options),
    ],
)
def test_record_of_non_default_options_has_every_field(options_type, record_options):
    """Without a key for a new field, --update would not notice that it changed."""
    values = [f"value {index}" for index in range(len(options_type._fields))]
    assert sorted(record_options(options_type(*values)).values()) == sorted(values)


def test_record_of_storage_options_omits_only_those_that_do_not_affect_content():
    options = StorageOptions(*(f"value {index}" for index in range(len(StorageOptions._fields))))
    record = json.loads(format_record({}, InputOptions(), options))
    assert set(options) - set(record.values()) == {options.force, options.update, options.resume}
