"""A fused step is never silently wrong: it gives eager's result, or names the line at fault."""

import collections
import contextvars
import functools
import io
import itertools
import logging
import operator
import os
import random
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

import hotloop
from support.fusing import Twins, assert_same, batches, mlp, refused, regression, state_of

pytestmark = pytest.mark.host_independent
X, Y = batches(8)
SCALE = 2.0
COUNT = 0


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
def test_a_change_to_what_the_step_reads_takes_effect(state):
    read, change = state()
    fused = hotloop.fuse(lambda x: x * read())
    assert_same(fused(X), X * 2)
    assert_same(fused(X), X * 2)
    assert fused.recordings == 1
    for value in (3.0, 4.0, 5.0, 6.0):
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
def test_a_change_to_the_model_between_calls_takes_effect(change):
    twins = Twins(with_batch_norm)
    twins.run(X[:2], Y[:2])
    twins.both(change)
    twins.run(X[2:5], Y[2:5])


def test_grad_mode_and_global_hooks_are_guarded():
    layer = nn.Identity()
    fused = hotloop.fuse(lambda x: layer(x) * (2 if torch.is_grad_enabled() else 3))
    assert_same(fused(X), X * 2)
    with torch.no_grad():
        assert_same(fused(X), X * 3)
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: -out):
        assert_same(fused(X), X * -2)


def test_tensors_assembled_from_values_are_no_constants():
    def make():
        s = regression()
        s.model[2].bias.register_hook(lambda grad: torch.tensor([grad.item() * 2]))

        def step(x, y):
            loss = s.descend(s.error(x, y))
            return torch.tensor([[loss, 1], [loss.item(), x[0, 0]]]), x.new_tensor(loss.item())

        s.step = step
        return s

    Twins(make).exercise(X, Y)


def test_a_number_whose_type_is_tested_keeps_it():
    fused = hotloop.fuse(lambda x, scale: x * scale if type(scale) is float else x)
    for scale in (2.0, 3.0, 4.0, 5.0):
        assert_same(fused(X, scale), X * scale)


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


# Each of these runs after a step has been taken, which must then be undone.
def branch(s, loss):
    if loss > 1:  # here
        s.optimizer.step()


def branch_on_item(s, loss):
    value = loss.item()
    return min(value, 1.0)  # here


def branch_on_float(s, loss):
    value = float(loss)
    return 1 if value > 1 else 0  # here


def caught_branch(s, loss):
    try:
        return loss if loss > 1 else -loss  # here
    except Exception:
        return loss


def item_to_numpy(s, loss):
    return np.mean([loss.item()])  # here


def detour(s, loss):
    return torch.from_numpy(loss.numpy() + np.ones(1))  # here


def detour_in_a_hook(s, loss):
    out = s.model(X[0])
    out.register_hook(lambda grad: torch.tensor(grad.tolist()))  # here
    out.sum().backward()


def indexed_by_a_list_of_tensors(s, loss):
    return X[:, [loss.long() * 0]]  # here


def split_at_a_tensor(s, loss):
    return X.tensor_split(loss.long().view(1))  # here


def old_constructor(s, loss):
    return torch.FloatTensor([loss])  # here


def saved(s, loss):
    torch.save(loss, io.BytesIO())  # here


def counter(s, loss):
    weight = s.count + 1
    s.count += 1  # here
    return loss * weight


def global_counter(s, loss):
    global COUNT
    COUNT += 1  # here


def appended(s, loss):
    s.log.append(loss)  # here


def summed_in_a_dict(s, loss):
    s.totals["steps"] += 1  # here


def array_changed(s, loss):
    s.array[0] += 1  # here


def printed(s, loss):
    print("done")  # here


def formatted(s, loss):
    return f"{loss:.3f}"  # here


def logged(s, loss):
    logging.getLogger("fused").error("done")  # here


def clock(s, loss):
    return loss * time.time()  # here


def python_random(s, loss):
    return loss * random.uniform(0, 1)  # here


def numpy_random(s, loss):
    return loss * np.random.rand()  # here


def numpy_generator(s, loss):
    return loss * s.rng.normal()  # here


def new_numpy_generator(s, loss):
    return loss * np.random.default_rng().normal()  # here


def seeded(s, loss):
    torch.manual_seed(0)  # here


def next_batch(s, loss):
    return next(s.loader)  # here


def looped_iterator(s, loss):
    for index in s.indices:  # here
        return loss * index
    return None


def scheduled(s, loss):
    s.scheduler.step()  # here


def masked(s, loss):
    return X[loss * X > 0]  # here


def unknown_operation(s, loss):
    return torch.linalg.eigvals(X[0, :4] * loss)  # here


def half(s, loss):
    return loss.half()  # here


def autocast(s, loss):
    with torch.autocast("cpu"):
        return s.model(X[0])  # here


def growing(s, loss):
    s.seen = torch.cat([s.seen, loss.view(1)])  # here


def new_parameter(s, loss):
    s.model.extra = nn.Parameter(loss * 2)  # here


def two_names_for_one_tensor(s, loss):
    s.seen.add_(1)
    s.seen = s.other_name = loss.view(1) * 2  # here


def old_history(s, loss):
    (s.derived * 2).sum().backward()  # here


def hook_added(s, loss):
    s.model[0].weight.register_hook(torch.neg)  # here


def unknown_optimiser(s, loss):
    s.other.step(lambda: loss)  # here


