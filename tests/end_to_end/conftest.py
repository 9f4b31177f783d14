import pytest

from recam.engine import cluster


@pytest.fixture(scope="module")
def local_ray():
    with cluster.connected(verbose=False):
        yield
