"""The tool of DataTransformerScript. It uses only the standard library, so it runs in any environment."""

import argparse
import csv
import json
import random
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description="Scale a CSV file's numbers, and add noise.")
    parser.add_argument("--config", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args()
    config = json.loads(arguments.config.read_bytes())
    rng, amplitude = random.Random(config["seed"]), config["noise_amplitude"]
    with (
        open(config["input"], newline="", encoding="utf-8-sig") as source,
        open(arguments.output, "w", newline="", encoding="utf-8") as target,
    ):
        reader = csv.DictReader(source)
        writer = csv.DictWriter(target, reader.fieldnames or [], lineterminator="\n")
        writer.writeheader()
        for row in reader:
            for column in (name for name in row if name in ("x", "y", "z", "score")):
                noise = rng.uniform(-amplitude, amplitude)
                row[column] = round(float(row[column]) * config["scale_factor"] + noise, 4)
            writer.writerow(row)
    print("Wrote", arguments.output.name)


if __name__ == "__main__":
    main()
