"""Each test fails if a library changes a private detail that hashing or pickling depends on."""

import functools
import io
import sys
import typing

import cloudpickle
import pydantic

from artisan_dagster.fingerprint import pydantic_internals, stdlib_internals
from artisan_dagster.fingerprint.cloudpickle_internals import correct_reduction

OFFSET = 10


def test_functools_wrappers_are_recognized():
    def identity(value):
        return value

    assert stdlib_internals.is_lru_cache(functools.lru_cache(maxsize=2)(identity))
    assert stdlib_internals.is_singledispatch(functools.singledispatch(identity))
    assert not stdlib_internals.is_lru_cache(identity)
    assert not stdlib_internals.is_singledispatch(identity)


def test_generated_class_attributes_keep_their_names():
    class Pair(typing.NamedTuple):
        left: int = 0

    class Sized(typing.Protocol):
        __slots__ = ("size",)

    assert vars(Pair).keys() | vars(Sized).keys() >= stdlib_internals.GENERATED_CLASS_ATTRIBUTES
    assert all(map(stdlib_internals.is_field_descriptor, [Pair.left, Sized.size]))


def test_evaluated_annotations_are_removed():
    class Box:
        size: int

    annotations, attributes = Box.__annotations__, dict(vars(Box))
    assert annotations in attributes.values()
    stdlib_internals.remove_annotations_cache(attributes)
    assert annotations not in attributes.values()


def test_exception_handlers_are_listed():
    code = compile("try: int('a')\nexcept ValueError: pass", "<test>", "exec")
    start, end, target, depth = stdlib_internals.list_exception_handlers(code)[0]
    assert start < end <= target and depth == 0


def test_a_validate_call_wrapper_is_read_and_reduced():
    def double(value: int) -> int:
        return value * 2

    validated = pydantic.validate_call(config={"strict": True}, validate_return=True)(double)
    (method,) = (cell.cell_contents for cell in validated.__closure__)
    wrapper = method.__self__
    expected = [double, {"value": int, "return": int}, [("strict", True)], True]
    assert pydantic_internals.read_validated_call(wrapper) == expected
    assert pydantic_internals.reduce_private_instance(wrapper.ns_resolver)[1] == ()
    config_type, arguments = pydantic_internals.reduce_private_instance(wrapper.config_wrapper)
    assert config_type(*arguments).strict is True


def test_validator_arguments_are_read():
    class Model(pydantic.BaseModel):
        size: int

        @pydantic.field_validator("size", mode="before")
        @classmethod
        def check_size(cls, value):
            return value

    info = pydantic_internals.read_decorators(Model)["check_size"]
    assert (info.fields, info.mode) == (("size",), "before")


def test_a_model_is_pickled_without_the_local_variables_around_it():
    unpicklable = sys.stdin  # noqa: F841

    class Model(pydantic.BaseModel):
        size: int

    reduction = cloudpickle.Pickler(io.BytesIO()).reducer_override(Model)
    assert "unpicklable" in repr(reduction[2])
    correct_reduction(Model, reduction)
    assert "unpicklable" not in repr(reduction[2])


def test_a_function_is_pickled_with_the_globals_of_its_inner_class():
    def get_offset():
        class Inner:
            offset = OFFSET

        return Inner.offset

    reduction = cloudpickle.Pickler(io.BytesIO()).reducer_override(get_offset)
    correct_reduction(get_offset, reduction)
    create_function, arguments, state, _, _, set_state = reduction
    set_state(copy := create_function(*arguments), state)
    assert copy.__globals__ is not globals()
    assert copy() == OFFSET
