"""Values as they come out of numpy and pandas."""

import subprocess
import sys
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import pandas as pd
import pytest
from callboard.workflow.errors import EncodingError
from callboard.workflow.values.codec import encode
from pydantic import BaseModel


class Row(BaseModel):
    anything: Any = None
    at: datetime | None = None
    took: timedelta | None = None


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (pd.Series([1, 2]).sum(), "3"),
        (pd.Series([1, 2]).mean(), "1.5"),
        ((pd.Series([1, 2]) > 1).any(), "true"),
        ({np.str_("n"): [np.uint64(2**64 - 1), np.int8(-1)]}, '{"n":[18446744073709551615,-1]}'),
        (np.float32(0.1), "0.10000000149011612"),
        (pd.Timestamp("2026-01-02T03:04:05.123456789"), '"2026-01-02T03:04:05.123456789"'),
        (pd.Timedelta(-1500, "us"), '"-PT0.0015S"'),
        (Row(anything=np.int64(3)), '{"anything":3,"at":null,"took":null}'),
    ],
)
def test_a_scalar_is_stored_exactly(value, text):
    assert encode(value, "it") == text


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"at": pd.NaT}, "at at: NaT is not a time; use None"),
        (pd.NA, "NAType has no JSON form"),
        (pd.Timedelta(1500, "ns"), "finer than a microsecond"),
        (np.timedelta64(5, "ns"), "timedelta64 has no JSON form"),
        (np.datetime64("NaT", "ns"), "datetime64 has no JSON form"),
        (np.float32("nan"), "not a finite number"),
        (np.complex64(1), "complex64 has no JSON form"),
        (np.arange(2), r"use \.tolist\(\)"),
        (Row(at=pd.NaT), "NaT is not a time"),
        (Row(anything=pd.NaT), "NaT is not a time"),
        (Row(anything=np.float32("nan")), "not a finite number"),
        (Row(at=pd.Timestamp("2026-01-02T03:04:05.123456789")), "would be read back"),
        (Row(took=pd.Timedelta(1500, "ns")), "finer than a microsecond"),
    ],
)
def test_what_would_be_changed_is_refused(value, cause):
    with pytest.raises(EncodingError, match=cause):
        encode(value, "it")


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="a long double is a double here")
def test_a_long_double_is_not_rounded():
    with pytest.raises(EncodingError, match="does not fit in a 64-bit float"):
        encode(np.longdouble(1) / 3, "it")


def test_neither_library_is_imported_for_a_value_of_an_unknown_type():
    program = """
import contextlib, sys
from callboard import EncodingError
from callboard.workflow.values.codec import encode
with contextlib.suppress(EncodingError):
    encode(object(), "it")
assert not {"numpy", "pandas"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
