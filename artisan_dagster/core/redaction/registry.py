"""The secrets that this process has seen. They are masked until the process exits."""

import os
import threading
from collections import deque
from collections.abc import Iterable
from traceback import walk_tb
from typing import Any

from pydantic import SecretStr

from artisan_dagster.core.redaction.discovery import SECRET_TYPES, find_secrets
from artisan_dagster.core.redaction.names import (
    is_secret_name,
    looks_generated,
)
from artisan_dagster.core.redaction.secret_set import SecretSet

_MAX_UNIT_SECRETS = 256


class _Registry:
    """The secrets that this process has seen, and those that are now in its environment."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._registered: set[str] = set()
        self._unit_secrets: deque[str] = deque(maxlen=_MAX_UNIT_SECRETS)
        self._environ: dict[str, str] = {}
        self._environ_secrets: set[str] = set()
        self._secrets = SecretSet(())

    def add_secrets(self, values: Iterable[str], *, per_unit: bool = False) -> None:
        new_secrets, environ = set(values), dict(os.environ)
        with self._lock:
            if per_unit:
                self._unit_secrets.extend(new_secrets - self._registered)
            else:
                self._registered |= new_secrets
            if environ != self._environ:
                self._environ_secrets, self._environ = set(find_secrets(environ)), environ
            secrets = SecretSet([*self._registered, *self._unit_secrets, *self._environ_secrets])
            if secrets.values != self._secrets.values:
                self._secrets = secrets

    def get_secrets(self) -> SecretSet:
        if len(os.environ) != len(self._environ):  # As after load_dotenv() in an operation.
            self.add_secrets(())
        return self._secrets


_registry = _Registry()


def get_registered_secrets() -> SecretSet:
    return _registry.get_secrets()


def register_secrets(*sources: Any, per_unit: bool = False) -> None:
    """Mask the secrets in `sources`, at any depth, in all that this process redacts from now on.

    Each unit may have different ones, such as a signed URL, so only the latest `per_unit` ones are kept.
    """
    new_secrets = (secret for source in sources for secret in find_secrets(source))
    _registry.add_secrets(new_secrets, per_unit=per_unit)


def register_traceback_secrets(error: BaseException) -> None:
    """Register the secrets in the variables of an exception's frames, which may not be params."""
    new_secrets = []
    for frame, _ in walk_tb(error.__traceback__):
        for name, value in [*frame.f_globals.items(), *frame.f_locals.items()]:
            if issubclass(type(value), SECRET_TYPES):
                new_secrets.append(value)
            elif type(value) is str and is_secret_name(str(name)) and looks_generated(value):
                new_secrets.append(SecretStr(value))
    register_secrets(*new_secrets, per_unit=True)
