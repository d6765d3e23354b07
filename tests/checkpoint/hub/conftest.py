import pytest

from tests.checkpoint.hub.harness import MODEL, UNREAD, User
from tests.checkpoint.hub.mock_hub import MockHub


@pytest.fixture
def hub():
    hub = MockHub()
    hub.publish(MODEL | UNREAD)
    yield hub
    hub.close()


@pytest.fixture
def user(hub, tmp_path):
    user = User(tmp_path, hub.url)
    yield user
    for process in user.processes:
        process.kill()
        process.wait()
