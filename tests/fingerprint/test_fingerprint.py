"""Which edits to an operation's code recompute it, and which do not."""

import importlib
import linecache
import pickle
import random
import sys
import textwrap
import threading
from itertools import count
from types import ModuleType

import pytest
from sample_operations import draft_item, get_counts, read_number, read_numbers

from artisan_dagster.fingerprint.code_serialization import serialize_operations

HEADER = """
import contextlib, dataclasses, enum, functools, re, typing
import pydantic
from sample_operations import OverItems, draft_item, read_number
if typing.TYPE_CHECKING:
    from nowhere import Hidden

def plus(k): return typing.Annotated[int, pydantic.AfterValidator(lambda x: x + k)]
def check(hint, x): return pydantic.TypeAdapter(hint).validate_python(x)
"""

OPERATION = """
class Edited(OverItems):
    name = "edited"

    def create_drafts(self, items):
        return [draft_item(i.original_name, f(read_number(i))) for i in items]
"""

_serial = count()


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Write modules and reimport them, as a new process would. `Edited` applies their `f`."""
    directory = tmp_path / "project"
    directory.mkdir()
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    class Project:
        def write_module(self, name, source):
            path = directory / f"{name}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(source))
            for stale in directory.rglob(
                "*.pyc"
            ):  # Python misses a same-size edit within a second.
                stale.unlink()
            importlib.invalidate_caches()
            linecache.clearcache()

        def unload_modules(self):
            for name, module in list(sys.modules.items()):
                if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(directory)):
                    del sys.modules[name]

        def load_operation(self, source, operation=OPERATION, **modules):
            for name, text in modules.items():
                self.write_module(name.replace("__", "/", 1), text)
            self.write_module("edited", HEADER + textwrap.dedent(source) + operation)
            self.unload_modules()
            return importlib.import_module("edited").Edited

    yield Project()
    Project().unload_modules()


def define_in_cell(source):
    """Define the operation in `__main__`, as a notebook does, so that no worker can import it."""
    namespace = {"__name__": "__main__"}
    exec(HEADER + textwrap.dedent(source) + OPERATION, namespace)
    return namespace["Edited"]


# Each `f` adds K to its argument. The tests substitute 10, and then 20, for K.
EDITS = {
    "body": "def f(x): return x + K",
    "constant": "OFFSET = K\ndef f(x): return x + OFFSET",
    "container": "T = {'a': [{K}]}\ndef f(x): return x + max(T['a'][0])",
    "default": "def f(x, k=K): return x + k",
    "keyword default": "def f(x, *, k=K): return x + k",
    "recursion": "def g(n): return K if n == 0 else h(n)\ndef h(n): return g(n - 1)\nf = lambda x: x + g(2)",
    "comprehension": "Y = K\ndef f(x): return [x + Y for _ in 'a'][0]",
    "closure": "def make(k):\n    return lambda x: x + k\nf = make(K)",
    "partial": "f = functools.partial(lambda k, x: x + k, K)",
    "function attribute": "def f(x): return x + f.k\nf.k = K",
    "table of functions": "T = {'a': lambda x: x + K, 'b': lambda x: x}\ndef f(x): return T['a'](x)",
    "pattern": "P = re.compile('K')\ndef f(x): return x + int(P.pattern)",
    "lru_cache": "@functools.lru_cache(maxsize=8)\ndef f(x): return x + K",
    "contextmanager": """
        @contextlib.contextmanager
        def opened():
            yield K
        def f(x):
            with opened() as k:
                return x + k
    """,
    "singledispatch": """
        import numbers
        @functools.singledispatch
        def f(x): return 0
        @f.register
        def _(x: numbers.Integral): return x + K
    """,
    "decorator's argument": """
        def plus(k):
            def decorate(function):
                @functools.wraps(function)
                def wrapper(x): return function(x) + k
                return wrapper
            return decorate
        @plus(K)
        def f(x): return x
    """,
    "decorated function": """
        class Traced:
            def __init__(self, function):
                functools.update_wrapper(self, function)
            def __call__(self, x): return self.__wrapped__(x)
        @Traced
        def f(x): return x + K
    """,
    "base class": """
        class A:
            @staticmethod
            def k(): return K
        class B(A):
            @property
            def value(self): return super().k()
        def f(x): return x + B().value
    """,
    "instance": """
        class A:
            __slots__ = ("k",)
            def __init__(self, k): self.k = k
            def add(self, x): return x + self.k
        f = A(K).add
    """,
    "dataclass": """
        @dataclasses.dataclass(frozen=True)
        class A:
            k: list = dataclasses.field(default_factory=lambda: [K])
        def f(x): return x + A().k[0]
    """,
    "slotted dataclass": """
        @dataclasses.dataclass(frozen=True, slots=True)
        class A:
            k: int
        ONE = A(K)
        def f(x): return x + ONE.k
    """,
    "cached property": """
        class A:
            @functools.cached_property
            def k(self): return K
        def f(x): return x + A().k
    """,
    "locks and loggers": """
        import logging, threading
        GUARD, LOCAL, LOG = threading.Lock(), threading.local(), logging.getLogger(__name__)
        def f(x):
            with GUARD:
                LOG.debug("%s", LOCAL)
                return x + K
    """,
    "named tuple": "class A(typing.NamedTuple):\n    k: int = K\ndef f(x): return x + A().k",
    "enum": "class A(enum.Enum):\n    k = K\ndef f(x): return x + A.k.value",
    "enum alias": "class A(enum.Enum):\n    a = 10\n    b = 20\n    k = K\ndef f(x): return x + A.k.value",
    "flag": "class A(enum.IntFlag):\n    k = K\n    one = 1\ndef f(x): return int(A.k | A.one)",
    "standard error": "from sys import stderr\ndef f(x): return print(file=stderr) or x + K",
    "model": "class A(pydantic.BaseModel):\n    k: int = K\ndef f(x): return x + A().k",
    "validated field": """
        class A(pydantic.BaseModel):
            a10: int = 0
            a20: int = 0
            @pydantic.field_validator("aK")
            @classmethod
            def keep(cls, value, info): return int(info.field_name[1:])
        def f(x): return x + sum(A(a10=0, a20=0).model_dump().values())
    """,
    "aliased field": """
        class A(pydantic.BaseModel):
            k: int = pydantic.Field(validation_alias="aK")
        def f(x): return x + A(a10=10, a20=20).k
    """,
    "annotation": """
        @dataclasses.dataclass
        class A:
            k: typing.Literal[K]
        def f(x): return x + typing.get_args(dataclasses.fields(A)[0].type)[0]
    """,
    "library's bound method": "from random import randint\ndef f(x): return x + randint(K, K)",
    "library's built-in method": "from random import random\ndef f(x): return x + K + int(random())",
    "filled in by the worker": """
        MEMO = {}
        def f(x): return MEMO.setdefault(x, x + K)
    """,
    "constant slice": "def f(x): return x + len(range(99)[0:K])",
    "t-string": "Y = K\ndef f(x): return x + t'{Y:>3}'.values[0]",
    "t-string constant": "T = t'a{K!r}'\ndef f(x): return x + T.values[0]",
    "placeholder": "f = functools.partial(lambda x, k: x + k, functools.Placeholder, K)",
    "except without brackets": """
        E10, E20 = ValueError, TypeError
        def f(x):
            try:
                try: int("a")
                except OSError, EK: return x + 10
            except ValueError: return x + 20
    """,
    "match arguments": """
        class A:
            __match_args__ = ("aK",)
            a10, a20 = 10, 20
        def f(x):
            match A():
                case A(k): return x + k
    """,
    "special method": """
        class A:
            __call__ = functools.partialmethod(lambda self, k, x: x + k, K)
        f = A()
    """,
    "closure in a class body": """
        def make(k):
            def f(x):
                class A:
                    value = k
                return x + A.value
            return f
        f = make(K)
    """,
    "global in an inner class": """
        Y = plus(K)
        def f(x):
            class A(pydantic.BaseModel):
                k: Y
            return A(k=x).k
    """,
    "alias": "type A = plus(K)\ndef f(x): return check(A, x)",
    "alias in a model": """
        type A = typing.Annotated[int, pydantic.AfterValidator(g)] | None
        def g(x): return x + K
        class M(pydantic.BaseModel):
            k: A
        def f(x): return M(k=x).k
    """,
    "recursive generic alias": """
        type Tree[T] = T | list[Tree[T]]
        type A = Tree[plus(K)]
        def f(x): return check(A, [[x]])[0][0]
    """,
    "alias with every kind of parameter": """
        type A[T: (int, str), U: Hidden = plus(K), **P = [int]] = Hidden[T, U, P]
        def f(x): return check(A.__type_params__[1].__default__, x)
    """,
    "new type": "A = typing.NewType('A', plus(K))\ndef f(x): return check(A, x)",
    "type default": """
        class A[T = plus(K)](pydantic.BaseModel):
            k: T
        def f(x): return A(k=x).k
    """,
    "type bound": "def f[T: plus(K), *Ts, **P](x: T, *rest: *Ts): return check(T, x)",
    "generic model": """
        class A[T](pydantic.BaseModel):
            k: T
        B = A[plus(K)]
        def f(x): return B(k=x).k
    """,
    "generic base": """
        class A[T: A]: ...
        class B(A[plus(K)]): ...
        def f(x): return check(typing.get_args(B.__orig_bases__[0])[0], x)
    """,
    "validated call": """
        import sys
        UNUSED = sys.stdin
        @pydantic.validate_call(validate_return=True)
        def f(x: plus(K)) -> int: return x
    """,
    "typed dict": """
        class A(typing.TypedDict):
            k: plus(K)
        def f(x): return check(A, {"k": x})["k"]
    """,
    "field's metadata": """
        @dataclasses.dataclass
        class A:
            k: int = dataclasses.field(metadata={"k": K})
        def f(x): return x + dataclasses.fields(A)[0].metadata["k"]
    """,
    "unevaluated annotation": """
        class A:
            k: plus(K)
        def f(x): return check(A.__annotations__["k"], x)
    """,
    "names for type checkers": """
        import abc
        class Traced:
            def __init__(self, function): functools.update_wrapper(self, function)
            def __call__(self, x: Hidden): return self.__wrapped__(x)
        class Pair(typing.NamedTuple):
            k: Hidden
        @dataclasses.dataclass(slots=True)
        class A(abc.ABC):
            k: Hidden | None = K
            rest: list[A] | re.Missing = None
            @Traced
            def same(x: Hidden) -> A: return x
        @functools.cache
        def g(x: Hidden.Inner, *, k: list[Hidden] = 0) -> Hidden: return Pair(A.same(x)).k + k
        def f(x: re.Missing): return g(x) + A().k
    """,
}

# These have forward references, so they need a real module.
FORWARD_REFERENCES = {
    "alias": EDITS["alias in a model"],
    "type default": EDITS["type default"],
    "model": """
        class A(pydantic.BaseModel):
            k: Later
        Later = plus(K)
        def f(x): return A(k=x).k
    """,
    "dataclass": """
        @dataclasses.dataclass
        class A:
            k: Later
        Later = plus(K)
        def f(x): return check(A, {"k": x}).k
    """,
    "quoted": """
        @dataclasses.dataclass
        class A:
            k: "Later"
        Later = plus(K)
        def f(x): return check(A, {"k": x}).k
    """,
    "quoted in an alias": """
        type A = list["Later"]
        Later = plus(K)
        def f(x): return check(A, [x])[0]
    """,
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_recomputes_and_reverting_it_hits_the_cache(pipeline, ingest, edit):
    data = ingest(pipeline, a=1)
    for k, executed in [(10, 1), (20, 1), (10, 0)]:
        result = pipeline.run(define_in_cell(EDITS[edit].replace("K", str(k))), {"data": data})
        assert (result.failures, read_numbers(result), result.executed_count) == (
            [],
            [k + 1],
            executed,
        )


@pytest.mark.parametrize("edit", FORWARD_REFERENCES)
@pytest.mark.parametrize("location", ["module", "script"])
def test_an_edit_to_a_forward_referenced_type_recomputes(
    pipeline, ingest, project, monkeypatch, location, edit
):
    data = ingest(pipeline, a=1)
    for k, executed in [(10, 1), (20, 1), (10, 0)]:
        source = FORWARD_REFERENCES[edit].replace("K", str(k))
        if location == "module":
            edited = project.load_operation(source)
        else:
            monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
            exec(HEADER + textwrap.dedent(source) + OPERATION, vars(main))
            edited = main.Edited
        result = pipeline.run(edited, {"data": data})
        assert (result.failures, read_numbers(result), result.executed_count) == (
            [],
            [k + 1],
            executed,
        )
    edited().create_drafts(
        [draft_item("a", 1)]
    )  # Pydantic and Python set attributes lazily on first use.
    assert get_counts(pipeline.run(edited, {"data": data})) == (0, 1, 0)


def test_a_pickled_dataclass_keeps_its_field_types_and_defaults(pipeline, ingest):
    source = """
        @dataclasses.dataclass
        class A:
            k: "list[int]"
        def f(x):
            (field,) = dataclasses.fields(A)
            return x + (field.type == "list[int]") + (field.default is dataclasses.MISSING)
    """
    assert read_numbers(pipeline.run(define_in_cell(source), {"data": ingest(pipeline, a=1)})) == [
        3
    ]


def test_imports_in_another_cell_do_not_change_the_fingerprint(pipeline, ingest, project):
    data, source = ingest(pipeline, a=1), "def f(x): return int(re.escape(str(x)))"
    pipeline.run(project.load_operation(source), {"data": data})
    namespace = {"__name__": "__main__"}
    for cell in (HEADER, source, OPERATION):
        exec(cell, namespace)
    assert get_counts(pipeline.run(namespace["Edited"], {"data": data})) == (0, 1, 0)


def test_unused_names_of_a_module_in_a_closure_are_not_hashed(pipeline, ingest, project):
    data = ingest(pipeline, a=1)
    source = "def f(x):\n    import scoring\n    return sum(scoring.add(n) for n in [x])"
    for k, unused, executed in [(10, 1, 1), (10, 2, 0), (20, 2, 1)]:
        edited = project.load_operation(
            source, scoring=f"def add(x): return x + {k}\nUNUSED = {unused}"
        )
        result = pipeline.run(edited, {"data": data})
        assert (read_numbers(result), result.executed_count) == ([k + 1], executed)


def test_each_kind_of_code_is_the_same_in_a_module_and_in_a_cell(pipeline, ingest, project):
    data = ingest(pipeline, a=1)
    sources = [textwrap.dedent(source).replace("K", "10") for source in EDITS.values()]
    everything = "ALL = []\n" + "".join(
        f"def scope():\n{textwrap.indent(source, '    ')}\n    return f\nALL.append(scope())\n"
        for source in sources
    )
    everything += "def f(x): return sum(g(x) for g in ALL)"
    first = pipeline.run(project.load_operation(everything), {"data": data})
    assert (first.failures, read_numbers(first)) == ([], [11 * len(EDITS)])
    assert get_counts(pipeline.run(define_in_cell(everything), {"data": data})) == (0, 1, 0)


IMPORTS = {
    "name": "from scoring import add\ndef f(x): return add(x)",
    "module": "import scoring\ndef f(x): return scoring.add(x)",
    "getattr": "import scoring\ndef f(x): return getattr(scoring, 'add')(x)",
    "local": "def f(x):\n    import scoring as s\n    return s.add(x)",
    "local name": "def f(x):\n    from scoring import add\n    return add(x)",
    "local submodule": "def f(x):\n    import tools.inner\n    return tools.inner.add(x)",
    "local alias": "def f(x):\n    import tools.inner as inner\n    return inner.add(x)",
    "local relative": "from tools import add as f",
}


@pytest.mark.parametrize("form", IMPORTS)
def test_an_edit_in_another_module_reaches_warm_workers(pipeline, ingest, project, form):
    data = ingest(pipeline, a=1)
    package = "def add(x):\n    from . import inner\n    return inner.add(x)"
    for k, executed in [(10, 1), (20, 1), (10, 0)]:
        helper = f"def add(x): return x + {k}"
        modules = {"scoring": helper, "tools__inner": helper, "tools____init__": package}
        result = pipeline.run(project.load_operation(IMPORTS[form], **modules), {"data": data})
        assert (result.failures, read_numbers(result), result.executed_count) == (
            [],
            [k + 1],
            executed,
        )


def test_a_miss_names_the_changed_function_and_ignores_unused_ones(new_pipeline, ingest, project):
    def run(normalise, unused):
        pipeline = new_pipeline()
        helpers = f"def normalise(x): return {normalise}\ndef unused(): return {unused}"
        edited = project.load_operation(
            "import scoring\ndef f(x): return scoring.normalise(x)", scoring=helpers
        )
        return pipeline.run(edited, {"data": ingest(pipeline)})

    run("x", 1)
    assert get_counts(run("x", 2)) == (0, 3, 0)
    assert run("-x", 2).reasons == ["code changed in scoring.normalise"]


PLAIN = """
class Rule(enum.Enum):
    UP = 1

