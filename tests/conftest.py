import pytest
from hypothesis import settings

from tests.harness import Run

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no NVIDIA GPU")


@pytest.fixture
def new_run(tmp_path):
    """Makes runs that share a working directory, and ends whatever they leave running."""
    runs = []

    def make(name="run", env=None):
        runs.append(Run(tmp_path, name, env))
        return runs[-1]

    yield make
    for each in runs:
        each.close()


@pytest.fixture
def run(new_run):
    return new_run()
