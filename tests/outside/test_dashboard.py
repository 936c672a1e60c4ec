import json
import subprocess

import pytest
from conftest import PATIENCE, ROOT, eventually
from playwright.sync_api import expect, sync_playwright

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
NAME = "<b>shop"
PIPELINE = """
name: <b>shop
sources:
  in: { http: { listen: "127.0.0.1:0" } }
  uploads: { format: csv, http: { listen: "127.0.0.1:0", path: /uploads, jobs: true } }
stages:
  - script: if body.drop != () && body.drop != "" { discard(body.drop) }
  - priority: { by: body.rank ?? 0 }
sinks:
  <i>now: { when: body.wait == (), http: { url: "URL/now" }, breaker: { failures: 1, cooldown: 100ms } }
  later: { when: otherwise, stages: [delay: { for: "{{ body.wait }}" }], http: { url: "URL/later" } }
"""
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    path = subprocess.run([ROOT / "tests/browser"], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--no-proxy-server", "--disable-background-networking"]
        )


@pytest.fixture
def page(browser, project, service):
    """Whatever a test does, the page must raise no error, ask no other host, and make no element of any text."""
    project.write("pipelines/p.yaml", PIPELINE.replace("URL", service.url))
    page, errors, urls = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda entry: "Content Security" in entry.text and errors.append(entry.text))
    page.on("request", lambda request: urls.append(request.url))
    page.on("dialog", lambda dialog: dialog.accept())
    yield page
    assert errors == []
    assert all(url.startswith(project.admin) for url in urls)
    assert page.locator("main img, main script, h1 b, .title i").count() == 0
    page.close()


def visit(page, project, tab):
    project.start()
    page.goto(project.admin)
    page.locator("#tabs").get_by_text(tab).click()


def node(page, name):
    return page.locator(f'[data-node="{name}"]')


def test_the_graph_is_live_and_pauses_and_resumes(page, project, service):
    visit(page, project, "Held")
    expect(page.locator("h1")).to_have_text(NAME)
    expect(page.locator(".node")).to_have_count(7)
    service.statuses["/now"] = [503]
    project.post(f"{NAME}/in", {})
    expect(node(page, "sink:<i>now")).to_contain_text("breaker open")
    node(page, "sink:<i>now").click()
    expect(page.locator("#part")).to_contain_text("HTTP 503")

    page.locator("#part").get_by_role("button", name="Pause").click()
    expect(node(page, "sink:<i>now")).to_contain_text("paused")
    for rank in [9, 9, 1]:
        project.post(f"{NAME}/in", {"rank": rank})
    expect(node(page, "stage:priority")).to_contain_text("3 held")
    expect(page.locator(".overview > div", has_text="By priority")).to_contain_text("9211")
    expect(page.locator("figure", has_text="Held").locator("b")).not_to_have_text("0")

    service.statuses["/now"] = [200]
    page.locator("#part").get_by_role("button", name="Resume").click()
    expect(node(page, "sink:<i>now").locator(".figures span")).to_have_text("4")
    page.locator("#pause").click()
    expect(page.locator("h1")).to_contain_text("paused")


def test_dead_letters_are_searched_inspected_replayed_and_purged(page, project, service):
    service.statuses["/now"] = [400]
    project.start()
    for number in range(30):
        project.post(f"{NAME}/in", {"number": number, "note": MARKUP if number == 27 else "", "big": 2**64 + 1})
    page.goto(project.admin)
    expect(page.locator("#tabs")).to_contain_text("Dead letters30")
    page.get_by_role("link", name="Dead letters").click()
    expect(page.locator("details")).to_have_count(25)
    page.get_by_role("button", name="More").click()
    expect(page.locator("details")).to_have_count(30)

    page.get_by_label("Search").fill("onerror")
    page.keyboard.press("Enter")
    expect(page.locator("details")).to_have_count(1)
    page.locator("summary").click()
    expect(page.locator("pre").first).to_contain_text(json.dumps(MARKUP))
    expect(page.locator("pre").first).to_contain_text(str(2**64 + 1))
    service.statuses["/now"] = [200]
    page.get_by_role("button", name="Replay", exact=True).click()
    eventually(lambda: len(service.received) == 31)
    assert json.loads(service.received[-1][2])["number"] == 27

    page.get_by_label("Search").fill("")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Purge all").click()
    expect(page.get_by_role("status")).to_have_text("Purged 29")


def test_held_messages_are_shown_by_due_time_and_released(page, project, service):
    visit(page, project, "Held")
    project.post(f"{NAME}/in", {"wait": "5h"})
    expect(page.locator(".overview")).to_contain_text("within 1d1")
    page.locator("summary").click()
    page.get_by_role("button", name="Release", exact=True).click()
    eventually(lambda: service.received)


def test_a_job_has_a_progress_bar(page, project):
    visit(page, project, "Jobs")
    project.post(f"{NAME}/uploads", "id,drop\n1,\n2,\n3,<img src=x>\n")
    expect(page.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "3")
    expect(page.locator(".job")).to_contain_text("<img src=x>: 1")


def test_the_tap_shows_what_passes(page, project):
    visit(page, project, "Tap")
    page.get_by_label("Where").select_option(f"{NAME}/in")
    page.get_by_label("Condition").fill("bdy.note")
    page.get_by_role("button", name="Start").click()
    expect(page.locator("#panel")).to_contain_text("did you mean `body`?")
    page.get_by_label("Condition").fill("body.note != ()")
    page.get_by_role("button", name="Start").click()
    expect(page.locator("#panel")).to_contain_text("Listening")
    project.post(f"{NAME}/in", {})
    project.post(f"{NAME}/in", {"note": MARKUP})
    expect(page.locator("summary code")).to_have_text(json.dumps({"note": MARKUP}, separators=(",", ":")))


def test_a_failed_reload_is_shown_and_a_token_asked_for(page, project):
    project.start("--admin-token", "s3cret")
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(project.admin)
    for token, outcome in [("wrong", "That token is wrong"), ("s3cret", "Throughput")]:
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        expect(page.get_by_text(outcome)).to_be_visible()
    project.write("pipelines/p.yaml", "<img src=x>: 1")
    expect(page.get_by_role("alert")).to_contain_text("unknown key `<img src=x>`")
    assert page.locator("html").evaluate("html => html.scrollWidth") == 375
