"""Pauses, phonemes and the user's own pronunciations."""

import pytest
from hypothesis import given, settings, strategies

from trainlib.core.errors import UserError
from trainlib.data.files import sample_path
from trainlib.families.speech.pronouncer import PHONEMES, SILENCE, Lexicon, Pronouncer, phrases


@pytest.fixture(scope="module")
def english():
    return Pronouncer([SILENCE, *PHONEMES], Lexicon(sample_path("pronunciations/cmudict.txt.xz")))


def test_punctuation_pauses_and_a_line_break_does_not():
    found = phrases("“Well,” I’m\r\nhere — at last. Dr. Who?!\r\n\r\nYes", english=True)
    assert [(" ".join(words), pause) for words, pause in found] == [
        ("Well", 0.1),
        ("I'm here", 0.2),
        ("at last", 0.35),
        ("doctor Who", 0.6),
        ("Yes", 0.6),
    ]


def test_a_text_with_no_punctuation_is_cut_and_loses_no_word():
    words = [f"w{'a' * (n % 7)}" for n in range(1000)]
    found = [part for part, _ in phrases(" ".join(words), english=True)]
    assert [word for part in found for word in part] == words and max(map(len, found)) <= 30


@settings(max_examples=150, deadline=None)
@given(strategies.text("019aAsStIVXmB^.,:/-$¥%' \n½²٣éя😀", max_size=12))
def test_any_text_gives_tokens_of_the_model(english, text):
    for words, _ in phrases(text, english=True):
        assert english.tokens(words)[:, 0].max() <= len(PHONEMES)
        assert not any(c in "019" for c in "".join(words))


def test_words_outside_the_dictionary_are_pronounced(english):
    assert english.sounds("GPUs") == ["JH", "IY1", "P", "IY1", "Y", "UW1", "Z"]
    assert english.sounds("blorp")[:2] == ["B", "L"] and english.sounds("blorp's")[-1] == "S"
    assert english.sounds("HELLO") == english.sounds("hello")


def test_the_user_can_give_a_respelling_or_phonemes(english):
    assert english.taught("GIF = jiff").sounds("gif") == ["JH", "IH1", "F"]
    assert english.taught("read=R EH1 D").sounds("Read") == ["R", "EH1", "D"]
    for line in ("gif", "two words = x", "gif = JH QQ1 F", "gif = жиф"):
        with pytest.raises(UserError, match=r"no pronunciation|Cannot say"):
            english.taught(line)
