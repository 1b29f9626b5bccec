"""Properties of tar members, .npy files, tables and the manifest."""

import io
import json
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from roboshard import DamagedError, StoreError
from roboshard.format import npy, tar
from roboshard.format.index import EPISODE, index_dtype
from roboshard.format.manifest import parse_manifest
from roboshard.format.tables import MappedTable
from roboshard.store import load_version
from roboshard.store.objects import write_table
from roboshard.store.storage import LocalStorage
from testkit.support import flip_byte


@pytest.mark.slow
@given(st.from_regex(r"[a-z0-9_.-]{1,100}", fullmatch=True), st.integers(0, 2**32))
def test_tar_headers_are_those_of_tarfile(name, size):
    info = tarfile.TarInfo(name)
    info.size, info.mode = size, 0o444
    assert tar.header(name, size) == info.tobuf(tarfile.USTAR_FORMAT)


def test_a_member_too_large_for_its_header_is_refused():
    assert len(tar.header("a", 8**11 - 1)) == tar.BLOCK
    with pytest.raises(ValueError, match="at most"):
        tar.header("a", 8**11)


@given(
    st.sampled_from([np.dtype("<f4"), np.dtype(bool), EPISODE, index_dtype(3)]), st.lists(st.integers(0, 4), max_size=3)
)
def test_numpy_reads_our_npy(dtype, shape):
    array = np.zeros(shape, dtype)
    for loaded in (np.load(io.BytesIO(npy.dumps(array))), npy.view(npy.dumps(array))):
        assert (loaded.dtype, loaded.shape) == (dtype, array.shape)


def test_a_table_checks_each_block_before_its_rows_are_used(tmp_path):
    values = np.arange(600_000, dtype="<f4").reshape(-1, 6)
    table = write_table(LocalStorage(str(tmp_path)), values.dtype, values.shape, np.array_split(values, 7))
    path, checksums = (tmp_path / f"objects/{blob.sha256}.npy" for blob in (table.data, table.checksums))
    assert np.array_equal(np.load(path), values)
    flip_byte(path, 128 + 50_000 * 24)
    mapped = MappedTable(str(path), table.data.size, checksums.read_bytes(), "")
    assert np.array_equal(mapped.take(np.array([[3, 99_999]])), values[None, [3, 99_999]])
    for read in (lambda: mapped.take(np.array([1, 50_000])), lambda: mapped.span(40_000, 50_001)):
        with pytest.raises(DamagedError, match=path.name):
            read()


def test_the_manifest_is_canonical_and_a_newer_format_is_refused_by_name(arm):
    data = load_version(arm).manifest.to_bytes()
    assert data == json.dumps(json.loads(data), sort_keys=True, separators=(",", ":")).encode()
    with pytest.raises(StoreError, match="has format 3, and this roboshard reads up to 2"):
        parse_manifest(b'{"format": 3, "shards": "different"}', "here")
