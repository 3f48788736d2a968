"""Install the committed source in each way that users do, outside the checkout, and run the README's example.

python tests/installs.py TORCH_VERSION [pip] [conda]
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NO_COMPILER = {"CC": "/no/such/compiler", "CXX": "/no/such/compiler"}


def run(*command, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    done = subprocess.run(command, env=environment | variables, text=True, capture_output=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done


def install_and_train(name, python, source, **variables):
    run(python, "-m", "pip", "install", "--no-cache-dir", "--no-compile", source, **variables)
    launch = python.with_name("torchrun"), "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"
    done = run(*launch, "train.py", SHARDWISE_CACHE=str(Path("caches", name).resolve()), **variables)
    losses = sorted(map(float, re.findall(r"\d+\.\d{4}", done.stdout)))
    assert len(losses) == 20 and losses[::2] == losses[1::2] and losses[0] < losses[-1] / 2, done.stdout
    for warning in ("no C++ compiler", "C core is not built", "is using gloo"):
        assert (warning in done.stderr) == bool(variables), done.stderr
    run(python.with_name("shardwise"), "--help")
    run(python, "-m", "pip", "uninstall", "--yes", "shardwise")
    print(f"{name}: the loss fell from {losses[-1]} to {losses[0]}", flush=True)


def with_pip(torch_version):
    run(sys.executable, "-m", "venv", "venv")
    python = Path.cwd() / "venv" / "bin" / "python"
    run(python, "-m", "pip", "install", "--no-compile", f"torch=={torch_version}", "build")
    run(python, "-m", "build", "--outdir", "dist", "source")
    (wheel,), (sdist,) = (Path.cwd().glob(f"dist/*{suffix}") for suffix in (".whl", ".tar.gz"))
    for name, source in [("wheel", wheel), ("sdist", sdist), ("git URL", f"git+{Path('source').resolve().as_uri()}")]:
        install_and_train(name, python, source)
    install_and_train("sdist, with no compiler", python, sdist, **NO_COMPILER)


def with_conda(torch_version):
    """Its Python is built for an old C library, and its torch takes Sleef and OpenMP from other packages."""
    if not shutil.which("micromamba"):
        print("conda-forge: skipped, since micromamba is not installed", flush=True)
        return
    prefix, packages = Path.cwd() / "conda", ["python=3.12", f"pytorch={torch_version}=cpu*", "pip"]
    run("micromamba", "create", "--yes", "--prefix", prefix, "--override-channels", "-c", "conda-forge", *packages)
    install_and_train("conda-forge", prefix / "bin" / "python", Path.cwd() / "source")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        run("git", "clone", ROOT, "source")
        Path("train.py").write_text(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1])
        for installer in sys.argv[2:] or ["pip", "conda"]:
            {"pip": with_pip, "conda": with_conda}[installer](sys.argv[1])
