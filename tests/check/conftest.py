import pytest
from steering_kit import Run


@pytest.fixture
def run(tmp_path):
    return lambda body, **options: Run(body, tmp_path, **options)
