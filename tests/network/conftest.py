import shutil

import pytest


@pytest.fixture(autouse=True)
def _store(tmp_path, _empty_store):
    shutil.copy(_empty_store, tmp_path)
