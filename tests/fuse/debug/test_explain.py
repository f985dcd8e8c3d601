"""What `explain` reports."""

import pytest

import hotloop
from support.fusing import batches, regression

pytestmark = pytest.mark.host_independent
X, Y = batches(8)


def test_explain_tells_what_is_guarded_and_why_it_was_recorded_again():
    s = regression()
    s.gamma = 0.9
    fused = hotloop.fuse(lambda x, y: s.descend(s.gamma * s.error(x, y)))
    assert "not been recorded" in fused.explain()
    fused.run(X, Y)
    s.gamma = 0.8
    fused(X[0], Y[0])
    fused(X[0, :3], Y[0, :3])
    text = " ".join(fused.explain().split())
    assert "s.gamma changed from 0.9 to 0.8: same program" in text
    assert "new form, shape or dtype: compiled" in text
    for part in ("addmm ×2", "Adam on 4 parameters", "model.0.weight", "s.gamma = 0.8"):
        assert part in text


def test_explain_names_the_line_that_uses_a_number():
    fused = hotloop.fuse(lambda x, c: x * round(float(f"{c:.1f}")))
    for c in (1.0, 2.0, 3.0, 4.0):
        fused(X[0], c)
    assert "round(float(" in fused.explain().splitlines()[-1]
