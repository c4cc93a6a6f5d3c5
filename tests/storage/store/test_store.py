import errno
import json
import os
import shutil
import stat
import struct
import threading
import time
import traceback
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from scipy import sparse
from support.s3 import SECRET, s3  # noqa: F401

from foldwise.backends.errors import StoreError
from foldwise.storage.home import get_secret
from foldwise.storage.serialization import entry
from foldwise.storage.store.filesystem import ByteRange
from foldwise.storage.store.store import Store

LOADED = []


def record_load():
    LOADED.append(True)
    return "loaded"


class LoadRecorder:
    def __reduce__(self):
        return record_load, ()


@pytest.fixture(params=["local", "memory", "s3"])
def namespace(request, tmp_path):
    if request.param == "s3":
        return Store(request.getfixturevalue("s3").create_bucket()).results
    return Store(tmp_path if request.param == "local" else f"memory://{tmp_path}").results


@pytest.fixture
def local_namespace(tmp_path):
    LOADED.clear()
    return Store(tmp_path).results


def read_raw_entry(namespace, key):
    return namespace.backend.read([ByteRange(f"results/{key}")])[0]


def write_raw_entry(namespace, key, content):
    namespace.backend.write({f"results/{key}": [content]})


def make_entry(header, body=b""):
    """Return an entry with a valid header checksum, which needs no signing key."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<QQ", len(text), xxhash.xxh3_64_intdigest(text)) + text + body


def split_entry(content):
    end = 16 + struct.unpack_from("<Q", content)[0]
    return json.loads(content[16:end]), content[end:]


def test_values_round_trip(namespace):
    values = {
        "plain": (1, 2.5, "é", None, [True], {"a": 10**30}),
        "integers": np.arange(-3000, 30_000),
        "columns first": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        "empty": np.zeros((0, 2)),
        "scalar": np.float32(1),
        "masked": np.ma.array([1, 2], mask=[0, 1]),
        "pickled": Fraction(1, 3),
    }
    namespace.put_many(
        values | {"arrow": pa.array(["a", None]), "sparse": sparse.csr_array(np.eye(3))}
    )
    assert repr(namespace.get_many([*values, "absent"])) == repr(values)
    assert (namespace.get("sparse").toarray() == np.eye(3)).all()
    assert namespace.get("arrow").to_pylist() == ["a", None]
    namespace.remove("sparse", "arrow", "absent")
    assert set(namespace.list_keys()) == set(values)
    namespace.clear()
    assert namespace.list_keys() == []


def test_truncated_entry_returns_none(namespace):
    namespace.put("key", np.sqrt(np.arange(5000)))
    content = read_raw_entry(namespace, "key")
    for length in (0, 7, 30, 16_384, len(content) - 1):
        write_raw_entry(namespace, "key", content[:length])
        assert namespace.get("key") is None
        assert namespace.get_parts("key") is None


def test_modified_entry_returns_none(local_namespace):
    local_namespace.put("key", (np.arange(3.0), Fraction(1, 3)))
    content = read_raw_entry(local_namespace, "key")
    for index in range(len(content)):
        write_raw_entry(
            local_namespace,
            "key",
            content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :],
        )
        assert local_namespace.get("key") is None


def make_header(descriptor, offset=0, length=8, sizes=(8,)):
    checksum = xxhash.xxh3_64_intdigest(b"\x07" * 8)
    return ["key", {"value": [offset, length, checksum, sizes, descriptor]}]


@pytest.mark.parametrize(
    "header",
    [
        b"not JSON",
        b"[" * 100_000,
        None,
        ["key", []],
        ["key", {"other": [0, 0, 0, [], None]}],
        ["key", {"value": "text"}],
        make_header(1, offset=-1000),
        make_header(1, offset=0.5),
        make_header(1, length=2**40),
        make_header(1, length=2**80),
        make_header(["numpy", "O", "O", [1], "C"]),
        make_header(["numpy", "|u1", "<U500000000", [8], "C"]),
        make_header(["numpy", "<f8", "<f8", [10**12], "C"]),
        make_header(["numpy", "<f8", "<f8", [1], "C"], sizes=[]),
        make_header(["arrow"]),
        make_header(["dataclass", "fractions.Fraction", [1]]),
        make_header(["dataclass", "foldwise.backends.columnar.table.Table", []]),
        make_header(["signed", None]),
        make_header(
            ["csr_array", ["tuple", [["list", [1]], ["list", [9]], ["list", [0, 1]]]], [1, 1]]
        ),
    ],
    ids=lambda header: str(header)[-40:],
)
def test_malformed_header_returns_none(local_namespace, header):
    write_raw_entry(local_namespace, "key", make_entry(make_header("sound"), b"\x07" * 8))
    assert local_namespace.get("key") == "sound"
    write_raw_entry(local_namespace, "key", make_entry(header, b"\x07" * 8))
    assert local_namespace.get("key") is None


def test_pickle_requires_valid_signature(local_namespace, monkeypatch):
    local_namespace.put("key", LoadRecorder())
    (_, index), body = split_entry(content := read_raw_entry(local_namespace, "key"))
    for descriptor in (["signed"], ["signed", ""], ["signed", "0" * 64]):
        write_raw_entry(
            local_namespace,
            "key",
            make_entry(["key", {"value": [*index["value"][:4], descriptor]}], body),
        )
        assert local_namespace.get("key") is None
    with monkeypatch.context() as patch:
        patch.setenv("FOLDWISE_SIGNING_KEY", "somebody else's")
        write_raw_entry(
            local_namespace, "key", b"".join(entry.pack("key", {"value": LoadRecorder()}))
        )
    assert local_namespace.get("key") is None
    assert not LOADED
    write_raw_entry(local_namespace, "key", content)
    assert local_namespace.get("key") == "loaded"


def test_signature_is_bound_to_key_and_part(local_namespace):
    local_namespace.put("key", LoadRecorder())
    (_, index), body = split_entry(read_raw_entry(local_namespace, "key"))
    write_raw_entry(local_namespace, "other", make_entry(["other", index], body))
    write_raw_entry(local_namespace, "key", make_entry(["key", {"part": index["value"]}], body))
    assert (local_namespace.get("other"), local_namespace.get_parts("key"), LOADED) == (
        None,
        None,
        [],
    )


def test_unpicklable_value_is_not_stored(local_namespace):
    assert local_namespace.put("key", lambda: 0).size == 0
    assert local_namespace.get("key") is None


def test_new_files_private_and_existing_directory_unchanged(tmp_path, monkeypatch):
    tmp_path.chmod(0o755)
    monkeypatch.setenv("FOLDWISE_HOME", str(tmp_path / "cache" / "home"))
    before = os.umask(0)
    try:
        for store in Store(tmp_path), Store(tmp_path / "new" / "store"), Store():
            store.results.put("key", Fraction(1))
            store.get_spill_namespace("job").put("key", 1)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o600, 0o700}
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


def test_store_of_other_user_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(StoreError, match="another user's"):
        Store(tmp_path)


def test_truncated_secret_is_regenerated(tmp_path, monkeypatch):
    monkeypatch.setenv("FOLDWISE_HOME", str(tmp_path))
    (tmp_path / "signing-key").write_text("ab")
    assert len(get_secret("signing-key")) == 64


def test_failed_write_keeps_entry_and_removes_temp_file(local_namespace, tmp_path):
    def iter_buffers():
        yield b"start"
        raise OSError(errno.ENOSPC, "No space left on device")

    local_namespace.put("key", 1)
    with pytest.raises(StoreError, match="out of space"):
        local_namespace.backend.write({"results/key": iter_buffers()})
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["key"]
    assert local_namespace.get("key") == 1


def test_concurrent_writes_and_clear(local_namespace):
    def write(index):
        for _ in range(100):
            local_namespace.put("key", np.full(1000, index))
            results.append(local_namespace.get("key"))

    results = []
    threads = [threading.Thread(target=write, args=[index]) for index in range(3)]
    for thread in threads:
        thread.start()
    for _ in range(20):
        local_namespace.clear()
    for thread in threads:
        thread.join()
    assert len(results) == 300
    assert all(result is None or len(set(result)) == 1 for result in results)


def test_missing_directory_retries_with_backoff(tmp_path, monkeypatch):
    namespace, delays = Store(tmp_path / "disk").results, []
    namespace.put("key", 1)
    shutil.move(tmp_path / "disk", tmp_path / "away")

    def pause(seconds):
        delays.append(seconds)
        if len(delays) == 6:
            shutil.move(tmp_path / "away", tmp_path / "disk")

    monkeypatch.setattr(time, "sleep", pause)
    assert namespace.get("key") == 1
    assert delays == sorted(delays)
    assert delays[-1] > 10 * delays[0]


def test_transient_s3_failure_is_retried(s3):  # noqa: F811
    namespace = Store(s3.create_bucket()).results
    for action in (
        lambda: namespace.put("key", 1),
        lambda: namespace.get("key"),
        namespace.list_keys,
    ):
        s3.failures = 2
        assert action()
        assert not s3.failures


@pytest.mark.parametrize(
    ("failure", "message"),
    [((503, "ServiceUnavailable"), "does not answer"), ((403, "AccessDenied"), "cannot be used")],
)
def test_persistent_failure_omits_credentials(s3, monkeypatch, failure, message):  # noqa: F811
    monkeypatch.setenv("FOLDWISE_STORE_PATIENCE", "0.1")
    namespace = Store(s3.create_bucket()).results
    s3.failures, s3.failure = np.inf, failure
    with pytest.raises(StoreError, match=f"^The store at s3://.* {message}.*$") as caught:
        namespace.get("key")
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_error_omits_url_password(s3):  # noqa: F811
    for url in (f"s3://tester:{SECRET}/x@bucket/store", f"unknown://tester:{SECRET}@bucket"):
        with pytest.raises(StoreError, match="://bucket") as caught:
            Store(url).results.put("key", 1)
        assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_partial_read_fetches_only_requested_columns(s3):  # noqa: F811
    namespace = Store(s3.create_bucket()).get_spill_namespace("job")
    columns = {str(index): np.full(20_000, float(index)) for index in range(20)}
    namespace.put_parts("batch", columns)
    s3.requests.clear()
    actual = namespace.get_parts("batch", ["3", "4", "17"])
    assert {name: values[-1] for name, values in actual.items()} == {"3": 3, "4": 4, "17": 17}
    assert [request.method for request in s3.requests] == ["GET"] * 3  # the header, 3 and 4, 17
    assert sum(request.response_bytes for request in s3.requests) < 1.05 * 3 * columns["3"].nbytes


def test_small_result_uses_one_request(s3):  # noqa: F811
    namespace = Store(s3.create_bucket()).results
    s3.requests.clear()
    namespace.put_many({"a": 1, "b": 2})
    assert namespace.get_many("abc") == {"a": 1, "b": 2}
    assert [request.method for request in s3.requests] == ["PUT"] * 2 + ["GET"] * 3


@pytest.mark.parametrize("digits", [0, 2, 5, 12])
def test_packed_floats_round_trip_exactly(tmp_path, digits):
    random = np.random.default_rng(digits)
    values = random.normal(scale=50, size=20_000).round(digits)
    special_values = [
        np.nan,
        -np.nan,
        -0.0,
        np.inf,
        -np.inf,
        1e308,
        5e-324,
        2.0**31,
        -(2.0**31),
        np.pi,
    ]
    values[1 : len(special_values) + 1] = special_values
    values[random.random(len(values)) < 0.02] = np.nan
    namespace = Store(tmp_path).results
    size = namespace.put("key", values).size
    assert namespace.get("key").tobytes() == values.tobytes()
    assert (size < 0.6 * values.nbytes) == (digits <= 5)
    namespace.put("strided", values[::-2])
    assert namespace.get("strided").tobytes() == values[::-2].tobytes()


@pytest.mark.parametrize("row_count", [0, 1, 700])
def test_grouped_columns_round_trip(tmp_path, row_count):
    random, dtypes = np.random.default_rng(row_count), ["<f8", "<i8", "<f4", "?", "u1"]
    table = random.normal(50, 9, size=(row_count, 1000)).round(2)
    parts = {str(index): column.astype(dtypes[index % 5]) for index, column in enumerate(table.T)}
    parts["5"] = table[:, 5]  # strided
    namespace = Store(tmp_path).results
    size = namespace.put_parts("key", parts | {"": row_count, "shorter": np.arange(3.0)}).size
    actual = namespace.get_parts("key")
    assert (actual.pop(""), actual.pop("shorter").tolist()) == (row_count, [0, 1, 2])
    assert {name: (part.dtype, part.tobytes()) for name, part in actual.items()} == {
        name: (part.dtype, part.tobytes()) for name, part in parts.items()
    }
    subset = namespace.get_parts("key", ["995"])
    assert subset["995"].tobytes() == parts["995"].tobytes()
    assert len(subset) <= 200
    assert namespace.get_parts("key", ["1000"]) is None
    assert row_count < 700 or size < 0.5 * sum(part.nbytes for part in parts.values())
