import pytest

from tests.clusters.harness import Cluster
from tests.e2e.conftest import no_gpus, no_launch_variables  # noqa: F401


@pytest.fixture(scope="session")
def two_hosts():
    """Shared: a test that cuts the link makes a Cluster of its own."""
    with Cluster("with-two-hosts") as cluster:
        yield cluster


@pytest.fixture(scope="session")
def slurm():
    with Cluster("with-slurm") as cluster:
        yield cluster
