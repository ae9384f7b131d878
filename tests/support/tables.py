"""Helpers for the tests of tables of statistics."""

import csv
import io

import numpy as np

from tests.support import files

ATLAS = np.kron(files.make_noise((4, 3, 3), seed=1) % 5, np.ones((2, 3, 2), "i2"))[:7]  # the labels 0 to 4


def parse_table(text, delimiter="\t"):
    """Return a dictionary of cells by column name for each row of `text`."""
    return list(csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter))


def parse_header(text):
    """Return the column names of the TSV `text`."""
    return next(csv.reader(io.StringIO(text, newline=""), delimiter="\t"))
