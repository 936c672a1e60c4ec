import re
import shutil

import pytest
from conftest import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("pipelines/*/*.md")])
AROUND = {"sources": "sources: { in: { stdin: {} } }\n", "sinks": "sinks: { out: { stdout: {} } }\n"}


def examples(page):
    return re.findall(r"^```yaml\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_every_yaml_example_passes(project, page):
    """A test runs against the pipeline before it. Alert rules are checked with the metrics."""
    shutil.copytree(ROOT / "plugins", project.folder / "plugins")
    for example in examples(page):
        keys = re.findall(r"^(\w+):", example, re.MULTILINE)
        if "tests" in keys:
            project.write("pipelines/p.test.yaml", example)
            result = project.command("test")
        elif "groups" in keys:
            continue
        else:
            project.write("pipelines/p.yaml", example + "".join(AROUND[key] for key in AROUND if key not in keys))
            result = project.command("check", KAFKA_BROKERS="localhost:9092")
        assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.is_dir() or target.stat().st_size, link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], link
