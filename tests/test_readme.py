import re
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

pytestmark = pytest.mark.host_independent


def test_first_example_trains():
    code = re.search(r"```python\n(.*?)```", PAGES[0].read_text(), re.S)[1]
    names = {}
    exec(code, names)
    assert names["agent"].updates == 1000
    assert np.isfinite(names["metrics"]["critic_loss"]).all()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
