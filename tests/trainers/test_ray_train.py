import pytest

from harness.train_workers import run_module
from tests.compression.test_examples import assert_has_learnt

pytestmark = pytest.mark.full


def test_the_example(ray):
    assert_has_learnt(run_module(ray, "with_ray_train"), ratio=100)
