"""A text encoder's chat template is a program too."""

import pytest

from trainlib.core.errors import UserError
from trainlib.data.tokenizers import train_tokenizer
from trainlib.families.flow.text_encoder import caption_tokens


def test_a_template_that_loops_is_refused():
    tokenizer = train_tokenizer([""], 259)
    tokenizer.chat_template = "{% for a in range(99999) %}" * 2 + "{% endfor %}" * 2
    with pytest.raises(UserError, match="chat template is still running"):
        caption_tokens(tokenizer, "a cat", 16)
