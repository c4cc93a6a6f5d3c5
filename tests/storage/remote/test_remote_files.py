"""Remote files: server limitations, transient errors, cache keys and credentials."""

import errno
import gzip
import logging
import pickle
import socket
import ssl
import threading
import time
import traceback
from itertools import count

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from support.file_server import file_server  # noqa: F401

from foldwise.backends.errors import DataError, FoldwiseError, StoreError
from foldwise.backends.runtime.cancellation import CancelledError
from foldwise.backends.runtime.thread_pool import create_thread_pool
from foldwise.flows.deployment.object_loader import load_model, save_model
from foldwise.storage.remote import retry
from foldwise.storage.remote.retry import DataRetry, Retry
from foldwise.storage.remote.urls import redact
from foldwise.storage.sources import read
from foldwise.storage.store.store import Store

SECRET = "NOTAREALSECRET"
FRAME = pd.DataFrame({"x": np.arange(3000), "y": np.arange(3000) / 8})
# Small blocks, so that a small file takes several range requests.
OPTIONS = {"batch_rows": 1000, "storage_options": {"block_size": 4096}}


@pytest.fixture
def server(file_server, monkeypatch):  # noqa: F811
    monkeypatch.setattr(retry, "_INITIAL_BACKOFF_SECONDS", 0.001)
    FRAME.to_csv(file_server.directory / "a.csv", index=False)
    FRAME.to_parquet(file_server.directory / "a.parquet", row_group_size=1000)
    content = gzip.compress((file_server.directory / "a.csv").read_bytes())
    (file_server.directory / "a.csv.gz").write_bytes(content)
    return file_server


def fail_requests(server, status, start, stop):
    indices = count()
    server.get_error_status = lambda handler: status if start <= next(indices) < stop else None


def count_requests(server, url):
    server.requests.clear()
    read(url, **OPTIONS).to_pandas()
    return len(server.requests)


def format_all_exceptions(error):
    """Include the contexts that `raise ... from None` hides from a traceback."""
    if error is None:
        return ""
    linked_errors = (error.__cause__, error.__context__)
    text = "".join(traceback.format_exception(error)) + repr(error)
    return text + "".join(map(format_all_exceptions, linked_errors))


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.parquet"])
@pytest.mark.parametrize(
    "omitted_headers", [(), ("Content-Length",), ("Content-Length", "Last-Modified")]
)
def test_server_without_ranges_or_length_gives_all_rows(server, name, omitted_headers):
    server.supports_ranges, server.omitted_headers = False, omitted_headers
    source = read(f"{server.url}/{name}", **OPTIONS)
    assert_frame_equal(source.to_pandas(), FRAME)
    assert source.describe_files()[0]["size"] == (server.directory / name).stat().st_size


def test_download_is_reused_by_next_job_and_verified_by_executor(server, tmp_path):
    server.omitted_headers = ("Content-Length",)
    source = read(f"{server.url}/a.parquet")
    [file] = source._file_set.files
    source.attach(Store(tmp_path).results, Store(tmp_path).get_scratch_namespace("run"))
    assert [method for method, *_ in server.requests].count("GET") == 3  # two only for the size
    pickled_file = pickle.dumps(file)
    del source, file
    FRAME[:5].to_parquet(server.directory / "a.parquet")
    with (
        pytest.raises(DataError, match="changed while"),
        pickle.loads(pickled_file).open() as stream,
    ):
        stream.read()


def test_glob_sends_query_with_every_request(server):
    server.get_error_status = lambda handler: None if handler.path.endswith("?key=1") else 403
    assert_frame_equal(read(f"{server.url}/*.csv?key=1").to_pandas(), FRAME)


@pytest.mark.parametrize(("pattern", "status"), [("a.parquet", 503), ("*.csv.gz", 429)])
def test_transient_status_at_any_request_is_retried(server, pattern, status):
    url = f"{server.url}/{pattern}"
    for start in range(0, count_requests(server, url), 2):
        fail_requests(server, status, start, start + 3)
        assert_frame_equal(read(url, **OPTIONS).to_pandas(), FRAME)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet"])
@pytest.mark.parametrize(
    ("status", "error_class", "message"),
    [(403, DataError, r"is denied \(HTTP 403\)"), (503, StoreError, r"not answer \(HTTP 503\)")],
)
def test_lasting_error_names_status_and_omits_credentials(
    server, monkeypatch, caplog, name, status, error_class, message
):
    monkeypatch.setenv("FOLDWISE_STORE_PATIENCE", "0.005")
    caplog.set_level(logging.DEBUG)
    url = f"{server.url.replace('//', f'//user:{SECRET}@')}/{name}?X-Amz-Signature={SECRET}"
    for start in range(0, count_requests(server, url), 2):
        fail_requests(server, status, start, np.inf)
        with pytest.raises(error_class, match=message) as raised:
            read(url, **OPTIONS).to_pandas()
        assert SECRET not in format_all_exceptions(raised.value)
    assert name in caplog.text
    assert SECRET not in caplog.text


