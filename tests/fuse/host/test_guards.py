"""A change to any state that a step reads takes effect on the next call."""

import collections
import contextvars
import enum
import functools
import importlib
import io
import operator
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn, optim

import hotloop
from support.fusing import Twins, assert_same, batches, heat, mlp, regression

pytestmark = pytest.mark.host_independent
X, Y = batches(8)


SCALE = 2.0


# Each of these gives a way to read a number, and a way to change it.
def a_global():
    return lambda: SCALE, lambda x: globals().update(SCALE=x)


def a_closure():
    value = 2.0

    def change(x):
        nonlocal value
        value = x

    return lambda: value, change


def deep_attributes_and_items():
    a = types.SimpleNamespace(b={"c": [(types.SimpleNamespace(d=2.0),)]})
    return lambda: a.b["c"][0][0].d, lambda x: setattr(a.b["c"][0][0], "d", x)


def a_list_item():
    values = collections.deque([1.0, 2.0])
    return lambda: values[-1], values.append


def a_property_over_a_slot():
    class Config:
        __slots__ = ("_raw",)
        value = property(lambda self: self._raw)

    config = Config()
    config._raw = 2.0
    return lambda: config.value, lambda x: setattr(config, "_raw", x)


def a_base_class_attribute():
    base = type("Base", (), {"value": 2.0})
    instance = type("Child", (base,), {})()
    return lambda: instance.value, lambda x: setattr(base, "value", x)


def an_attribute_that_appears():
    instance = type("Config", (), {})()
    return lambda: getattr(instance, "val" + "UE".lower(), 2.0), functools.partial(
        setattr, instance, "value"
    )


def a_replaced_method():
    kind = type("Config", (), {"__call__": lambda self: 2.0})
    instance = kind()
    return lambda: instance(), lambda x: setattr(kind, "__call__", lambda self: x)


def a_default_argument():
    def read(value=2.0):
        return value

    return read, lambda x: setattr(read, "__defaults__", (x,))


def a_helper_in_another_module():
    module = types.ModuleType("helper")
    exec("VALUE = 2.0\ndef read(): return VALUE", vars(module))
    return lambda: module.read(), lambda x: setattr(module, "VALUE", x)


def a_module_imported_inside():
    module = sys.modules["fused_settings"] = types.ModuleType("fused_settings")
    module.VALUE = 2.0

    def read():
        from fused_settings import VALUE

        return VALUE

    return read, lambda x: setattr(module, "VALUE", x)


def vars_of_an_object():
    config = types.SimpleNamespace(hidden=2.0)
    return lambda: sum(vars(config).values()), lambda x: setattr(config, "hidden", x)


def a_getattr_method():
    class Config:
        def __getattr__(self, name):
            return self.__dict__["_" + name]

    config = Config()
    config._value = 2.0
    return lambda: config.value, lambda x: setattr(config, "_value", x)


def an_attrgetter_in_a_partial():
    config = types.SimpleNamespace(hidden=2.0)
    read = functools.partial(operator.attrgetter("hidden"), config)
    return read, lambda x: setattr(config, "hidden", x)


def a_cached_object():
    settings = functools.cache(lambda: {"value": 2.0})
    return lambda: settings()["value"], lambda x: settings().update(value=x)


def a_numpy_array():
    array = np.array([2.0], np.float32)
    return lambda: torch.from_numpy(array) * float(array.sum()) ** 0, array.fill


def the_environment():
    return lambda: float(os.getenv("FUSED_SCALE", "2")), lambda x: os.environ.update(
        FUSED_SCALE=str(x)
    )


def a_context_variable():
    variable = contextvars.ContextVar("scale")
    return lambda: variable.get(2.0), variable.set


def a_thread_local():
    local = threading.local()
    local.value = 2.0
    return lambda: local.value, lambda x: setattr(local, "value", x)


def a_replaced_tensor():
    holder = types.SimpleNamespace(value=torch.tensor(2.0))
    return lambda: holder.value, lambda x: setattr(holder, "value", torch.tensor(x))


def replaced_data():
    tensor = torch.tensor(2.0)
    return lambda: tensor, lambda x: setattr(tensor, "data", torch.tensor(x))


