"""What is read from bytecode is the same in every Python, whatever its instructions are."""

import sys

import pytest

from hotloop._fuse.host import bytecode

pytestmark = pytest.mark.host_independent

# Enough names that the instructions after them need a prefix for their arguments.
MANY_NAMES = "if not x: " + " + ".join(f"name{i}" for i in range(300))


def asked(question, body):
    """The answers to `question` about a function's frame, wherever its `body` uses `ask`."""
    answers = []

    class Asker:
        def __call__(self, *args, **options):
            answers.append(question(sys._getframe(1)))
            return True

        __getitem__ = __bool__ = method = __call__

    scope = {"ask": Asker(), "other": lambda *args: 1}
    exec("def f(x, y):\n  " + body.replace("\n", "\n  "), scope)
    scope["f"](1, type("Holder", (), {})())
    return answers


def asserted(frame):
    return bytecode.asserted(frame)[0]


def code_of(body):
    scope = {}
    exec("def f(a, b):\n  " + body.replace("\n", "\n  "), scope)
    return scope["f"].__code__


@pytest.mark.parametrize("prefix", ["", f"{MANY_NAMES}\n"], ids=["short", "long"])
@pytest.mark.parametrize(
    ("question", "body", "answer"),
    [
        (bytecode.use_of_result, "ask()", "discarded"),
        (bytecode.use_of_result, "z = ask()", "kept"),
        (bytecode.use_of_result, "if ask() is None: other()", "tested"),
        (bytecode.use_of_result, "try: return ask()\nexcept KeyError: pass", "returned"),
        (bytecode.callee_names, "other(1, ask(other(), key=y if x else other))", ["ask"]),
        (
            bytecode.callee_names,
            "z = other() + ask.method(y.__class__, other())",
            ["ask", "method"],
        ),
        (bytecode.callee_names, "for z in [1]: ask(*[other], **{})", ["ask"]),
        (bytecode.callee_names, "ask[0]", []),
        (bytecode.is_subscript, "ask[x]", True),
        (bytecode.is_subscript, "ask[1:2]", True),
        (bytecode.is_subscript, "ask(y)", False),
        (bytecode.is_in_loop, "for z in [1]: ask()", True),
        (bytecode.is_in_loop, "while x:\n  x = 0; ask()", True),
        (bytecode.is_in_loop, "for z in [1]: pass\nask()", False),
        (asserted, "assert ask, 'message'", True),
        (asserted, "if not ask: raise ValueError", True),
        (asserted, "if ask: other()", None),
        (asserted, "assert bool(ask)", True),
        (asserted, "assert any([ask, x])", None),
        (asserted, "def ok(): return bool(ask)\nif not ok(): raise ValueError", True),
        (asserted, "def bad(): return not ask\nif bad(): raise ValueError", True),
        (asserted, "def a(): return not ask\ndef b(): return not a()\nassert b()", True),
        (asserted, "def ok(): return bool(ask)\nif ok(): other()", None),
        (asserted, "def ok(): return bool(ask) or x\nassert ok()", None),
        (asserted, "def ok(_): return bool(ask)\nassert any(map(ok, [1]))", None),
        (lambda frame: bytecode.store_of_result(frame).argval, "z = ask(); y.a = z", "z"),
        (lambda frame: bytecode.store_of_result(frame).argval, "y.a = ask()", "a"),
    ],
)
def test_a_running_frame_is_understood(question, body, answer, prefix):
    assert asked(question, prefix + body) == [answer]


@pytest.mark.parametrize(
    ("body", "field", "value"),
    [
        ("return b, a.__dict__", "opened", ("a",)),
        ("a = b; return a.__dict__", "reads_unnamed_attributes", True),
        ("import math; return a, math.pi", "dotted", {"pi"}),
        ("return a == 3", "compares_or_prints", False),
        ("return a == b", "compares_or_prints", True),
        ("return '%s' % a", "compares_or_prints", True),
        ("return a % b", "compares_or_prints", False),
        ("while a: a = b()", "has_loop", True),
        ("return a if b else 0", "has_loop", False),
        ("b()\nreturn a is True", "identity_test", 3),
    ],
)
def test_what_code_may_read_is_understood(body, field, value):
    assert getattr(bytecode.reads(code_of(body)), field) == value


def test_only_the_users_own_identity_tests_count():
    assert bytecode.tests_for_none(code_of("return a is None"))
    assert not bytecode.tests_for_none(code_of("return any(x for x in a)"))
