import pytest

from tests.backends import skip_unless_gpu_has


@pytest.fixture
def grouped_gemm():
    skip_unless_gpu_has("grouped GEMM")
