"""A page object for the Operators screen. It locates elements by their accessible labels."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import Page, expect
from ruamel.yaml import YAML
from sample_store import run_recipe
from server_process import Server

from artisan_dagster import RowTable
from artisan_dagster.rows.registry.screen_url import build_screen_url


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


@dataclass
class ScreenSite:
    server: Server
    store: Path
    files_directory: Path
    table: RowTable


@dataclass
class Screen:
    page: Page
    site: ScreenSite

    def open(self, *args, key=None, **kwargs):
        query = urlsplit(build_screen_url(*args, **kwargs)).query
        self.page.goto(f"{self.site.server.url}/?{query}#key={key or self.site.server.person_key}")

    def get_region(self, name):
        return self.page.get_by_role("region", name=name, exact=True)

    def get_field(self, label):
        return self.get_region("Params").get_by_label(label, exact=True)

    def get_cutoff(self, param):
        return self.page.get_by_role("slider", name=f"Cutoff for {param}")

    def get_button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def get_tab(self, name):
        return self.page.get_by_role("tab", name=name, exact=True)

    def select_input(self, file):
        inputs = self.page.get_by_label("Table or file")
        inputs.select_option(inputs.locator("option", has_text=file).get_attribute("value"))

    def tab_to(self, target):
        expect(target).to_be_visible()
        for _ in range(40):
            if target.evaluate("element => element === document.activeElement"):
                return
            self.page.keyboard.press("Tab")
        pytest.fail(f"Tab does not reach {target}")

    def copy_step(self):
        self.get_button("Copy as a recipe step").click()
        expect(self.get_region("Recipe step").get_by_role("status")).to_contain_text("Copied")
        return self.page.evaluate("navigator.clipboard.readText()")

    def expect_counts(self, kept, dropped):
        counts = self.get_region("Thresholds").get_by_role("status")
        expect(counts).to_have_text(re.compile(rf"^{kept} kept [\d.]+%{dropped} dropped"))
        expect(self.get_region("Thresholds").locator(".stale")).to_have_count(0)

    def expect_counts_match_run(self, path):
        """Run the copied step on the sample at `path`, and compare with the displayed counts."""
        steps = YAML(typ="safe").load(self.copy_step())
        table = run_recipe(self.site.store, path, steps, name="check")
        counts = table.num_rows, table.events().filter(kind="dropped").height
        self.expect_counts(*counts)
        return counts


def drag_handle(page, handle, pixels):
    handle.hover()
    box = handle.bounding_box()
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2 + pixels, box["y"] + 60, steps=5)
    page.mouse.up()
