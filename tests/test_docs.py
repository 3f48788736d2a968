"""The manual's links lead somewhere, its index and reference are complete, and the tutorial works as it is written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import shardwise as sw

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)$", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken, count = [], 0
    for page in PAGES:
        for link in re.findall(r"\]\((?!https://)([^)]*)\)", re.sub(r"`[^`]*`", "", prose_of(page))):
            path, _, anchor = link.partition("#")
            target, count = page.parent / path if path else page, count + 1
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append((page.name, link))
    assert broken == [] and count > 100


def test_every_source_file_that_the_internals_name_exists():
    text = prose_of(DOCS / "architecture.md") + prose_of(DOCS / "contributing.md") + prose_of(DOCS / "rules.md")
    names = re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", text)
    folders = ROOT, Path(sw.__file__).parent
    missing = [name for name in names if not any((folder / name).exists() for folder in folders)]
    assert missing == ["passes/"] and len(names) > 30  # That one is in a dump.


def test_the_index_lists_every_page():
    linked = set(re.findall(r"\]\(([\w-]+\.md)\)", (DOCS / "README.md").read_text()))
    assert linked == {page.name for page in DOCS.glob("*.md")} - {"README.md"}


def test_the_reference_lists_every_public_name():
    text = (DOCS / "reference.md").read_text()
    assert [name for name in sw.__all__ if not re.search(rf"\bsw\.{name}\b", text)] == []
    for module in (sw.comm, sw.embedding, sw.hf, sw.remote):
        assert [name for name in module.__all__ if f"`{name}`" not in text] == []
    source = "".join(path.read_text() for path in Path(sw.__file__).parent.rglob("*.py"))
    assert [name for name in re.findall(r"`(SHARDWISE_\w+)`", text) if name not in source] == []


def shell(commands, folder):
    """Runs them with this Python's programs, and keeps the launchers on the loopback interface."""
    commands = commands.replace("--standalone", "--standalone --local-addr 127.0.0.1")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    settings = {"cwd": folder, "env": os.environ | {"PATH": path}, "capture_output": True, "text": True}
    return subprocess.run(["bash", "-ec", commands], timeout=280, **settings)


def losses_in(output):
    return {int(step): float(loss) for step, loss in re.findall(r"^step (\d+): loss (\S+)$", output, re.M)}


@pytest.mark.full
def test_the_tutorial(tmp_path):
    page = (DOCS / "tutorial.md").read_text()
    for code, name in re.findall(r"```python\n(# (\S+)\n.*?)```", page, re.S):
        (tmp_path / name).write_text(code)
    blocks, outputs, weights = re.findall(r"```sh\n(.*?)```", page, re.S), [], []
    for commands in blocks:
        finished = shell(commands, tmp_path)
        assert finished.returncode == 0, finished.stderr
        outputs.append(finished.stdout)
        weights.append(torch.load(tmp_path / "weights.pt"))
    ddp, sharded, _, large, resumed = map(losses_in, outputs)
    assert len(ddp) == 10 and sharded == pytest.approx(ddp, abs=2e-4)
    torch.testing.assert_close(weights[1], weights[0], rtol=0, atol=1e-4)
    assert re.search(r"^  blocks\S*weight +S[01]", outputs[2], re.M) and "Collectives:" in outputs[2]
    assert [*large, *resumed] == list(range(10)) and resumed[5] < large[4] < large[0]

    too_small = shell(blocks[-1].replace("400MiB", "200MiB"), tmp_path)
    assert "PlanError: no plan fits" in too_small.stderr and losses_in(too_small.stdout) == {}
