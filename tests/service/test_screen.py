"""The Operators screen in Chromium, against a real `artisan serve`."""

import json
import random
import re
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright
from plugin_packages import PluginSite
from ruamel.yaml import YAML
from sample_store import run_recipe
from screen_driver import Screen, ScreenSite, drag_handle, write_rows
from screen_plugins import MARKUP, SOURCE
from server_process import run_server

pytestmark = pytest.mark.browser

SCORES = [None, None, -3.5, 0.0, 0.1, 0.1, 0.1, 0.30000000000000004, 0.3, 2.0, 40.0, 9000.0]
FILES = {
    "scores.jsonl": [
        {"text": "x" * (index + 1), "score": score, "same": 7.5}
        for index, score in enumerate(SCORES)
    ],
    "spaces.jsonl": [
        {"title": "first", "text": "one\ttwo\u00a0three "},
        {"title": "second", "text": "clean"},
    ],
    "markup.jsonl": [{"text": f" {MARKUP}", MARKUP: MARKUP}],
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A server with a long-tailed table, small files, an allowed plugin and one not allowed."""
    root = tmp_path_factory.mktemp("screen")
    for name, rows in FILES.items():
        write_rows(root / "files" / name, rows)
    lognormal = random.Random(1).lognormvariate
    rows = [{"text": f"{index}" + " word" * int(lognormal(2, 1.2))} for index in range(1000)]
    corpus = write_rows(root / "corpus.jsonl", rows)
    table = run_recipe(root / "delta", corpus, ["dedup_exact@1"])
    with PluginSite(root / "plugins").add_to_path() as plugins:
        plugins.install_all({"screen-ops": SOURCE, "acme-ops": None})
        with run_server(root / "delta", [root / "files"]) as server:
            plugin = {
                "distribution": "screen-ops",
                "distribution_version": "1.0",
                "entry_point": "screen",
            }
            allowed = server.person.post("/operators/allowlist", json=plugin | {"reason": MARKUP})
            assert {entry_point["state"] for entry_point in allowed.json()["entry_points"]} == {
                "allowed",
                "not_allowed",
            }, allowed.text
            yield ScreenSite(server, root / "delta", root / "files", table)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "`make test-all` installs Chromium."
    with sync_playwright() as playwright:
        arguments = ["--no-sandbox", "--disable-background-networking"]
        with playwright.chromium.launch(executable_path=chromium, args=arguments) as launched:
            expect.set_options(timeout=30_000)
            yield launched


@pytest.fixture
def screen(browser, site, tmp_path):
    """A new browser context. Fails on a cross-origin request, a leaked key or a page error."""
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(
        viewport={"width": 1440, "height": 900}, permissions=permissions
    ) as context:
        page, requests, errors = context.new_page(), [], []
        context.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Policy" in message.text and errors.append(message.text))
        yield Screen(page, site)
        page.screenshot(path=tmp_path / "last.png", full_page=True)
    assert {urlsplit(url).netloc for url in requests} == {urlsplit(site.server.url).netloc}
    assert not [url for url in requests if site.server.person_key in url.partition("#")[0]]
    assert not errors


def write_default_sample(site, path):
    """Write the rows of the default sample of the corpus to a file."""
    request = {"input": {"table_id": site.table.stream.stream_id}}
    response = site.server.agent.post("/operators/length_band/1/statistics", json=request).json()
    row_keys = {value["row_key"] for value in response["thresholds"][0]["values"]}
    rows = [row for row in site.table.to_arrow().to_pylist() if row["_dw_row_key"] in row_keys]
    assert len(rows) == 300
    return write_rows(path, [{"text": row["text"]} for row in rows])


def test_counts_after_dragging_cutoffs_match_a_real_run_and_a_preview(screen, site, tmp_path):
    page = screen.page
    screen.open(table_id=site.table.stream.stream_id)
    page.get_by_label("Search operators").fill("too short")
    page.get_by_role("link", name=re.compile("^length_band")).click()
    screen.expect_counts(300, 0)
    expect(page.get_by_label("Log scale")).to_be_checked()

    drag_handle(page, screen.get_cutoff("min_length"), 220)
    drag_handle(page, screen.get_cutoff("max_length"), -220)
    low, high = (
        int(screen.get_field(f"{end} length").input_value()) for end in ("Minimum", "Maximum")
    )
    assert 0 < low < high < 1000
    sample = write_default_sample(site, tmp_path / "sample.jsonl")
    kept, dropped = screen.expect_counts_match_run(sample)
    assert min(kept, dropped) > 20

    lengths = [len(json.loads(line)["text"]) for line in sample.read_text().splitlines()]
    nearest = page.get_by_role("list", name="Just dropped by max_length").locator(".value")
    expect(nearest).to_have_text([str(n) for n in sorted(lengths) if n > high][:3])

    screen.get_button("Preview").click()
    expect(screen.get_tab(f"Dropped {dropped}")).to_have_attribute("aria-selected", "true")
    expect(page.get_by_role("tabpanel")).to_contain_text("The row's length is below min_length.")
    screen.get_tab(f"Kept {kept}").click()
    expect(page.get_by_role("tabpanel")).to_contain_text(f"These are 20 of {kept}.")

    drag_handle(page, screen.get_cutoff("min_length"), 600)
    expect(screen.get_field("Minimum length")).to_have_value(str(high))
    expect(page.get_by_text("have changed since this preview")).to_be_visible()


def test_cutoffs_and_previews_work_with_the_keyboard_alone(screen, site, tmp_path):
    page, keyboard = screen.page, screen.page.keyboard
    screen.open(table_id=site.table.stream.stream_id)
    screen.tab_to(page.get_by_label("Search operators"))
    keyboard.type("length_b")
    keyboard.press("ArrowDown")
    keyboard.press("Enter")
    expect(page.get_by_role("heading", name="length_band")).to_be_focused()

    screen.tab_to(screen.get_cutoff("min_length"))
    for _ in range(4):
        keyboard.press("PageUp")
    before = int(screen.get_cutoff("min_length").get_attribute("aria-valuenow"))
    keyboard.press("ArrowRight")
    expect(screen.get_field("Minimum length")).to_have_value(str(before + 1))
    for key in ("Tab", "ArrowLeft", "PageDown", "PageDown"):
        keyboard.press(key)
    assert int(screen.get_field("Maximum length").input_value()) < 1000

    screen.tab_to(screen.get_button("Preview"))
    keyboard.press("Enter")
    screen.tab_to(page.get_by_role("tab", name="Dropped"))
    keyboard.press("End")
    expect(page.get_by_role("tab", name="Kept")).to_be_focused()
    kept, dropped = screen.expect_counts_match_run(
        write_default_sample(site, tmp_path / "sample.jsonl")
    )
    assert min(kept, dropped) > 20
    expect(screen.get_tab(f"Kept {kept}")).to_have_attribute("aria-selected", "true")


def test_counts_are_correct_at_the_cutoff_for_nulls_and_for_a_constant(screen, site):
    page, scores = screen.page, site.files_directory / "scores.jsonl"
    screen.open("scores")
    screen.select_input("scores.jsonl")
    screen.expect_counts(12, 0)  # With no limit, even a row with a null value is kept.
    expect(page.get_by_text("No value for 2 rows")).to_be_visible()

    screen.get_field("floor").fill("0.1")
    assert screen.expect_counts_match_run(scores) == (8, 4)
    screen.get_field("floor").fill("0.30000000000000004")
    for key in ("End", "ArrowLeft"):
        screen.get_cutoff("longest").press(key)
    expect(screen.get_field("longest")).to_have_value("5")
    screen.get_cutoff("longest").press("ArrowRight")
    assert screen.expect_counts_match_run(scores) == (2, 10)

    screen.get_field("longest").fill("7")
    expect(screen.get_region("Thresholds")).to_contain_text("a run would reject these params")
    screen.get_cutoff("longest").press("Delete")
    screen.get_field("column").fill("same")
    expect(page.get_by_text("Every value in this sample is 7.5.")).to_be_visible()
    screen.get_field("floor").fill("7.5")
    screen.expect_counts(12, 0)
    screen.get_cutoff("floor").press("ArrowRight")
    screen.expect_counts(0, 12)


def test_a_preview_marks_changes_and_shows_added_rows(screen):
    page = screen.page
    screen.open("normalize_whitespace")
    screen.select_input("spaces.jsonl")
    screen.get_button("Preview").click()
    expect(screen.get_tab("Changed 1")).to_have_attribute("aria-selected", "true")
    expect(page.locator("del")).to_have_text(["→", "U+00A0", "·"])
    expect(page.locator("ins")).to_have_text(["·", "·"])

    page.get_by_role("checkbox", name="text").uncheck()
    expect(screen.get_region("Input")).to_contain_text("Choose at least one content column.")
    page.get_by_role("checkbox", name="title").check()
    screen.get_button("Preview").click()
    expect(screen.get_tab("Changed 0")).to_be_visible()

    page.get_by_role("checkbox", name="text").check()
    page.get_by_role("checkbox", name="title").uncheck()
    page.get_by_role("link", name=re.compile("^echoes")).click()
    expect(page.get_by_role("heading", name="echoes")).to_be_visible()
    screen.get_button("Preview").click()
    expect(screen.get_tab("Added 1")).to_be_visible()
    expect(page.get_by_role("tabpanel")).to_contain_text(re.compile(r"backwards\..*owt\seno"))


def test_the_form_follows_the_schema_and_copies_as_yaml(screen):
    page = screen.page
    screen.open("fields", "1")
    expect(screen.get_region("Params")).to_contain_text("This operator has no params.")
    page.get_by_label("Version").select_option(label="2 (current)")
    template = page.get_by_role("textbox", name="Template")
    expect(template).to_have_accessible_description(re.compile("This param is required"))
    expect(screen.get_field("Share (ratio)")).to_have_accessible_description("Prose is near 0.8")
    expect(screen.get_field("Salt")).to_be_hidden()

    text = " - a: \"b\" # 'c' \\ {{ d }}\n\tno\x7f\x85\u2028\ufeff 😀\n"
    template.fill(text)
    screen.get_field("Share slider").press("ArrowRight")
    screen.get_field("Tiny").fill("1e-7")
    screen.get_field("Mode").select_option(index=2)
    screen.get_field("Strict").check()
    screen.get_field("body").check()
    for word in ("null", "far too long"):
        screen.get_button("Add to Words").click()
        page.keyboard.type(word)
    words = page.get_by_role("group", name="Words")
    expect(words).to_have_accessible_description(re.compile("Item 2: .*at most 5"))
    expect(template).to_have_attribute("aria-invalid", "false")
    screen.get_button("Remove item 2 from Words").click()
    expect(words).to_have_attribute("aria-invalid", "false")

    params = {"template": text, "share": 0.51, "tiny": 1e-7, "mode": 1, "no": True}
    params |= {"words": ["null"], "parts": ["body"], "salt": 2**63 - 1}
    step = screen.copy_step()
    for version in ("1.1", "1.2"):
        parsed = YAML(typ="safe", pure=True).load(f"%YAML {version}\n---\n{step}")
        assert parsed == [{"operator": "fields@2", "params": params}]
    expect(page).not_to_have_url(re.compile("too.long"))
    page.reload()
    assert screen.copy_step() == step


def test_the_selection_in_a_link_persists_across_sign_in(screen, site):
    page = screen.page
    params = {"min_length": 40, "unit": "words", "gone": 1}
    screen.open("length_band", "1", site.table.stream.stream_id, params, key="an-old-key")
    expect(page.get_by_role("alert")).to_contain_text("The server rejected the key.")
    page.get_by_label("Link or key").fill(f"{site.server.url}/#key={site.server.person_key}")
    page.keyboard.press("Enter")
    expect(screen.get_cutoff("min_length")).to_have_attribute("aria-valuenow", "40")
    expect(screen.get_field("Unit").locator(":checked")).to_have_text("words")
    expect(page.get_by_label("Table or file").locator(":checked")).to_contain_text("corpus/")
    expect(screen.get_region("Params")).to_contain_text("left out: gone")
    assert "key" not in page.url

    screen.open("length_band", table_id="0" * 32)
    expect(screen.get_region("Input")).to_contain_text("The link's input was not found")
    expect(screen.get_region("Thresholds")).to_contain_text("Choose an input")


def test_the_url_stores_the_content_columns_and_the_sample(screen):
    page, text = screen.page, screen.page.get_by_role("checkbox", name="text")
    screen.open("length_band", params={"min_length": 6})
    screen.select_input("spaces.jsonl")
    page.get_by_role("checkbox", name="title").check()
    screen.expect_counts(2, 0)
    text.uncheck()
    page.get_by_label("Sample rows").fill("7")
    page.get_by_label("Sample seed").fill("3")
    expect(page).to_have_url(re.compile("seed=3"))
    page.reload()
    screen.expect_counts(1, 1)
    expect(page.get_by_role("list", name="Just kept")).to_contain_text("second")
    expect(page.get_by_label("Sample rows")).to_have_value("7")
    expect(page.get_by_label("Sample seed")).to_have_value("3")

    page.get_by_role("link", name=re.compile("^alnum_ratio")).click()
    expect(page.get_by_role("heading", name="alnum_ratio")).to_be_visible()
    text.check()
    page.go_back()
    screen.expect_counts(1, 1)
    expect(text).not_to_be_checked()

    page.get_by_label("Sample rows").fill("5000")
    expect(screen.get_region("Thresholds")).to_contain_text("or correct it")
    expect(screen.get_region("Thresholds").get_by_text("All 2 rows")).to_be_hidden()
    page.goto(page.url.replace("title", "renamed"))
    expect(screen.get_region("Input")).to_contain_text("Choose at least one content column.")


def test_a_link_does_not_call_a_model(screen, site):
    page, paths = screen.page, []
    page.on("request", lambda request: paths.append(urlsplit(request.url).path))
    screen.open("judged", table_id=site.table.stream.stream_id)
    expect(screen.get_button("Compute the statistics")).to_be_visible()
    expect(page.get_by_label("Sample rows")).to_have_value("5")
    assert not [path for path in paths if path.endswith(("/statistics", "/preview"))]
    screen.get_button("Compute the statistics").click()
    expect(screen.get_region("Thresholds")).to_contain_text("endpoint_unconfigured")


def test_a_stale_response_does_not_replace_a_newer_one(screen, site):
    page, intercepted = screen.page, []
    screen.open("length_band", params={"min_length": 2})
    screen.select_input("scores.jsonl")
    screen.expect_counts(11, 1)
    page.route("**/statistics", lambda route: intercepted.append(route), times=1)
    with page.expect_request("**/statistics") as delayed:
        screen.get_field("Unit").select_option("words")
    screen.select_input("spaces.jsonl")
    screen.expect_counts(1, 1)

    request = delayed.value.post_data_json | {"wait_seconds": 30}
    intercepted[0].fulfill(response=intercepted[0].fetch(post_data=request))
    assert delayed.value.response().json()["sample"]["rows"] == 12
    screen.get_button("Preview").click()
    expect(screen.get_tab("Kept 1")).to_be_visible()
    screen.expect_counts(1, 1)
    expect(screen.get_region("Thresholds")).to_contain_text("All 2 rows")


def test_a_preview_waits_for_inputs_that_are_still_loading(screen, site):
    page, intercepted = screen.page, []
    page.route("**/inputs?*", lambda route: intercepted.append(route), times=1)
    screen.open("length_band", table_id=site.table.stream.stream_id)
    screen.get_button("Preview").click()
    expect(screen.get_region("Preview")).to_contain_text("Running on the sample")
    intercepted[0].continue_()
    expect(screen.get_region("Preview")).to_contain_text("A sample of 300 in 1,000 rows")


def test_cancelling_a_preview_stops_it_on_the_server(screen):
    page = screen.page
    screen.open("waits")
    screen.select_input("spaces.jsonl")
    with page.expect_request("**/previews/*"):
        screen.get_button("Preview").click()
    with page.expect_response("**/cancel") as cancelled:
        screen.get_button("Cancel").click()
    assert cancelled.value.json()["error"]["code"] == "preview_cancelled"
    expect(screen.get_region("Preview")).to_contain_text("The preview was cancelled.")
    screen.get_field("seconds").fill("0")
    page.keyboard.press("Enter")
    expect(screen.get_tab("Kept 2")).to_be_visible()


def test_markup_in_rows_and_manifests_is_rendered_as_text(screen):
    page = screen.page

    def expect_inert(*locators):
        for locator in locators:
            expect(locator).to_contain_text(MARKUP)
        assert page.locator("main img, main script").count() == 0
        assert page.evaluate("window.ran") is None

    screen.open("marked")
    screen.select_input("markup.jsonl")
    screen.expect_counts(0, 1)
    screen.get_button("Preview").click()
    regions = map(screen.get_region, ["Input", "Params", "Thresholds"])
    expect_inert(page.locator(".heading"), *regions, page.get_by_role("tabpanel"))
    screen.get_tab("Report").click()
    expect_inert(page.get_by_role("tabpanel"))
    page.get_by_role("link", name=re.compile("^normalize_whitespace")).click()
    expect(page.get_by_role("heading", name="normalize_whitespace")).to_be_visible()
    screen.get_button("Preview").click()
    expect_inert(page.locator(".comparison"))
    page.get_by_role("link", name="Allowlist").click()
    expect_inert(screen.get_region("History"))


def test_a_person_allows_and_revokes_a_plugin(screen, site):
    page, keyboard = screen.page, screen.page.keyboard
    screen.open("acme")
    page.get_by_role("link", name="Review it on the allowlist").click()
    screen.get_button("Allow acme of acme-ops 1.0").click()
    screen.get_button("Allow").click()
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("reason_required")
    keyboard.type("Read its source")
    keyboard.press("Enter")
    expect(screen.get_button("Revoke acme of acme-ops 1.0")).to_be_focused()

    page.get_by_role("link", name="Operators").click()
    page.get_by_role("link", name=re.compile("^acme_shout")).click()
    screen.select_input("spaces.jsonl")
    screen.get_button("Preview").click()
    expect(page.get_by_role("tabpanel")).to_contain_text("CLEAN!")

    page.get_by_role("link", name="Allowlist").click()
    screen.tab_to(screen.get_button("Revoke acme of acme-ops 1.0"))
    keyboard.press("Enter")
    keyboard.type("No longer used")
    keyboard.press("Enter")
    history = screen.get_region("History").get_by_role("row").filter(has_text="acme-ops")
    expect(history).to_have_text(
        [re.compile("Revoked.*No longer used$"), re.compile("Allowed.*Read its source$")]
    )
    response = site.server.agent.post("/operators/acme_shout/1/validate", json={})
    assert response.json()["code"] in {"operator_not_allowed", "operator_not_found"}
    page.get_by_role("link", name="Operators").click()
    page.get_by_label("State").select_option(label="Not allowed")
    listed = page.get_by_role("navigation", name="Catalog").get_by_role("link")
    expect(listed).to_have_text([re.compile("^acme Not allowed")])


def test_the_allowlist_is_read_only_for_an_agent(screen, site):
    screen.open(key=site.server.agent_token)
    screen.page.get_by_role("link", name="Allowlist").click()
    expect(screen.get_button("Revoke screen of screen-ops 1.0")).to_be_disabled()
    expect(screen.page.get_by_text("cannot change it")).to_be_visible()


def test_nothing_overflows_a_narrow_window(screen, site):
    screen.page.set_viewport_size({"width": 360, "height": 740})
    overflow = "document.documentElement.scrollWidth - innerWidth"
    screen.open("length_band", table_id=site.table.stream.stream_id)
    screen.expect_counts(300, 0)
    screen.get_button("Preview").click()
    expect(screen.get_tab("Kept 300")).to_be_visible()
    assert screen.page.evaluate(overflow) <= 0
    screen.page.get_by_role("link", name="Allowlist").click()
    expect(screen.get_region("History")).to_be_visible()
    assert screen.page.evaluate(overflow) <= 0
