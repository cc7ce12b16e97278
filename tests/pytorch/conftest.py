"""One server that holds every table, and the Python client, from its source, to call it."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "tests/interop"), str(ROOT / "clients/python/src")]
pytest.register_assert_rewrite("oracle")
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    from oracle import TABLES, connected, save_tables

    tables = tmp_path_factory.mktemp("tables")
    save_tables(tables / "all.safetensors", TABLES.values())
    recipes = Path(__file__).parent / "recipes"
    with connected("--tables", tables, "--recipes", recipes, "--workers", "3") as client:
        yield client


@pytest.fixture
def rng(request):
    """Each test has a seed of its own, whichever others run."""
    return np.random.default_rng(list(request.node.name.encode()))
