import json
import os
import time

import numpy as np
import pytest
from support.s3 import s3  # noqa: F401

from foldwise.backends.errors import StoreError
from foldwise.cli import main
from foldwise.storage.hashing.keys import combine_keys
from foldwise.storage.store.garbage_collection import DAY, GarbageCollector
from foldwise.storage.store.runs import Run
from foldwise.storage.store.store import Store

JOB, OTHER_JOB = combine_keys("job"), combine_keys("other job")
TEN_KB = np.full(1230, np.pi)


def simulate_job(url, writes=(), reads=()):
    """Use the store as a job does, and return the names in `reads` that it holds."""
    store = Store(url)
    collector = GarbageCollector(store)
    with collector.track_usage():
        collector.prepare()
        store.results.put_many({combine_keys(name): TEN_KB for name in writes})
        return [name for name in reads if store.results.get(combine_keys(name)) is not None]


def interrupt_run(store, job=JOB):
    run = Run(store, job)
    with pytest.raises(KeyboardInterrupt), run.activate():
        run.spills.put("spill", TEN_KB)
        raise KeyboardInterrupt
    return run


def complete_run(store, job=JOB):
    with (run := Run(store, job)).activate():
        return run


def backdate_files(directory, days):
    for path in directory.rglob("*"):
        os.utime(path, (time.time() - days * DAY,) * 2)


def test_newer_format_raises(tmp_path):
    simulate_job(tmp_path)
    (tmp_path / "_foldwise" / "settings").write_text('{"format": 2}')
    with pytest.raises(StoreError, match=r"format 2.*Upgrade foldwise"):
        simulate_job(tmp_path)


@pytest.mark.parametrize("text", ["", "[1]", '{"cap": "x", "size": NaN}', '{"cap": Infinity}'])
def test_malformed_metadata_is_ignored(tmp_path, text):
    simulate_job(tmp_path, writes="a")
    for name in ("settings", "usage"):
        (tmp_path / "_foldwise" / name).write_text(text)
    assert simulate_job(tmp_path, reads="a") == ["a"]


def test_least_recently_used_results_evicted_first(tmp_path):
    GarbageCollector(Store(tmp_path)).set_cap(55_000)
    simulate_job(tmp_path, writes="abcd")
    backdate_files(tmp_path, 1)
    simulate_job(tmp_path, reads="ac")
    simulate_job(tmp_path, writes="ef")
    assert simulate_job(tmp_path, reads="abcdef") == list("acef")


def test_s3_store_listed_only_above_cap(s3):  # noqa: F811
    GarbageCollector(Store(url := s3.create_bucket())).set_cap(55_000)
    simulate_job(url, writes="ab")
    s3.requests.clear()
    simulate_job(url, writes="cd", reads="a")
    assert all("_foldwise" in request.path for request in s3.requests)  # a listing names the bucket
    simulate_job(url, writes="ef")
    assert len(simulate_job(url, reads="abcdef")) == 4


def test_resume_reuses_seed_and_spills_until_success(tmp_path):
    store = Store(tmp_path)
    stopped = interrupt_run(store)
    assert complete_run(store, OTHER_JOB).seed != stopped.seed
    assert interrupt_run(store).seed == stopped.seed
    assert stopped.spills.get("spill") is not None
    assert complete_run(store).seed == stopped.seed
    assert GarbageCollector(store).list_job_directories() == []
    assert complete_run(store).seed != stopped.seed


def test_concurrent_run_leaves_seed_and_spills(tmp_path):
    store = Store(tmp_path)
    first = Run(store, JOB)
    with pytest.raises(KeyboardInterrupt), first.activate():
        first.spills.put("spill", 1)
        first.scratch.put("summary", 2)
        assert complete_run(store).seed != first.seed
        assert (first.spills.get("spill"), first.scratch.get("summary")) == (1, 2)
        raise KeyboardInterrupt
    assert complete_run(store).seed == first.seed


def test_remote_run_shares_seed_and_keeps_files(tmp_path):
    store = Store(tmp_path)
    remote_run = interrupt_run(store)
    remote_run.scratch.put("pulse", ("another machine", 1, time.time()))
    assert complete_run(store).seed == remote_run.seed
    assert GarbageCollector(store).collect(0) == 0
    remote_run.scratch.put("pulse", ("another machine", 1, time.time() - DAY))
    assert complete_run(store).seed == remote_run.seed
    assert GarbageCollector(store).list_job_directories() == []


def test_unused_directories_collected_after_grace_period(tmp_path):
    store, root = Store(tmp_path), tmp_path / "_foldwise"
    simulate_job(tmp_path, writes="a")
    stopped = interrupt_run(store)
    stopped.scratch.put("summary", 1)
    (temp_file := root / "results" / "drafts" / combine_keys("draft")).write_text("half")
    foreign = [
        tmp_path / combine_keys("mine"),
        root / "results" / "notes.txt",
        root / "jobs" / "notes.txt",
    ]
    for path in foreign:
        path.write_text("mine")

    def collect_after(days):
        backdate_files(tmp_path, days)
        (root / "usage").unlink()
        simulate_job(tmp_path)
        return [
            temp_file.exists(),
            bool(stopped.scratch.list_keys()),
            bool(stopped.spills.list_keys()),
        ]

    with (live := Run(store, OTHER_JOB)).activate():
        live.spills.put("spill", 1)
        assert collect_after(0) == [True, True, True]
        assert collect_after(2) == [False, False, True]
        assert collect_after(8) == [False, False, False]
        assert (live.spills.get("spill"), live.scratch.list_keys()) == (1, ["pulse"])
    GarbageCollector(store).trim(0, 0)
    assert all(path.exists() for path in foreign)


def test_store_command_reports_lists_and_prunes(tmp_path, capsys):
    def run_command(*arguments):
        assert main(["store", *arguments, "--store", str(tmp_path), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    simulate_job(tmp_path, writes="abc")
    interrupt_run(Store(tmp_path))
    assert run_command("--cap", "1GB").items() >= {"cap": 10**9, "results": 3}.items()
    assert [entry["state"] for entry in run_command("list")["entries"]] == ["kept"] * 3 + [
        "stopped"
    ]
    assert run_command("prune").items() >= {"cap": 10**9, "freed": 0, "unfinished_jobs": 1}.items()
    pruned = run_command("prune", "--to", "15kB", "--stopped")
    assert (pruned["results"], pruned["leftovers_size"]) == (1, 0)
    assert main(["store", "list", "--store", str(tmp_path)]) == 0
    assert "results: 1\n" in capsys.readouterr().out


def test_store_command_on_missing_path_creates_nothing(tmp_path, capsys):
    assert main(["store", "--store", str(tmp_path / "typo")]) == 1
    assert "There is no store at" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
