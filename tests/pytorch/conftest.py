import pytest

from mstorch.parallel import _fully_sharded


@pytest.fixture
def small_buckets(monkeypatch):
    """A tiny model is taken apart into blocks and buckets, as a large one is."""
    monkeypatch.setattr(_fully_sharded, "_LEAST_BUCKET_BYTES", 256)