@dataclasses.dataclass
class Limits:
    low: int = 0

class Model(pydantic.BaseModel):
    weight: int = 2

class Traced:
    def __init__(self, function): functools.update_wrapper(self, function)
    def __call__(self, x): return self.__wrapped__(x)

@Traced
def g(x):
    total = 0
    for n in range(x):
        if n > Limits().low and (n % 2 or n == 4): total += n if n < 9 else -n
    try: return max([total * Model().weight for _ in 'ab'])
    except ValueError: pass

type Small = typing.Annotated[int, pydantic.Field(lt=99)]

def h[T: Small](x: T) -> Hidden:
    class Box[U = int]:
        size: U = 0
        def same(self, y): self.y = y; return y
    match [x, t"{x}"]:
        case [int(n), text] if n > 0: a, b = n, text.values[0:1]; return Box().same(a)
        case _: return 0

def f(x): return check(Small, h(g(x))) + Rule.UP.value
"""

REFORMATTED = '''
# The order of definitions is changed too.
def f(x):
    """Now with a docstring."""
    return (
        check(Small, h(g(x)))  # And a comment.
        + Rule.UP.value
    )


type Small = typing.Annotated[
    int,
    pydantic.Field(lt=99, description="Below a hundred."),
]


def h[T: Small](x: T) -> Hidden | None:
    """Return the argument."""

    class Box[U = int]:
        """A box."""

        size: U = 0

        def same(self, y):
            """Store y."""
            self.y = y
            return y

    match [x, t'{x}']:
        case [
            int(n),
            text,
        ] if n > 0:
            a, b = n, text.values[0:1]
            return Box().same(a)
        case _:
            return 0


def never_called():
    return 1


class Traced:
    """A decorator."""

    def __call__(self, x):
        return self.__wrapped__(x)

    def __init__(self, function):
        functools.update_wrapper(self, function)


@Traced
def g(x):
    """Sum some numbers."""
    total = 0x0
    for n in range(x):
        if (
            n > Limits().low
            and (
                n % 2
                or n == 4
            )
        ):
            total += (
                n
                if n < 9
                else -n
            )
    try:
        return max(
            [
                total * Model().weight
                for _ in "ab"
            ],
        )
    except ValueError:
        pass


class Rule(enum.Enum):
    """Which way."""

    UP = 1


@dataclasses.dataclass
class Limits:
    """Bounds."""

    low: int = 0


class Model(pydantic.BaseModel):
    """Weights."""

    weight: int = pydantic.Field(default=2, description="How much each counts.")
'''


def test_comments_docstrings_and_layout_are_not_hashed(pipeline, ingest, project):
    data = ingest(pipeline, a=5)
    assert read_numbers(pipeline.run(project.load_operation(PLAIN), {"data": data})) == [17]
    described = OPERATION + '    description = "Apply f."\n'
    assert get_counts(
        pipeline.run(project.load_operation(REFORMATTED, described), {"data": data})
    ) == (
        0,
        1,
        0,
    )


@pytest.mark.slow
def test_a_script_and_a_module_have_one_fingerprint_across_processes(
    pipeline, ingest, project, tmp_path, run_python
):
    source = """
        from random import choice
        WORDS = {"one", "two", "three", "four"}
        def f(x): return choice([x]) + len(WORDS) + (str(x) in {"1", "7", "eight", "nine"})
    """
    source = textwrap.dedent(source) + PLAIN.replace("def f(x)", "def other(x)") + "f.other = other"
    assert read_numbers(
        pipeline.run(project.load_operation(source), {"data": ingest(pipeline, a=1)})
    ) == [6]
    main = """
