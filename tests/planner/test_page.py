import os
import shutil

import pytest
import torch
from plans import FREE_LINKS
from torch import nn
from toys import Decoder, Workload, tokens_for, train_step

import shardwise as sw

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
HOSTILE = "<img src=x onerror=\"document['title']='run'\"></td><script>alert(1)</script>&amp;\u00e9"


@pytest.fixture(scope="module")
def browser():
    if BROWSER is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER or "chromium")


def opened(browser, plan, path):
    plan.save(path)
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    assert requests == [path.as_uri()], "the page is self-contained"
    return page


def test_the_page_explains_the_plan(browser, tmp_path):
    workload = Workload(dim=512, layers=3, batch=2, seq=64)
    with torch.device("meta"):
        model = Decoder(workload)
    step = sw.compile(train_step, sw.Mesh(model=2), hardware=sw.Hardware(85e9, 16e9, 120e6, 3e-4), memory="150MiB")
    plan = step.plan(model, torch.optim.AdamW(model.parameters()), tokens_for(workload))
    page = opened(browser, plan, tmp_path / "plan.html")

    folded = page.locator("#layouts tr", has_text="model.blocks.*.down").locator("td").all_inner_texts()
    assert folded == ["model.blocks.*.down", "weight", "3", "float32[512, 1536]", "S1"]
    assert "optimizer state" in page.inner_text("#peak") and "budget: 150.0 MiB" in page.text_content("#memory")
    assert page.locator("#memory path").bounding_box()["height"] > 50
    assert page.locator("#timeline a").count() == len(plan.collectives) > 10
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    index, collective = max(enumerate(plan.collectives), key=lambda entry: entry[1].seconds)
    row = page.locator(f"#collective-{index}")
    assert not row.is_visible()
    page.locator("#timeline a").nth(index).locator("rect").first.click()
    row.wait_for(state="visible")
    assert all(text in row.inner_text() for text in (collective.kind, collective.reason, "workloads.py:", "axis model"))


def test_names_stay_text(browser, tmp_path):
    model = nn.ModuleDict({HOSTILE: nn.Linear(8, 8)}).requires_grad_(False)
    step = sw.compile(
        lambda model, x: model[HOSTILE](x), sw.Mesh(**{HOSTILE: 2}), hardware=FREE_LINKS, pins={"*t": "S1"}
    )
    page = opened(browser, step.plan(model, torch.ones(4, 8)), tmp_path / "plan.html")
    assert page.locator("img, script").count() == 0
    assert page.title() == f"Plan for Mesh({HOSTILE}=2)"
    assert f"model.{HOSTILE}" in page.inner_text("#layouts") and f"axis {HOSTILE}" in page.inner_text("#group")