def out_of_range(s, loss):
    return X[torch.tensor([8])]  # here


def own_mistake(s, loss):
    return s.misspelt  # here


@pytest.mark.parametrize(
    ("hazard", "rewrite"),
    [
        *((x, "torch.where") for x in (branch, branch_on_item, branch_on_float, caught_branch)),
        *((x, "return it") for x in (item_to_numpy, indexed_by_a_list_of_tensors)),
        *((x, "return it") for x in (split_at_a_tensor, old_constructor)),
        (saved, "outside the fused"),
        *((x, "Keep to torch") for x in (detour, detour_in_a_hook)),
        *((x, "keep it in a tensor") for x in (counter, global_counter, summed_in_a_dict)),
        (appended, r"`s.log`.*Return the value"),
        (array_changed, "Make it a tensor"),
        *((x, "outside the fused") for x in (printed, formatted, logged, clock, seeded)),
        *((x, "Draw with torch") for x in (python_random, numpy_random, numpy_generator)),
        (new_numpy_generator, "Draw with torch"),
        *((x, "pass it as an argument") for x in (next_batch, looped_iterator)),
        (scheduled, r"scheduler.step\(\) between calls"),
        (masked, "shape"),
        (unknown_operation, "eig|complex"),
        *((x, "float32") for x in (half, autocast)),
        (growing, "fixed size"),
        (new_parameter, "Update it in place"),
        (two_names_for_one_tensor, "clone"),
        (old_history, "detach"),
        (hook_added, "Register it once"),
        (unknown_optimiser, "LBFGS, use one of SGD"),
        (out_of_range, "out of bounds"),
        (own_mistake, "AttributeError"),
    ],
)
def test_what_cannot_be_repeated_is_refused_and_nothing_changes(hazard, rewrite, capsys):
    s = with_batch_norm()
    s.count, s.log, s.totals, s.array = 0, [], collections.Counter(), np.zeros(2)
    s.rng, s.loader, s.indices = np.random.default_rng(0), (x for x in X), itertools.count()
    s.seen, s.derived = torch.zeros(1), s.model[0].bias.exp()
    s.scheduler = optim.lr_scheduler.ExponentialLR(s.optimizer, 0.5)
    s.other = optim.LBFGS(s.model.parameters())
    draws = random.getstate(), np.random.get_state()[1:3], s.rng.bit_generator.state

    def step(x, y):
        return hazard(s, s.step(F.dropout(x), y))

    refused(step, s, X[0], Y[0], match=rewrite)
    after = random.getstate(), np.random.get_state()[1:3], s.rng.bit_generator.state
    np.testing.assert_equal(after, draws)
    assert (COUNT, s.array[0], capsys.readouterr().out) == (0, 0, "")
    assert_same(next(s.loader), X[0])
    assert sys.getprofile() is None
    assert type(getattr) is types.BuiltinFunctionType


@pytest.mark.parametrize("bad", [float("nan"), -1.0])
def test_validation_and_assertions_run_on_every_step(bad):
    s = regression()

    @hotloop.fuse
    def step(x, y, scale):
        loss = s.descend(s.error(x, y))
        if not torch.isfinite(scale).all():  # here
            raise FloatingPointError
        return torch.distributions.Normal(loss, scale).entropy()  # here

    step.run(X[:2], Y[:2], torch.ones(2))
    message = "scale of Normal" if bad < 0 else "assertion"
    error = refused(step, s, X[0], Y[0], torch.tensor(bad), match=message)
    assert isinstance(error, ValueError)


@pytest.mark.parametrize(
    "use",
    [
        lambda table, ids: table[ids],  # here
        lambda table, ids: table.index_add_(0, ids, torch.ones(2)),  # here
        lambda table, ids: table.gather(0, ids),  # here
        lambda table, ids: F.one_hot(ids, 3),  # here
        lambda table, ids: F.cross_entropy(table.expand(2, 3), ids),  # here
    ],
)
def test_an_index_out_of_range_is_an_error(use):
    s = types.SimpleNamespace(table=torch.zeros(3))
    fused = hotloop.fuse(lambda ids: use(s.table, ids))
    fused(torch.tensor([0, 2]))
    refused(fused, s, torch.tensor([0, 3]), match="range|bounds")


def test_arguments_that_are_changed_or_shared_are_refused():
    s = types.SimpleNamespace(total=torch.zeros(3), log=[])

    def collect(x, log):  # here
        log.append(x)

    refused(collect, s, X, s.log, match="as an argument")
    for step, args in [
        (lambda x: s.total.add_(1) + x, [s.total]),
        (lambda x, y: x.add_(1) + y, [s.total, s.total]),
    ]:
        before = state_of(s)
        with pytest.raises(hotloop.InputError, match="clone"):
            hotloop.fuse(step)(*args)
        assert_same(state_of(s), before)


def test_memory_shared_with_numpy_is_not_changed_behind_its_back():
    s = types.SimpleNamespace(total=torch.zeros(3))
    view = s.total.numpy()

    def step():
        return s.total.add_(1) * view[0]  # here

    refused(step, s, match="`view`.*Make it a tensor")


def test_recording_on_every_call_warns():
    values = [0.0]
    fused = hotloop.fuse(lambda x: x * sum(values))
    with pytest.warns(RuntimeWarning, match="recorded anew"):
        for _ in range(20):
            values.append(1.0)
            fused(X)
