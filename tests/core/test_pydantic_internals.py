"""These tests fail if pydantic changes the instance slots that the package uses."""

from pydantic import BaseModel

from artisan_dagster.core.pydantic_internals import construct_unvalidated, get_private_attributes


def test_an_unvalidated_instance_has_the_slots_of_a_validated_one():
    class Point(BaseModel):
        x: int

    actual, expected = construct_unvalidated(Point, {"x": 1}, {"x"}), Point(x=1)
    assert actual == expected
    for slot in BaseModel.__slots__:
        assert getattr(actual, slot) == getattr(expected, slot), slot


def test_private_attributes_are_returned_by_name():
    class Client(BaseModel):
        _token: str = "abc"

    assert get_private_attributes(Client()) == {"_token": "abc"}
