"""The drop-in's actions, against those of its torch policy."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from support.sb3_models import build, replace_tensors

pytestmark = pytest.mark.host_independent


@pytest.mark.parametrize("shape", [(2, 2), (1, 2, 2), (5, 2, 2)])
def test_predict_equals_the_torch_policy(shape):
    model, obs = build(), np.random.default_rng(0).normal(size=shape)
    for _ in range(2):
        action, state = model.predict(obs, deterministic=True)
        expected, _ = model.policy.predict(obs, deterministic=True)
        torch.testing.assert_close(action, expected)
        assert state is None
        replace_tensors(model)


def test_sampled_actions_have_the_torch_policys_distribution():
    model, obs = build(), np.ones((4000, 2, 2), np.float32)
    found, expected = model.predict(obs)[0], model.policy.predict(obs)[0]
    quantiles = functools.partial(np.quantile, q=[0.1, 0.5, 0.9], axis=0)
    np.testing.assert_allclose(quantiles(found), quantiles(expected), atol=0.15)
    assert not np.array_equal(found, model.predict(obs)[0])


def test_threads_get_their_own_predictions():
    model, obs = build(), np.random.default_rng(0).normal(size=(400, 2, 2))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda one: model.predict(one, deterministic=True)[0], obs))
    torch.testing.assert_close(np.array(found), model.policy.predict(obs, deterministic=True)[0])
