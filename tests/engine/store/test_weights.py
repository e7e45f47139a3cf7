"""Large arrays in the cache."""

import shutil

import numpy as np
import pytest

from support import assert_same, floats
from thunkline.engine.native import cache
from thunkline.engine.store import objects, weights
from thunkline.errors import InputError

pytestmark = pytest.mark.usefixtures("empty_cache")

LARGE = floats(256, 256)


@pytest.mark.posix
def test_equal_bytes_are_mapped_once_and_outlive_their_entry(empty_cache):
    first, second = weights.keep(LARGE), weights.keep(LARGE.reshape(-1).copy())
    assert np.shares_memory(first, second)
    assert not first.flags.writeable
    assert [status.st_size for status in cache.entries().values()] == [LARGE.nbytes]
    shutil.rmtree(empty_cache)
    weights.drop_idle_pages()
    assert_same(first, LARGE)


@pytest.mark.parametrize("damage", [b"", b"short", bytes(LARGE.nbytes)])
def test_a_damaged_entry_is_not_used_and_is_written_again(damage):
    key = weights.entry_of(weights.keep(LARGE)).key
    [path] = cache.entries()
    path.chmod(0o600)
    path.write_bytes(damage)
    assert weights.reopen(key) is None
    assert_same(weights.keep(LARGE), LARGE)
    assert path.read_bytes() == LARGE.tobytes()


@pytest.mark.posix
def test_an_entry_that_others_may_write_is_not_used():
    key = weights.entry_of(weights.keep(LARGE)).key
    (cache.cache_folder() / key).chmod(0o666)
    assert weights.reopen(key) is None


def test_a_weight_stays_in_memory_if_the_cache_cannot_take_it(monkeypatch, empty_cache):
    monkeypatch.setenv("THUNKLINE_CACHE_BYTES", str(LARGE.nbytes - 1))
    assert weights.keep(LARGE) is LARGE
    monkeypatch.delenv("THUNKLINE_CACHE_BYTES")
    empty_cache.write_text("not a folder")
    with pytest.warns(RuntimeWarning, match="cannot write"):
        assert weights.keep(LARGE) is LARGE


@pytest.mark.posix
def test_the_bound_holds_as_weights_arrive_and_must_be_a_number(monkeypatch):
    monkeypatch.setenv("THUNKLINE_CACHE_BYTES", str(3 * LARGE.nbytes))
    kept = [weights.keep(LARGE + number) for number in range(8)]
    assert len(cache.entries()) == 3
    assert_same(kept, [LARGE + number for number in range(8)])
    monkeypatch.setenv("THUNKLINE_CACHE_BYTES", "2G")
    with pytest.raises(InputError, match="THUNKLINE_CACHE_BYTES: expected a number of bytes"):
        weights.keep(-LARGE)


@pytest.mark.posix
def test_stored_views_keep_their_strides_and_name_their_entry():
    kept = weights.keep(LARGE)
    views = [kept[3:, ::-2].T, np.broadcast_to(LARGE[0, :5], (10**6, 5)), kept[:0], LARGE[0, :0]]
    assert len(objects.dumps(views)) < 1000
    objects.write("views", views)
    read = objects.read("views")
    assert_same(read, views)
    assert [x.strides for x in read[:2]] == [x.strides for x in views[:2]]
    (cache.cache_folder() / weights.entry_of(kept).key).unlink()
    assert objects.read("views") is None
