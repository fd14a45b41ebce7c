"""Build the wheel, and run the main job, a report and the UI from it in an empty folder.

The wheel goes into a new environment, which borrows only the dependencies from this one.
"""

import socket
import subprocess
import sys
import sysconfig
import time
import urllib.request
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parent.parent


def install(folder: Path) -> Path:
    """Build the wheel, install it in a new environment, and return that one's folder of
    programs."""
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    venv.create(folder / "venv")
    programs, wheel = folder / "venv" / "bin", next(folder.glob("*.whl"))
    subprocess.run(
        [*pip, "--python", programs / "python", "install", "--no-deps", wheel], check=True
    )
    packages = next(folder.glob("venv/lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return programs


def check_ui(program: Path, work: Path) -> None:
    """Start the UI on a free local port, and wait until it serves the experiment."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = (
        f"http://127.0.0.1:{port}/api/2.0/mlflow/experiments/get-by-name?experiment_name=fl_dp"
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen([program, "ui", "--port", str(port)], cwd=work) as server:
        try:
            for _ in range(120):
                try:
                    direct.open(address, timeout=5).close()
                    return
                except OSError:
                    time.sleep(1)
            raise SystemExit("The UI did not serve the experiment.")
        finally:
            server.terminate()


def main() -> None:
    """Run the whole check, and exit with a message if a step fails."""
    with TemporaryDirectory() as name:
        programs, work = install(Path(name)), Path(name) / "work"
        work.mkdir()
        where = [programs / "python", "-c", "import fl_dp.config as c; print(c.CONF)"]
        if name not in subprocess.check_output(where, cwd=work, text=True):  # type: ignore[arg-type]
            raise SystemExit("The checkout was imported, and not the wheel.")
        for arguments in (["-m", "epsilon=1,10,100"], ["report", "fl_dp"]):
            subprocess.run([programs / "fl-dp", *arguments], cwd=work, check=True)
        check_ui(programs / "fl-dp", work)
    print("The wheel works.")


if __name__ == "__main__":
    main()
