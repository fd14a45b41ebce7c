import graphlib

import grimp


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions, and for type checking, count too."""
    graph = grimp.build_graph("fl_dp", cache_dir=None)
    modules = graph.modules - {"fl_dp"}  # which imports the public names on first use
    imports = {name: graph.find_modules_directly_imported_by(name) & modules for name in modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100
