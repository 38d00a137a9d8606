#!/usr/bin/env bash
# Install Data-Juicer and Data Designer, each in a separate environment, unless already installed.
set -euo pipefail
"$(dirname "$0")/../.venv/bin/artisan" engines install datajuicer designer
