"""The commands that `check_install.py` runs in each clean environment.

Together they read each kind of package data: the project template, the engines' catalogs and
pinned requirements, and the screen's static files.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

ARTISAN = Path(sys.executable).with_name("artisan")
os.environ["ARTISAN_STORE"] = "commands"


def run_artisan(command_line: str) -> str:
    return subprocess.check_output([ARTISAN, *command_line.split()], text=True)


run_artisan("init project")
run_artisan("run project/operators/screen.py:screen")
assert "removed by step 2 'keep'" in run_artisan("why sample_a")

Path("corpus.jsonl").write_text('{"text": "Salt melts ice."}\n{"text": "ok"}\n' * 2)
Path("clean.yaml").write_text("""
content_columns: [text]
steps: [{operator: length_band@1, params: {min_length: 10}}, {operator: dedup_exact@1}]
""")
run_artisan("curate clean.yaml corpus.jsonl --out clean.jsonl")
assert json.loads(Path("clean.jsonl").read_text()) == {"text": "Salt melts ice."}
assert "length_out_of_band" in run_artisan("why corpus.jsonl:2")

operators = run_artisan("operators list --json")
assert "dj_text_length_filter" in operators and "dd_llm_text" in operators
engines = run_artisan("engines list")  # The versions come from the pinned requirements.
assert all(re.search(rf"{name}.* \d+\.\d+", engines) for name in ("datajuicer", "designer")), (
    engines
)

with subprocess.Popen([ARTISAN, "serve", "--port=0"], stdout=subprocess.PIPE, text=True) as server:
    try:
        links = (re.search(r"http://127\.0\.0\.1:\d+/", line) for line in server.stdout)
        address, fetch = next(filter(None, links))[0], build_opener(ProxyHandler({})).open
        page = fetch(address, timeout=60).read().decode()
        asset_paths = re.findall(r'(?:src|href)="([^"#]+\.(?:js|css|svg))"', page)
        assert asset_paths and all(
            fetch(address + path.lstrip("/"), timeout=60).read() for path in asset_paths
        )
    finally:
        server.terminate()
print("The commands created a project, curated rows, listed the engines and served the screen.")
