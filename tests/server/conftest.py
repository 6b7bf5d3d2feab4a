import pytest

from tests.server.scripted_endpoint import endpoint


@pytest.fixture(scope="module")
def script():
    with endpoint() as start:
        yield start
