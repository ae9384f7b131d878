"""Turns the command's arguments, name lists and path templates into the files of each job."""

import os
import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Sequence
from typing import NamedTuple

import click

from poolcli.errors import Option, UsageError, add_error_context
from poolcli.formats.locations import (
    Location,
    is_per_input_template,
    parse_input_location,
    parse_url,
    resolve_output_location,
)
from poolcli.options.table import Keywords, is_given
from poolcli.storage.paths import check_scheme


class JobLocations(NamedTuple):
    """The files of one job."""

    sources: list[Location]  # one input, or several that are stacked
    outputs: list[Location]  # the main output and, optionally, the index map


def _read_name_list(path: str) -> list[str]:
    """Return the names in the file at `path`, which are separated by NUL or by line ends."""
    check_scheme(path)
    if Location(path).suffix:
        raise UsageError(t"{Option('files_from')} takes a list of names, and {path} is a volume; remove the option")
    with add_error_context(path, "read it"), click.open_file(path, "rb") as file:
        data = file.read()
        is_utf16 = data.startswith((BOM_UTF16_LE, BOM_UTF16_BE))
        text = data.decode("utf-16") if is_utf16 else os.fsdecode(data.removeprefix(BOM_UTF8))
    if "\0" in text:
        return [name for name in text.split("\0") if name.strip()]
    return [_strip_line(line) for line in re.split("[\r\n]", text) if line.strip()]


def _strip_line(line: str) -> str:
    """Return `line` without surrounding whitespace and double quotes, unless they are part of an existing name."""
    name = line.strip().removeprefix("\N{BYTE ORDER MARK}")  # concatenated lists have several
    if name.startswith('"') and name.endswith('"'):
        name = name[1:-1]
    return line if name == line or os.path.lexists(parse_input_location(line).path) else name


def collect_inputs(inputs: Sequence[str], files_from: str | None) -> list[Location]:
    """Return the locations of `inputs`, followed by those that are listed in the file `files_from`."""
    names = list(inputs)
    if files_from is not None:
        names += _read_name_list(parse_url(files_from))
    elif not names:
        raise UsageError(t"no input; name a file, or add {Option('files_from', 'LIST')}")
    return [parse_input_location(name) for name in names]


def group_inputs(sources: list[Location], is_stacked: bool) -> list[list[Location]]:
    """Return the inputs of each job: all `sources` in one job if `is_stacked`, and otherwise one per job."""
    return [sources] if is_stacked and sources else [[source] for source in sources]


def assign_outputs(
    inputs: Sequence[str],
    keywords: Keywords,
    output_keywords: Sequence[str] = ("output",),
    job_placeholders: Sequence[str] = (),
) -> list[JobLocations]:
    """Group `inputs` into jobs, and expand the path template of each of `output_keywords` for each job.

    `job_placeholders` are left in the paths, for the job to substitute.
    """
    if not keywords["output"]:
        raise UsageError(t"no output; add {Option('output', 'OUTPUT')}, such as {Option('output', 'pooled.nii.gz')}")
    files_from = keywords.get("files_from")
    sources = collect_inputs(inputs, files_from)
    for name in inputs:
        if len(sources) > 1 and re.fullmatch(r"[\d.]+", name) and not os.path.exists(name):
            raise UsageError(
                t"{name} is not a file; join a list's values with commas, as in {Option('kernel', '2,2,2')}"
            )
    groups = group_inputs(sources, is_stacked=bool(keywords.get("across") or keywords.get("stack")))
    templates = {keyword: keywords[keyword] for keyword in output_keywords if is_given(keywords, keyword)}
    for keyword, template in templates.items():
        if len(groups) != 1 and not is_per_input_template(template):
            condition = "several inputs" if sources else f"no input in {files_from}"
            hint = t"; {Option('across')} or {Option('stack')} makes them one volume" if sources else ""
            raise UsageError(
                t"with {condition}, {Option(keyword)} must be a directory (out/) "
                t"or a template ('out/{{stem}}.nii.gz'), not {template}{hint}"
            )
    jobs = []
    for group in groups:
        outputs = [resolve_output_location(template, group[0], job_placeholders) for template in templates.values()]
        jobs.append(JobLocations(group, outputs))
    return jobs
