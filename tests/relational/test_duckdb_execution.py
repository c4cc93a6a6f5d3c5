"""A DuckDB query survives running out of memory once, and stops on Ctrl-C."""

import signal
import threading
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support.relational import assert_frames_match, run_prepare

import foldwise as fw
from foldwise.backends.relational import duckdb_engine
from foldwise.relational import Filter, OrderBy, col

FRAME = pd.DataFrame({"id": np.random.default_rng(0).permutation(9000), "group": 7})


@pytest.mark.parametrize("delivered_tables", [0, 2])
def test_query_continues_after_out_of_memory_error(delivered_tables, monkeypatch):
    decode, call_count = duckdb_engine.decode, 0

    def fail_once(result, statement):
        nonlocal call_count
        if (call_count := call_count + 1) == delivered_tables + 1:
            raise OSError("Out of Memory Error: failed to pin block")
        return decode(result, statement)

    monkeypatch.setattr(duckdb_engine, "decode", fail_once)
    result = run_prepare([Filter(col("id") >= 10), OrderBy("id")], {"data": FRAME})
    assert_frames_match(result, FRAME[FRAME["id"] >= 10].sort_values("id"))


def test_repeated_out_of_memory_error_raises(monkeypatch):
    def fail(result, statement):
        raise OSError("Out of Memory Error: failed to pin block")

    monkeypatch.setattr(duckdb_engine, "decode", fail)
    with pytest.raises(fw.BudgetError, match="raise memory="):
        run_prepare(OrderBy("id"), {"data": FRAME})


def test_interrupt_stops_query_between_batches(monkeypatch):
    stream, interrupt_times = duckdb_engine.stream, []

    def send_interrupt():
        interrupt_times.append(time.monotonic())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def stream_slowly(statement, *arguments):
        """Yield the first rows, then scan billions of rows that the filter rejects."""
        rows = "SELECT range AS r0 FROM range(2000000000) WHERE range < 3e6 OR hash(range) = 3"
        slow = replace(statement, definitions=f"t0 AS ({rows})", selection="r0", table="t0")
        tables = stream(slow, *arguments)
        next(tables)
        threading.Timer(1, send_interrupt).start()
        yield from (table[:0] for table in tables)

    monkeypatch.setattr(duckdb_engine, "stream", stream_slowly)
    with pytest.raises(KeyboardInterrupt):
        run_prepare(Filter(col("id").is_null()), {"data": FRAME[["id"]]})
    assert time.monotonic() - interrupt_times[0] < 2
