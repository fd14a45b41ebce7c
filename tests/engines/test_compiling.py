import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["80", "90"])
def test_the_kernels_compile_within_the_shared_memory_and_in_float32(capability, capsys):
    environment = {key: text for key, text in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks.kernels", capability]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    with capsys.disabled():
        print(f"\n{done.stdout}")
    assert done.returncode == 0, done.stderr
    rows = [line.split()[-4:] for line in done.stdout.splitlines()[1:]]
    assert len(rows) >= 7
    for _, _, spilled, tensor_cores in rows:
        assert int(spilled) < 2048 and tensor_cores == "no"
