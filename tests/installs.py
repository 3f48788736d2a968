"""Install the committed source in each way that users do, outside the checkout, and run the README's example.

python tests/installs.py TORCH_VERSION
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NO_COMPILER = {"CC": "/no/such/compiler", "CXX": "/no/such/compiler"}


def main(folder, torch_version):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}

    def run(*command, **variables):
        done = subprocess.run(command, cwd=folder, env=environment | variables, text=True, capture_output=True)
        if done.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
        return done

    run(sys.executable, "-m", "venv", "venv")
    pip, torchrun = (folder / "venv" / "bin" / name for name in ("pip", "torchrun"))
    run(pip, "install", "--no-compile", f"torch=={torch_version}", "build")
    run("git", "clone", ROOT, "source")
    run(pip.with_name("python"), "-m", "build", "--outdir", "dist", "source")
    (wheel,), (sdist,) = (folder.glob(f"dist/*{suffix}") for suffix in (".whl", ".tar.gz"))
    (folder / "train.py").write_text(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1])

    ways = [("wheel", wheel, {}), ("sdist", sdist, {}), ("git URL", f"git+{ROOT.as_uri()}", {})]
    for name, source, variables in [*ways, ("sdist, with no compiler", sdist, NO_COMPILER)]:
        run(pip, "install", "--no-cache-dir", "--no-compile", source, **variables)
        launch = torchrun, "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"
        done = run(*launch, "train.py", SHARDWISE_CACHE=str(folder / "caches" / name), **variables)
        losses = sorted(map(float, re.findall(r"\d+\.\d{4}", done.stdout)))
        assert len(losses) == 20 and losses[::2] == losses[1::2] and losses[0] < losses[-1] / 2, done.stdout
        for warning in ("no C++ compiler", "C core is not built"):
            assert (warning in done.stderr) == bool(variables), done.stderr
        run(pip.with_name("shardwise"), "--help")
        run(pip, "uninstall", "--yes", "shardwise")
        print(f"{name}: the loss fell from {losses[-1]} to {losses[0]}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), sys.argv[1])
