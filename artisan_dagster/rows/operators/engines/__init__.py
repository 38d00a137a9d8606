"""Engines: external libraries that run row operators in a separate environment and process."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from artisan_dagster.rows.operators.engines.catalogs import (
        list_rejected_operators as list_rejected_operators,
    )
    from artisan_dagster.rows.operators.engines.catalogs import load_operators as load_operators
else:
    __getattr__, __dir__, __all__ = lazy_loader.attach(
        __name__, submod_attrs={"catalogs": ["load_operators", "list_rejected_operators"]}
    )