from artisan_dagster import IngestData, PipelineManager
pipeline = PipelineManager.create("script", "delta")
print(pipeline.run(Edited, pipeline.run(IngestData, ["items"]).output("data")).cached_count)
"""
    (tmp_path / "script.py").write_text(HEADER + source + OPERATION + main)
    assert [run_python("script.py", PYTHONHASHSEED=seed) for seed in "12"] == ["1", "1"]


def test_a_librarys_shared_object_is_not_copied(pipeline, ingest):
    edited = define_in_cell(
        "import random\nfrom random import randint\nf = lambda x: random.seed(x) or randint(0, 999)"
    )
    expected = [random.Random(seed).randint(0, 999) for seed in (1, 2, 3)]
    assert read_numbers(pipeline.run(edited, {"data": ingest(pipeline)})) == expected


def test_a_reload_reaches_warm_workers(pipeline, ingest, project):
    data = ingest(pipeline)
    edited = project.load_operation(IMPORTS["module"], scoring="def add(x): return x + 10")
    pipeline.run(edited, {"data": data})
    project.write_module("scoring", "def add(x): return x + 20")
    importlib.reload(sys.modules["scoring"])
    assert read_numbers(pipeline.run(edited, {"data": data})) == [21, 22, 23]


@pytest.mark.parametrize("form", ["name", "module", "local"])
@pytest.mark.parametrize(
    "edit", ["def add(x): return x + 20", "def add(x:"], ids=["valid", "broken"]
)
def test_a_file_edited_after_import_never_poisons_the_cache(
    pipeline, ingest, project, monkeypatch, form, edit
):
    data, original = ingest(pipeline), "def add(x): return x + 10"
    edited = project.load_operation(IMPORTS[form], scoring=original)
    importlib.import_module("scoring")
    project.write_module("scoring", edit)
    monkeypatch.setenv("NEW_WORKERS", str(next(_serial)))
    assert read_numbers(pipeline.run(edited, {"data": data})) == [11, 12, 13]
    restored = pipeline.run(project.load_operation(IMPORTS[form], scoring=original), {"data": data})
    assert (get_counts(restored), read_numbers(restored)) == ((0, 3, 0), [11, 12, 13])


def test_concurrent_serializations_both_pickle_by_value(project):
    class Gate:
        def __reduce__(self):
            if second.ident is None:
                second.start()
                second.join(0.5)  # It has to wait for this thread's pickle.
            return int, ()

    edited, pickles = project.load_operation("def f(x): return x + 123456789")(), []
    second = threading.Thread(
        target=lambda: pickles.append(serialize_operations([edited], [], ["edited"]))
    )
    pickles.append(serialize_operations([Gate(), edited], [], ["edited"]))
    second.join()
    project.write_module("edited", "raise ImportError")
    project.unload_modules()
    for code in pickles:
        assert (
            read_number(pickle.loads(code)[0][-1].create_drafts([draft_item("a", 1)])[0])
            == 123456790
        )
    assert len(pickles) == 2


def test_a_file_edited_during_a_step_does_not_change_its_later_items(pipeline, ingest, project):
    source = """
        import os, pathlib
        def f(x):
            import scoring
            if x == 2:
                path = pathlib.Path(__file__).with_name("scoring.py")
                path.write_text("def add(x): return x + 2000")
                os._exit(1)  # The replacement worker imports the edited file.
            return scoring.add(x)
    """
    edited = project.load_operation(source, scoring="def add(x): return x + 10")
    result = pipeline.run(edited, {"data": ingest(pipeline)}, execution={"max_workers": 1})
    assert (read_numbers(result), result.failed_count) == ([11, 13], 1)


@pytest.mark.parametrize("form", ["module", "local"])
def test_a_patched_constant_reaches_the_workers_and_the_key(pipeline, ingest, project, form):
    data = ingest(pipeline, a=1)
    edited = project.load_operation(IMPORTS[form], scoring="K = 10\ndef add(x): return x + K")
    for k, executed in [(10, 1), (20, 1), (10, 0), (20, 0), (30, 1)]:
        importlib.import_module("scoring").K = k
        result = pipeline.run(edited, {"data": data})
        assert (read_numbers(result), result.executed_count) == ([k + 1], executed)


def install_distribution(site, version, files):
    """Write `files` and a dist-info directory to `site`, as pip does."""
    for old in site.glob("*.dist-info"):
        (old / "RECORD").unlink()
        old.rmdir()
    (site / f"scoring_kit-{version}.dist-info").mkdir(parents=True)
    record = "".join(f"{name},sha256=0,1\n" for name in files)
    (site / f"scoring_kit-{version}.dist-info" / "RECORD").write_text(record)
    for name, text in files.items():
        (site / name).write_text(text)


@pytest.mark.slow
def test_a_library_is_hashed_by_version_and_an_editable_one_by_code(
    tmp_path, write_items, run_python
):
    site, checkout = tmp_path / "site-packages", tmp_path / "checkout"
    checkout.mkdir()
    write_items(a=1)
    main = """
