import html
import json
import os
import re
import shutil
import subprocess

import pytest

from tests.runs.made_up import evaluation, grpo_run, write_run
from tetherlm.report import write_report

MARKUP = '</div></title></svg>"><script>document.title="ran"</script><img src="x.png">{{ 7*7 }}'
CONTROLS, CONTROLS_SHOWN = "\x1b[2J\x00\u202e\udc80", r"\x1b[2J\x00\u202e\udc80"
TEXT = MARKUP + CONTROLS + "w" * 300
PAGES = ["held-out", "training", "pretrain", "overlay"]
WIDTHS = [360, 1280]
# The pages allow no script, so one that frames them does the measuring.
MEASURE = """
onload = () => { document.querySelector("pre").textContent = JSON.stringify(Object.fromEntries(
  [...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
    const box = element => element.getBoundingClientRect();
    all("details").forEach(details => details.open = true);
    return [frame.name, {
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      active: all("script, img, link, iframe, object, [src], [href]").length,
      texts: all(".text").map(element => element.textContent),
      narrowestPlot: Math.min(...all(".plot").map(plot => box(plot).width)),
      plots: all(".plot").length,
      widestLine: Math.max(...all(".line").map(line => box(line).width / box(line.closest(".plot")).width)),
      strayLabels: all("svg text").filter(label => {
        const inner = box(label), outer = box(label.closest("figure"));
        return inner.left < outer.left || inner.right > outer.right || inner.bottom > outer.bottom;
      }).length,
    }];
  })));
};
"""


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        (pytest.fail if os.environ.get("TETHERLM_REQUIRE_SERVICES") == "1" else pytest.skip)("no Chromium")
    root = tmp_path_factory.mktemp("pages")
    evals = [evaluation(step, 0.5, reply=TEXT, prompt=TEXT) for step in (0, 40)]
    samples = [{"step": step, "prompt": TEXT, "completion": TEXT, "reward": 1} for step in (1, 40)]
    turns = [{"role": role, "name": TEXT, "content": TEXT} for role in ("assistant", "tool", "user")]
    samples[1]["messages"] = turns
    samples[0]["segments"] = [{"prompt": turns[-1:], "messages": turns}] * 2
    a = grpo_run(root / '"><img src=x>', evals=evals, settings={"model": TEXT}, warnings=[TEXT], path=TEXT)
    b = grpo_run(root / "b", 400, evals=[], samples=samples, status="stopped")
    c = write_run(
        root / "c", [{"loss": 3.0}, {"loss": 2.0, "held_out_loss": 2.1}], kind="pretrain", samples=samples
    )
    d = write_run(root / "d", [{"reward": 1, f"rewards/{TEXT}": 1, "rewards/b": -1.25e-5, "entropy": 123456}])
    for name, folders in zip(PAGES, [[a], [b], [c], [a, b, d]], strict=True):
        write_report(folders, root / f"{name}.html")
    frames = "".join(
        f'<iframe name="{name} {width}" src="{name}.html" width="{width}"></iframe>'
        for name in PAGES
        for width in WIDTHS
    )
    (root / "index.html").write_text(f"<pre></pre>{frames}<script>{MEASURE}</script>")
    command = [
        browser,
        *("--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--no-first-run"),
        *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--allow-file-access-from-files",
        f"--user-data-dir={root / 'profile'}",
        "--dump-dom",
        (root / "index.html").as_uri(),
    ]
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", page, re.DOTALL)[1]))


def test_pages_fit_phones_and_desktops_and_model_output_stays_text(measured):
    assert len(measured) == len(PAGES) * len(WIDTHS)
    for name, page in measured.items():
        assert (page["overflow"], page["strayLabels"], page["active"]) == (0, 0, 0), name
        assert page["plots"] >= 1 and page["narrowestPlot"] > 200 and 0.45 < page["widestLine"] < 1.1, name
        texts = {text.removeprefix("user:\n  ") for text in page["texts"]}
        assert texts == {MARKUP + CONTROLS_SHOWN + "w" * 300}, name
