"""Fixtures, and the quick tier. LFC_BIN names the programs' folder, build/bin by default."""

import pytest

from harness import Project
from prepared import Workshop


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run what is marked `long`")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "long(*quick): runs only with --all, but for the cases with these ids"
    )


def pytest_collection_modifyitems(config, items):
    def is_quick(item):
        mark = item.get_closest_marker("long")
        return not mark or item.name in [f"{item.originalname}[{id}]" for id in mark.args]

    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if not is_quick(item)])
        items[:] = filter(is_quick, items)


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    """Lets the tests that use the same model and shapes compile it once."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def project(tmp_path, shared_cache):
    return Project(tmp_path, shared_cache)


@pytest.fixture
def llama(project):
    """A project with a small Llama and random tokens, ready to train."""
    project.add_model("llama")
    project.add_tokens()
    return project


@pytest.fixture
def workshop(tmp_path):
    return Workshop(tmp_path)