from artisan_dagster import IngestData, PipelineManager
pipeline = PipelineManager.create("script", "delta")
result = pipeline.run(Edited, pipeline.run(IngestData, ["items"]).output("data"))
print(read_number(result.artifacts("data")[0]), *result.reasons)
"""
    start = f"import site\nsite.addsitedir({str(site)!r})\n"
    (tmp_path / "script.py").write_text(start + HEADER + IMPORTS["module"] + OPERATION + main)

    def run():
        return run_python("script.py", PYTHONDONTWRITEBYTECODE="1")

    for version, k in [("1.0", 10), ("1.1", 20)]:
        install_distribution(site, version, {"scoring.py": f"def add(x): return x + {k}"})
        printed = run()
    assert printed == "21 library scoring scoring_kit-1.0 -> scoring_kit-1.1"
    (site / "scoring.py").unlink()
    install_distribution(site, "1.1", {"scoring_kit.pth": str(checkout)})
    for k in (30, 40):
        (checkout / "scoring.py").write_text(f"def add(x): return x + {k}")
        printed = run()
    assert printed == "41 code changed in scoring.add"


UNHASHABLE = {
    "f calls eval": "def f(x): return eval('x + 10')",
    "f calls import_module": """
        import importlib
        def f(x): return importlib.import_module("operator").add(x, 10)
    """,
    "f reads sys.modules": "import sys\ndef f(x): return sys.modules['operator'].add(x, 10)",
    "edited.DB cannot be read": """
        import sqlite3
        DB = sqlite3.connect(":memory:")
        def f(x): return DB.execute("select 10").fetchone()[0] + x
    """,
}


@pytest.mark.parametrize("expected_reason", UNHASHABLE)
def test_unhashable_code_recomputes_and_reports_the_reason(
    pipeline, ingest, project, expected_reason
):
    data, edited = ingest(pipeline, a=1), project.load_operation(UNHASHABLE[expected_reason])
    for _ in range(2):
        result = pipeline.run(edited, {"data": data})
        assert (get_counts(result), read_numbers(result)) == ((1, 0, 0), [11])
    (reason,) = result.reasons
    assert reason.startswith("cannot tell if it changed: ") and expected_reason in reason


def test_an_edit_behind_a_quoted_name_under_validate_call_is_not_missed(pipeline, ingest, project):
    data = ingest(pipeline, a=1)
    for k in (10, 20):
        edited = project.load_operation(
            f"A = plus({k})\n@pydantic.validate_call\ndef f(x: 'A'): return x"
        )
        assert read_numbers(pipeline.run(edited, {"data": data})) == [k + 1]


def test_a_declared_version_replaces_the_fingerprint(new_pipeline, ingest, project):
    def run(k, version, **items):
        pipeline = new_pipeline()
        operation = f"{OPERATION}    version = {version!r}\n"
        edited = project.load_operation(f"def f(x): return eval('x + {k}')", operation)
        return pipeline.run(edited, {"data": ingest(pipeline, **items)})

    assert read_numbers(run(10, "1", a=1)) == read_numbers(run(20, "1", a=1)) == [11]
    bumped = run(20, "2", a=1)
    assert (read_numbers(bumped), bumped.reasons) == ([21], ["version 1 -> 2"])


def test_a_declared_version_does_not_leave_warm_workers_stale(pipeline, ingest, project):
    data = ingest(pipeline, a=1)
    for k in (10, 20):
        project.write_module("scoring", f"def add(x): return x + {k}")
        project.unload_modules()
        edited = define_in_cell(IMPORTS["name"])
        edited.version = str(k)
        assert read_numbers(pipeline.run(edited, {"data": data})) == [k + 1]
    assert get_counts(pipeline.run(edited, {"data": data})) == (0, 1, 0)


def test_a_function_in_params_is_hashed_by_its_code(pipeline, ingest):
    class Apply(define_in_cell("f = None")):
        function: object

        def create_drafts(self, items):
            return [draft_item("out", self.function(read_number(i))) for i in items]

    data = ingest(pipeline, a=1)
    functions = [lambda x: x + 10, lambda x: x + 20, lambda x: x + 10]
    results = [pipeline.run(Apply, {"data": data}, {"function": f}) for f in functions]
    assert [(*read_numbers(r), r.executed_count) for r in results] == [(11, 1), (21, 1), (11, 0)]