def a_tensors_attribute():
    tensor = torch.tensor(0.0)
    tensor.value = 2.0
    return lambda: tensor.value, lambda x: setattr(tensor, "value", x)


def a_learning_rate_that_the_step_reads():
    optimizer = optim.SGD([nn.Parameter(torch.zeros(1))], lr=2.0)
    return lambda: optimizer.param_groups[0]["lr"], lambda x: optimizer.param_groups[0].update(lr=x)


@pytest.mark.parametrize(
    "state",
    [
        *(a_global, a_closure, deep_attributes_and_items, a_list_item, a_property_over_a_slot),
        *(a_base_class_attribute, an_attribute_that_appears, a_replaced_method, a_default_argument),
        *(a_helper_in_another_module, a_module_imported_inside, vars_of_an_object),
        *(a_getattr_method, an_attrgetter_in_a_partial, a_cached_object, a_numpy_array),
        *(the_environment, a_context_variable, a_thread_local, a_replaced_tensor, replaced_data),
        *(a_tensors_attribute, a_learning_rate_that_the_step_reads),
    ],
)
@pytest.mark.filterwarnings("ignore:.*recorded anew")
def test_a_change_to_what_the_step_reads_takes_effect(state):
    read, change = state()
    fused = hotloop.fuse(lambda x: x * read())
    assert_same(fused(X), X * 2)
    assert_same(fused(X), X * 2)
    assert fused.recordings == 1
    for value in (3.0, 4.0, 5.0, 6.0):
        if value in (3.0, 6.0):
            heat(fused, X)
        change(value)
        assert_same(fused(X), X * value)
    assert fused.compilations <= 2


def test_what_the_step_does_not_read_may_change_freely():
    s = types.SimpleNamespace(scale=2.0, frames=0, log=[])
    fused = hotloop.fuse(lambda x: x * s.scale)
    for s.frames in range(3):
        s.log.append(fused(X))
        s.scale = float("2")
        setattr(s, f"extra{s.frames}", 1)
    assert fused.recordings == 1


def with_batch_norm():
    s = regression()
    s.model.insert(2, nn.BatchNorm1d(8, affine=False))
    s.step = lambda x, y: s.descend(s.error(x, y))
    return s


def reload(s):
    s.model.load_state_dict({key: x * 2 for key, x in s.model.state_dict().items()})
    saved = s.optimizer.state_dict()
    saved["state"] = {
        i: {key: x * 2 for key, x in one.items()} for i, one in saved["state"].items()
    }
    s.optimizer.load_state_dict(saved)


def add_a_layer(s):
    s.model.append(nn.Linear(1, 1))
    s.optimizer.add_param_group({"params": s.model[-1].parameters(), "lr": 0.1})


@pytest.mark.parametrize(
    "change",
    [
        lambda s: s.model.eval(),
        lambda s: s.model[0].requires_grad_(False),
        lambda s: s.model.__setitem__(1, nn.Tanh()),
        lambda s: setattr(s.model[2], "momentum", 0.9),
        lambda s: setattr(s.model[1], "forward", torch.sin),
        lambda s: s.model[0].register_forward_hook(lambda module, args, out: out * 2),
        lambda s: s.model[0].weight.register_hook(lambda grad: -grad),
        lambda s: s.optimizer.register_step_pre_hook(lambda *_: s.model[0].zero_grad()),
        lambda s: s.optimizer.param_groups[0].update(weight_decay=0.5),
        lambda s: s.optimizer.state.clear(),
        lambda s: setattr(s.model[0].weight, "data", s.model[0].weight.data.T.contiguous().T),
        lambda s: nn.utils.vector_to_parameters(torch.randn(49), s.model.parameters()),
        lambda s: s.model.share_memory(),
        reload,
        add_a_layer,
    ],
)
@pytest.mark.parametrize("is_hot", [False, True])
def test_a_change_to_the_model_between_calls_takes_effect(change, is_hot):
    twins = Twins(with_batch_norm)
    twins.run(X[:2], Y[:2])
    # In a small batch a unit may be always on. Its bias's gradient is then all rounding, which a
    # new Adam would scale up.
    batch = X.flatten(0, 1), Y.flatten(0, 1)
    if is_hot:
        heat(twins, *batch)
    twins.both(change)
    if is_hot:
        twins(*batch)
    twins.run(X[2:5], Y[2:5])


