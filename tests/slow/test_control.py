"""`infersan control` on servers of several ranks."""

import pytest

from lab.engines.parallel import PP, TP
from lab.scenarios import on_call


@pytest.mark.parametrize("layout", [TP, PP], ids=["tp", "pp"])
def test_every_rank_follows_a_switch(tmp_path, layout):
    on_call.close_an_incident(tmp_path, layout)
