import pytest

from egoground.benchmark.dataset import open_dataset
from support.tiny_dataset import write_tiny_dataset


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    return write_tiny_dataset(tmp_path_factory.mktemp("rooms"), train=3, val=2, test=0)


@pytest.fixture(scope="session")
def dataset(data_root):
    return open_dataset(data_root, "train")