@pytest.mark.parametrize("status", [403, 404, 503])
@pytest.mark.parametrize(
    "use_url",
    [load_model, lambda url: save_model(1, url), lambda url: Store(url).results.put("key", 1)],
)
def test_model_output_and_store_errors_omit_signature(server, monkeypatch, caplog, use_url, status):
    monkeypatch.setenv("FOLDWISE_STORE_PATIENCE", "0")
    caplog.set_level(logging.DEBUG)
    server.get_error_status = lambda handler: status
    with pytest.raises((FoldwiseError, FileNotFoundError), match="/model") as raised:
        use_url(f"{server.url}/model?sig={SECRET}")
    assert SECRET not in format_all_exceptions(raised.value) + caplog.text


@pytest.mark.parametrize("change", ["truncate", "delete"])
def test_changed_file_is_reported_without_waiting(server, change):
    *_, partition = read(f"{server.url}/a.parquet", **OPTIONS).iter_partitions()
    path = server.directory / "a.parquet"
    path.write_bytes(b"PAR1") if change == "truncate" else path.unlink()
    with pytest.raises(DataError, match="changed while"):
        partition.read(["x"])


def test_keys_include_query_without_password(server):
    def get_keys(user_info, query):
        source = read(f"{server.url.replace('//', f'//{user_info}@')}/a.csv?{query}")
        return {source.identity, *(partition.key for partition in source.iter_partitions())}

    assert get_keys("user:a", "region=eu").isdisjoint(get_keys("user:a", "region=us"))
    assert get_keys("user:a", "region=eu") == get_keys("user:b", "region=eu")


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://user:a/b?c@host/a.csv", "https://host/a.csv"),
        ("https://user:a@b@host/a.csv?to=a@b&sig=c", "https://host/a.csv"),
        ("https://host:8080?to=a@b&sig=c", "https://host:8080"),
        ("https://token@[::1]:80/a@b.csv?token", "https://[::1]:80/a@b.csv"),
        ("zip://a.csv::https://user:a@host/a.zip?a/b=c", "zip://a.csv::https://host/a.zip"),
        ("az://container/a.csv?sv=1&sig=a/b", "az://container/a.csv"),
        ("s3://bucket/part-?/year=1/a@b.csv", "s3://bucket/part-?/year=1/a@b.csv"),
        ("data/a?b=c@d.csv", "data/a?b=c@d.csv"),
    ],
)
def test_redact_removes_only_credentials_and_query(url, expected):
    assert redact(url) == expected


def create_error(class_name, base=Exception, cause=None, **attributes):
    """Imitate an exception of gcsfs 2026.12, adlfs 2026.8 or their clients."""
    error = type(class_name, (base,), attributes)(SECRET)
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "is_transient"),
    [
        (create_error("HttpError", code=503), True),
        (create_error("HttpError", code="429"), True),
        (create_error("HttpError", code=401), False),
        (create_error("ChecksumError"), True),
        (create_error("ChunkedEncodingError", OSError), True),
        (OSError(f"Forbidden: {SECRET}"), False),
        (create_error("HttpResponseError", status_code=500), True),
        (create_error("HttpResponseError", status_code=403), False),
        (create_error("ServiceRequestError"), True),
        (create_error("Wrapper", RuntimeError, create_error("ServiceResponseError")), True),
        (create_error("Wrapper", FileNotFoundError, create_error("Any", status_code=503)), True),
        (create_error("ConnectionError", cause=ssl.SSLCertVerificationError()), False),
        (create_error("ConnectionError", cause=socket.gaierror(socket.EAI_NONAME, "")), False),
        (create_error("ConnectionError", cause=socket.gaierror(socket.EAI_AGAIN, "")), True),
    ],
)
@pytest.mark.parametrize("retry_class", [Retry, DataRetry])
def test_only_transient_client_error_is_retried(monkeypatch, retry_class, error, is_transient):
    monkeypatch.setattr(retry, "_INITIAL_BACKOFF_SECONDS", 0)
    errors = [error]

    def request():
        if errors:
            raise errors.pop()
        return "response"

    if is_transient:
        assert retry_class("gs://bucket")(request) == "response"
    else:
        with pytest.raises(FoldwiseError, match="gs://bucket") as raised:
            retry_class("gs://bucket")(request)
        assert SECRET not in format_all_exceptions(raised.value)


@pytest.mark.parametrize("error_class", [CancelledError, StoreError])
def test_backoff_in_worker_ends_when_job_ends(monkeypatch, error_class):
    monkeypatch.setattr(retry, "_INITIAL_BACKOFF_SECONDS", 60)
    store_retry, cancellation, has_failed = Retry("store"), threading.Event(), threading.Event()

    def request():
        has_failed.set()
        raise OSError(errno.EBUSY, "busy")

    with create_thread_pool(1, cancellation) as pool:
        future = pool.submit(store_retry, request)
        has_failed.wait()
        time.sleep(0.05)
        cancellation.set() if error_class is CancelledError else store_retry.disable_retries()
        assert isinstance(future.exception(timeout=10), error_class)
