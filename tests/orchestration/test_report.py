"""A run's report, as text and in a real browser."""

import re
import shutil
from base64 import b64decode
from dataclasses import replace
from io import BytesIO
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import Ridge, SGDRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from support.server import get_last_run, wait_until
from support.tables import make_table

import foldwise as fw
from foldwise.flows.orchestration import run_flow, use_tracker
from foldwise.flows.orchestration.client import tasks
from foldwise.flows.reporting import charts, sections
from foldwise.flows.reporting.report import StepReport
from foldwise.flows.runtime.tracker import NodeResult, Tracker

MARKUP = "<b>bold</b> | ![x](y.png) *z*"
FRAME = make_table()[["normal", "skewed", "amount"]]
OFFLINE_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]


class ArtifactTracker(Tracker, dict):
    def publish_markdown(self, key, markdown):
        self[key] = markdown


def run_with_report(job, *arguments, **keywords):
    with use_tracker(artifacts := ArtifactTracker()):
        return job(*arguments, target="amount", **keywords), artifacts["report"]


def parse_svg(markdown):
    (encoded,) = re.findall(r"\(data:image/svg\+xml;base64,(.*)\)", markdown)
    return ElementTree.fromstring(b64decode(encoded))


def test_cross_validation_reports_fold_scores():
    scores, report = run_with_report(fw.cross_val_score, Ridge(), FRAME, cv=3)
    for fold, score in [*enumerate(scores, 1), ("mean", scores.mean())]:
        assert f"| {fold} | {score:.6g} |" in report
    assert "| rows | batches | passes | time | peak memory | spilled | reused |" in report
    assert "| Ridge | exact |" in report


def test_partial_transform_draws_learning_curve():
    data = fw.read(FRAME, batch_rows=50)
    model, report = run_with_report(fw.fit, SGDRegressor(), data, regime="partial-transform")
    points = parse_svg(report).find("{*}polyline").get("points").split()
    assert len(points) == len(model.learning_curve_) == 7


def test_report_stays_short_for_thousands_of_candidates():
    search, _ = run_with_report(fw.search, Ridge(), {"alpha": [1, 2]}, FRAME, cv=2)
    steps = [StepReport(f"step{n % 100}", "Ridge", "exact", 0.5) for n in range(5000)]
    text = replace(fw.last_report(), steps=steps).to_markdown()
    assert "| step0 | Ridge | exact | 50 | 25.00 |" in text
    assert "| others |  |  | 3000 | 1500.00 |" in text
    results = {name: list(values) * 2500 for name, values in search.cv_results_.items()}
    text += sections.format_ranking(results, "test_score", range(5000))
    assert "The best 10 of 5,000" in text
    assert len(text) < 10_000


def test_ranking_omits_credentials_and_markup():
    params = {"api_key": "hunter2", "step": HashingVectorizer(input="hunter2"), "name": MARKUP}
    results = {"params": [params], "mean_score": [0.5], "std_score": [0.0]}
    text = sections.format_ranking(results, "score", [0])
    assert "step=HashingVectorizer" in text
    assert "hunter2" not in text + "".join(parse_svg(text).itertext())
    assert "<b>" not in text


@pytest.mark.parametrize("scores", [[0.0], [-3.0, -3.0], [1e-9, np.nan, 1e12], np.arange(1e4)])
def test_curve_stays_small_and_within_bounds(scores):
    image = charts.draw_curve("Curve", list(enumerate(scores)))
    svg = parse_svg(image)
    points = np.array(
        [xy.split(",") for xy in svg.find("{*}polyline").get("points").split()], float
    )
    assert ((points > 0) & (points < [int(svg.get("width")), int(svg.get("height"))])).all()
    assert len(image) < 6000


def test_failed_candidates_not_drawn():
    assert (
        charts.draw_ranking("Ranking", [("a", np.nan, np.nan)])
        == charts.draw_curve("Curve", [])
        == ""
    )


def test_tasks_beyond_limit_run_unrecorded(server, monkeypatch):
    monkeypatch.setattr(tasks, "MAX_RECORDED_TASKS", 3)
    done = []

    def run_node():
        done.append(True)
        return NodeResult()

    run_flow("long", {}, lambda job: [job.run_task(f"fit {n}", [], run_node) for n in range(5)])
    assert (len(done), len(get_last_run(server).tasks)) == (5, 3)


@pytest.fixture
def page(server):
    """A signed-in page of a browser that can reach only the server."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS)
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.set_default_timeout(120_000)
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page.goto(f"{server.url}/enter#{server.secret}")
        # The UI forgets the password if the browser navigates during the check.
        page.get_by_role("button", name="Logout").wait_for()
        yield page
        browser.close()


def test_browser_shows_graph_and_report(server, page):
    pipeline = Pipeline([(MARKUP, StandardScaler()), ("model", Ridge())])
    fw.search(pipeline, {"model__alpha": [1, 100]}, FRAME, target="amount", cv=2)
    record = get_last_run(server)

    with page.expect_response("**/graph-v2*") as graph:
        page.goto(f"{server.url}/v2/runs/flow-run/{record.run['id']}")
    assert len(graph.value.json()["nodes"]) == len(record.tasks)
    assert wait_until(lambda: has_completed_tasks(page.locator("canvas").screenshot()))

    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_role("heading", name="report").click()
    page.get_by_role("heading", name="The best 2 of 2 candidates").wait_for()
    page.get_by_role("cell", name=MARKUP, exact=True).wait_for()
    assert page.locator("main table b, main table em").count() == 0
    (image,) = page.locator("main img").all()
    assert image.evaluate("image => image.decode().then(() => image.naturalWidth)") > 0


def has_completed_tasks(screenshot):
    """Return whether there are green pixels above the bar of the flow run's states."""
    pixels = np.array(Image.open(BytesIO(screenshot)).convert("RGB"), int)[:-40]
    red, green, blue = pixels.transpose(2, 0, 1)
    return ((green - red > 80) & (green - blue > 50)).any()
