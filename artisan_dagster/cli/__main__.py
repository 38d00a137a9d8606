import sys

from artisan_dagster.cli.main import main

sys.exit(main())
