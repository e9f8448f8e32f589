"""The way to patch, and the engines' tables. `tests/engine/test_hooks.py` has the real engine."""

import ast
import gc
import importlib
import inspect
import sys
import weakref
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest

from infersan import patches
from infersan.instrument.hooks import Guard, Row
from infersan.patches import Patch, around


@pytest.fixture
def cls():
    class Engine:
        def step(self, number):
            return [number]

        @classmethod
        def make(cls, number):
            return [cls.__name__, number]

        @staticmethod
        def add(number):
            return [number + 1]

    return Engine


def adding(word):
    return around(lambda call, *args: [*call(*args), word])


def test_a_hook_on_an_instance_is_outside_a_later_patch_of_its_class(cls):
    engine = cls()
    Patch(engine, "step", adding("instance"))
    Patch(cls, "step", adding("class"))
    assert (engine.step(1), cls().step(1)) == ([1, "class", "instance"], [1, "class"])


def test_the_short_way_to_the_original_goes_through_an_earlier_hook(cls):
    def wrapper(call):
        own, alive = patches.unbound(call, "step")
        return lambda number: [*own.step(alive(), number), "short"]

    engine = cls()
    for each in wrapper, adding("between"), wrapper:
        Patch(engine, "step", each)
    assert engine.step(1) == [1, "short", "between", "short"]


def test_a_hooked_instance_is_freed_by_reference_counting(cls):
    engine, before = cls(), patches.applied()
    for word in "ab":
        Patch(engine, "step", adding(word))
    assert len(patches.applied()) == len(before) + 2
    alive, hook = weakref.ref(engine), weakref.ref(engine.step)
    gc.disable()
    try:
        del engine
        assert (alive(), hook(), patches.applied()) == (None, None, before)
    finally:
        gc.enable()


@pytest.mark.parametrize("wrapper", [adding("x"), lambda call: lambda *a: [*call(*a), "x"]])
def test_each_kind_of_method_keeps_its_binding_and_signature_and_comes_back(cls, wrapper):
    stock, heir = dict(vars(cls)), type("Heir", (cls,), {})
    made = [Patch(cls, name, wrapper) for name in ("step", "make", "add")]
    assert [heir().step(1), heir.make(1), heir().add(1)] == [[1, "x"], ["Heir", 1, "x"], [2, "x"]]
    assert [*inspect.signature(cls.step).parameters] == ["self", "number"]
    made.append(Patch(heir, "step", wrapper))
    patches.undo(made)
    assert vars(cls) == stock and "step" not in vars(heir)


def test_a_module_function_that_is_already_bound_gets_only_its_own_arguments(cls):
    """As a builtin is, or one of torch's operators."""
    module = ModuleType("acme")
    module.step, module.sorted = cls().step, sorted
    for name in "step", "sorted":
        Patch(module, name, adding("x"))
    assert [module.step(1), module.sorted([2, 1])] == [[1, "x"], [1, 2, "x"]]


def test_a_covered_hook_comes_off_with_the_one_over_it(cls):
    engine = cls()
    inner, outer = (Patch(engine, "step", adding(word)) for word in ("inner", "outer"))
    inner.undo()
    assert engine.step(1) == [1, "inner", "outer"]
    outer.undo()
    assert vars(engine) == {}


@pytest.mark.parametrize("form", ["before", "after"])
def test_an_observer_that_raises_is_switched_off_and_the_call_goes_on(cls, form):
    engine, recorder, observer = cls(), mock.Mock(), mock.Mock(side_effect=ValueError)
    Patch(engine, "step", getattr(Guard(recorder, "here", ["rule"]), form)(observer))
    assert [engine.step(1), engine.step(number=2)] == [[1], [2]]
    assert observer.call_args_list == [mock.call(1) if form == "before" else mock.call([1], 1)]
    recorder.broke.assert_called_once_with("here", mock.ANY, ["rule"])


@pytest.mark.parametrize(
    ("lacks", "is_renamed", "is_missed"),
    [("", False, True), ("object", False, False), ("object", True, True), ("method", True, False)],
)
def test_a_missing_method_is_reported_from_its_row(cls, monkeypatch, lacks, is_renamed, is_missed):
    own = cls if is_renamed else type("Engine", (cls,), {"stop": None})
    monkeypatch.setitem(sys.modules, "acme", mock.Mock(Engine=own))
    engine, recorder = cls(), mock.Mock()
    row = Row("acme:Engine", "step stop", ["rule"], lacks)
    Guard(recorder, "here", [])(row.patch, engine, adding("x"))
    gap = mock.call(["rule"], "this engine version has no acme.Engine.stop")
    assert recorder.missed.call_args_list == [gap] * is_missed
    assert engine.step(1) == ([1] if is_missed else [1, "x"])


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_table_has_just_what_the_hooks_name(engine):
    """Also for the hooks that only a GPU reaches."""
    table = importlib.import_module(f"infersan.instrument.{engine}.table")
    rows = {name: row for name, row in vars(table).items() if isinstance(row, Row)}
    hooked = {name: set() for name in rows}
    for path in {*Path(table.__file__).parent.rglob("*.py")} - {Path(table.__file__)}:
        nodes = [*ast.walk(ast.parse(path.read_text()))]
        called = [n.func for n in nodes if isinstance(n, ast.Call)]
        assert not {"Patch", "FunctionWrapper"} & {
            getattr(n, "id", getattr(n, "attr", "")) for n in called
        }, path
        calls = {
            n.func.value: n for n in nodes if isinstance(getattr(n, "func", None), ast.Attribute)
        }
        for node in nodes:
            is_row = getattr(getattr(node, "value", None), "id", "") == "table"
            if is_row and getattr(node, "attr", "") in rows:
                call = calls.get(node)
                named = {each.arg for each in call.keywords} if call else set()
                if call and call.func.attr == "require":  # also for methods that it only calls
                    used = {getattr(each, "attr", "") for each in called}
                    hooked[node.attr].update(used & {*rows[node.attr].methods.split()})
                else:
                    whole = rows[node.attr].methods.split() if None in named or not named else ()
                    hooked[node.attr].update(named - {None}, whole)
    assert hooked == {name: {*row.methods.split()} for name, row in rows.items()}
