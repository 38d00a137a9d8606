"""Write an engine's catalogue.json by introspecting its allowlisted operators in the library."""

import argparse
import json
import subprocess

from uv import find_uv_bin

from artisan_dagster.rows.operators.engines.catalogs import build_catalog
from artisan_dagster.rows.operators.engines.environments import ENGINES, install_engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument(
        "--pin", action="store_true", help="first recompile pins.txt from requirements.in"
    )
    options = parser.parse_args()
    engine = ENGINES[options.engine]
    if options.pin:
        resolve = "pip compile --quiet --universal --python-version 3.14 --no-header --no-annotate"
        command = [find_uv_bin(), *resolve.split(), engine.directory / "requirements.in"]
        engine.pins_path.write_bytes(subprocess.check_output(command))
    install_engine(engine)
    catalog = build_catalog(engine)
    (engine.directory / "catalogue.json").write_text(json.dumps(catalog, indent=2) + "\n")
    print(f"Wrote {len(catalog['operators'])} operators.")
    for entry in catalog["rejected"]:
        print(f"{entry['name']} is rejected: {entry['reason']}")


if __name__ == "__main__":
    main()
