"""Fails if pydantic changes a private interface that the operations package uses."""

from pydantic import BaseModel, RootModel, model_validator

from artisan_dagster.operations.pydantic_internals import accepts_any_key, rebuild_model


class Outer(BaseModel):
    inner: Inner


class Inner(BaseModel):
    port: int = 1


def test_rebuild_model_resolves_a_type_defined_later_in_the_module():
    assert not Outer.__pydantic_complete__
    rebuild_model(Outer)
    assert Outer.model_fields["inner"].annotation is Inner


def test_only_a_validator_of_raw_input_may_accept_any_key():
    class Before(Inner):
        check = model_validator(mode="before")(lambda data: data)

    class After(Inner):
        check = model_validator(mode="after")(lambda self: self)

    assert (accepts_any_key(Before), accepts_any_key(After)) == (True, False)


def test_root_models_and_extra_fields_accept_any_key():
    class Open(Inner, extra="allow"): ...

    assert list(map(accepts_any_key, [Inner, Open, RootModel[dict]])) == [False, True, True]
