"""`artisan plan`."""

import argparse
import sys
from contextlib import redirect_stdout

from artisan_dagster.cli.printing import print_json, print_table
from artisan_dagster.cli.target import add_target_arguments, load_function
from artisan_dagster.pipeline.dry_run import plan

add_arguments = add_target_arguments


def main(options: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr if options.json else sys.stdout):
        function, name = load_function(options.target)
        steps = plan(
            function,
            options.store,
            name=options.name or name,
            staging_root=options.staging_root,
            cache_policy=options.cache_policy,
            skip_cache=options.skip_cache,
            endpoints=options.endpoints,
        )
    exit_code = 1 if any(step.error for step in steps) else 0
    if options.json:
        print_json(steps)
        return exit_code
    rows = [
        [
            *(
                step.step_number,
                step.step_name,
                step.total,
                step.cached,
                step.will_run,
                step.waiting,
            ),
            "; ".join([*step.reasons, *filter(None, [step.error])])
            or ("waits on upstream" if step.waiting else ""),
        ]
        for step in steps
    ]
    print_table(["#", "step", "items", "cached", "will run", "waiting", "why"], rows)
    return exit_code
