import graphlib
import subprocess
import sys

import grimp
import pytest


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions, and for type checking, count too."""
    graph = grimp.build_graph("fl_dp", cache_dir=None)
    modules = graph.modules - {"fl_dp"}  # which imports the public names on first use
    imports = {name: graph.find_modules_directly_imported_by(name) & modules for name in modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100


@pytest.mark.slow
def test_no_optional_library_is_imported_before_it_is_needed():
    modules = "fl_dp.api, fl_dp.extend, fl_dp.data.sources.huggingface, fl_dp.models.custom"
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"datasets", "peft", "transformers"} & set(loaded.stdout.split())
