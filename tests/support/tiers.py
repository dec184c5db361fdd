import pytest


def extended(*values):
    """A case of a parametrized test that only `make test-extended` runs."""
    return pytest.param(*values, marks=pytest.mark.extended)
