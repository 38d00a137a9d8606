"""Infers the Arrow type that stores JSON values losslessly, and builds their column."""

from collections.abc import Iterator
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from artisan_dagster.formats.batches import build_int64_array
from artisan_dagster.formats.json_marks import (
    MAX_EXACT_FLOAT_INTEGER,
    Mark,
    encode_json_text,
    set_marks,
)

_MAX_KEYS = 128
_MAX_DEPTH = 16
_NUMBERS = {int, float, NoneType}
_SCALARS = {
    str: (pa.large_string(), pl.String),
    int: (pa.int64(), pl.Int64),
    float: (pa.float64(), pl.Float64),
    bool: (pa.bool_(), pl.Boolean),
}


class Shape:
    """Statistics of the values at one JSON path. They do not depend on batch boundaries."""

    def __init__(self, depth: int = 0) -> None:
        self.depth = depth
        self.kinds: set[type] = set()
        self.value_count = self.object_count = self.minimum = self.maximum = 0
        self.is_optional = self.has_integral_floats = self.is_free_form = False
        self.children: dict[Any, Shape] = {}

    def observe_values(self, values: list[Any]) -> None:
        """Update the statistics with `values`."""
        kinds = set(map(type, values))
        self.kinds |= kinds
        self.value_count += len(values)
        self.is_free_form |= len(self.kinds - {NoneType}) > 1 and not self.kinds <= _NUMBERS
        self.is_free_form |= self.depth == _MAX_DEPTH and bool(kinds & {list, dict})
        for kind in () if self.is_free_form else kinds - {NoneType, str, bool}:
            subset: list[Any] = (
                values if len(kinds) == 1 else [v for v in values if type(v) is kind]
            )
            if kind is int:
                self.minimum = min(self.minimum, min(subset))
                self.maximum = max(self.maximum, max(subset))
            elif kind is float:
                self.has_integral_floats = self.has_integral_floats or any(
                    map(float.is_integer, subset)
                )
            elif kind is list:
                self._get_child(0).observe_values(list(chain.from_iterable(subset)))
            else:
                self._observe_objects(subset)

    def _observe_objects(self, objects: list[dict[str, Any]]) -> None:
        keys = dict.fromkeys(chain.from_iterable(objects))
        self.is_free_form = len(keys.keys() | self.children.keys()) > _MAX_KEYS
        self.object_count += len(objects)
        for key in () if self.is_free_form else keys:
            self._get_child(key).observe_values([item[key] for item in objects if key in item])
        for child in self.children.values():
            child.is_optional = child.value_count < self.object_count

    def covers_values(self, values: pa.ChunkedArray) -> bool:
        """Return whether `values`, parsed by Arrow as this shape's type, need no new marks."""
        kind = self.kind
        if kind is float:  # Arrow does not distinguish 1 from 1.0, nor -0 from -0.0.
            numbers = pl.Series(values).drop_nulls().to_numpy()
            integers = numbers[numbers == np.floor(numbers)]
            is_exact = (abs(integers) < MAX_EXACT_FLOAT_INTEGER) & (
                (integers != 0) | ~np.signbit(integers)
            )
            return bool((is_exact & self.has_integral_floats).all())
        if kind is list:
            return self.children[0].covers_values(pc.list_flatten(values))
        if kind is dict:  # Nor does it distinguish a null from a key that is absent.
            return all(
                (child.is_optional or field.null_count == values.null_count)
                and child.covers_values(field)
                for child, field in zip(self.children.values(), values.flatten(), strict=True)
            )
        return kind is not object

    def observe_covered(self, values: pa.ChunkedArray) -> None:
        """Update the integer range with `values`, for which `covers_values` is true."""
        if self.kind is int:
            bounds = pc.min_max(values).as_py()
            self.minimum = min(self.minimum, bounds["min"] or 0)
            self.maximum = max(self.maximum, bounds["max"] or 0)
        elif self.kind is list:
            self.children[0].observe_covered(pc.list_flatten(values))
        elif self.kind is dict:
            for child, field in zip(self.children.values(), values.flatten(), strict=True):
                child.observe_covered(field)

    def _get_child(self, key: str | int) -> Shape:
        return self.children.setdefault(key, Shape(self.depth + 1))

    @property
    def kind(self) -> type:
        """The Python type that represents the values, or `object` if they must be JSON text."""
        kinds = self.kinds - {NoneType}
        if self.is_free_form:
            return object
        if kinds == {int, float}:
            return float if max(self.maximum, -self.minimum) <= MAX_EXACT_FLOAT_INTEGER else object
        if not -(2**63) <= self.minimum <= self.maximum < 2**63:
            return object
        if kinds == {dict} and not self.children:  # Parquet has no empty struct.
            return object
        return kinds.pop() if kinds else NoneType

    def build_field(self, name: str) -> pa.Field:
        """Return the column's type and marks."""
        return set_marks(pa.field(name, self._build_type()), list(self._iter_marks(())))

    def _build_type(self) -> pa.DataType:
        kind = self.kind
        if kind is list:
            return pa.large_list(self.children[0]._build_type())
        if kind is dict:
            return pa.struct([(key, child._build_type()) for key, child in self.children.items()])
        return pa.null() if kind is NoneType else _SCALARS.get(kind, _SCALARS[str])[0]

    def _iter_marks(self, path: Mark) -> Iterator[Mark]:
        kind = self.kind
        if self.is_optional:
            yield ("optional", *path)
        if kind is object:
            yield ("text", *path)
        elif kind is float and int in self.kinds and not self.has_integral_floats:
            yield ("whole", *path)
        elif kind in (list, dict):
            for key, child in self.children.items():
                yield from child._iter_marks((*path, key))

    def build_array(self, values: list[Any]) -> pa.Array:
        """Build a column of values that have been observed."""
        kind = self.kind
        if kind is object:
            values = [None if value is None else encode_json_text(value) for value in values]
            kind = str
        if kind is NoneType:
            return pa.nulls(len(values))
        if kind in _SCALARS:
            return pl.Series(values=values, dtype=_SCALARS[kind][1]).to_arrow()
        nulls = [value is None for value in values]
        mask = pl.Series(nulls).to_arrow() if any(nulls) else None
        if kind is list:
            offsets = build_int64_array(np.cumsum([0, *(len(value or ()) for value in values)]))
            items = self.children[0].build_array(list(chain.from_iterable(filter(None, values))))
            return pa.LargeListArray.from_arrays(offsets, items, mask=mask)
        fields = [
            child.build_array([value.get(key) if value else None for value in values])
            for key, child in self.children.items()
        ]
        return pa.StructArray.from_arrays(fields, names=list(self.children), mask=mask)
