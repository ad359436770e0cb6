"""A trained tokenizer loses no text."""

from hypothesis import given, settings, strategies as st

from trainlib.data.tokenizers import encode, train_tokenizer

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
TOKENIZER = train_tokenizer(["to be, or not to be"], 300)


@seeded
@given(st.lists(st.text() | st.sampled_from(["<|end|>", " ", "\n", " ."])).map("".join))
def test_any_text_round_trips(text):
    [ids] = encode(TOKENIZER, [text])
    assert TOKENIZER.decode(ids) == text and TOKENIZER.eos_token_id not in ids
