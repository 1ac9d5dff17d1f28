import pytest
from release import cases


@pytest.fixture(params=cases.RELEASES, ids=cases.label)
def release(request):
    """The folder of each release's fixtures."""
    return request.param