def test_grad_mode_and_global_hooks_are_guarded():
    layer = nn.Identity()
    fused = hotloop.fuse(lambda x: layer(x) * (2 if torch.is_grad_enabled() else 3))
    assert_same(fused(X), X * 2)
    with torch.no_grad():
        assert_same(fused(X), X * 3)
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: -out):
        assert_same(fused(X), X * -2)


def test_a_cached_draw_is_drawn_once():
    noise = functools.cache(lambda: torch.randn(3))
    assert_same(hotloop.fuse(lambda: noise() + 0).run(steps=3), noise().expand(3, 3))


def test_modes_that_the_step_sets_are_left_as_eager_would():
    def make():
        s = with_batch_norm()
        s.target = mlp(4, 8, 1)
        s.source = mlp(4, 8, 1)

        def step(x, y):
            s.model.train()
            s.model[0].requires_grad_(False)
            loss = s.descend(s.error(x, y))
            s.model.eval()
            s.source[0].weight.data.add_(loss)
            s.target.load_state_dict(s.source.state_dict())
            return loss, s.error(x, y)

        s.step = step
        return s

    Twins(make).exercise(X, Y)


def saved(s, loss):
    torch.save(loss, io.BytesIO())  # here


class Config:
    value = 2.0


def through_a_proxy(owner):
    proxy = weakref.proxy(owner)
    return lambda: proxy.value, functools.partial(setattr, owner, "value")


def on_an_atom(owner):
    owner.value_of = 2.0
    return lambda: owner.value_of, functools.partial(setattr, owner, "value_of")


def in_a_cache(size):
    source = [2.0]
    read = functools.lru_cache(size)(lambda: source[0])
    read()

    def change(x):
        source[0] = x
        read.cache_clear()
        read()

    return read, change


def imported(read):
    module = sys.modules["fused_corner"] = types.ModuleType("fused_corner")
    module.corner = 2.0
    return read, functools.partial(setattr, module, "corner")


@pytest.mark.parametrize(
    "state",
    [
        lambda: through_a_proxy(Config()),
        lambda: through_a_proxy(type("Settings", (Config,), {})),
        lambda: on_an_atom(type("Rate", (float,), {})(1)),
        lambda: on_an_atom(enum.Enum("Task", "walk").walk),
        lambda: in_a_cache(None),
        lambda: in_a_cache(4),
        lambda: imported(lambda: importlib.import_module("fused_corner").corner),
    ],
)
def test_a_change_to_hidden_state_takes_effect(state):
    read, change = state()
    fused = hotloop.fuse(lambda x: x * read())
    assert_same(fused(X), X * 2)
    for value in (3.0, 4.0, 5.0):
        if value != 4.0:
            heat(fused, X)
        change(value)
        assert_same(fused(X), X * value)


def test_a_full_cache_may_drop_items():
    rate = functools.lru_cache(1)(lambda name: len(name))
    fused = hotloop.fuse(lambda x, name: x * rate(name))
    for name in ("a", "bb", "a"):
        assert_same(fused(X, name), X * len(name))


def test_changes_are_noticed_after_many_calls_too():
    class Settings:
        __slots__ = ("shift",)

    settings, scales, layer = Settings(), {"x": 2.0}, torch.nn.Dropout(1.0).eval()
    settings.shift = 1.0
    fused = hotloop.fuse(lambda x: layer(x) * scales["x"] + settings.shift)
    changes = [
        (lambda: None, 7),
        (lambda: scales.update(x=4.0), 13),
        (lambda: setattr(settings, "shift", 5.0), 17),
        (layer.train, 5),
    ]
    for change, expected in changes:
        change()
        assert [fused(torch.tensor(3.0)).item() for _ in range(30)] == [expected] * 30


def test_the_variables_that_torch_reads_for_itself_are_not_guarded(monkeypatch):
    def step(x):
        torch.cuda._nvml_based_avail()  # as each optimiser's step does, in a build for CUDA
        return x * 2

    fused = hotloop.fuse(step)
    for value in "abc":
        monkeypatch.setenv("UNRELATED", value)
        assert_same(fused(X), X * 2)
    assert fused.recordings == 1
