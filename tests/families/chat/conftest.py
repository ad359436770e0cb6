from functools import partial

import pytest

from trainlib.families.chat import chat_format


@pytest.fixture
def impatient(monkeypatch):
    """Gives up on a template sooner."""
    sooner = partial(chat_format.limiting_templates, 0.5)
    monkeypatch.setattr(chat_format, "limiting_templates", sooner)
