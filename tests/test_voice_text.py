"""How the voice reads text: numbers, abbreviations, pauses and pronunciations."""

import pytest
from hypothesis import given, settings, strategies

from trainlib.core.errors import UserError
from trainlib.data.reading import sample_path
from trainlib.families.speech._english import spell_out
from trainlib.families.speech._phonemes import PHONEMES, Lexicon
from trainlib.families.speech._pronouncer import SILENCE, Pronouncer, phrases


@pytest.fixture(scope="module")
def english():
    return Pronouncer([SILENCE, *PHONEMES], Lexicon(sample_path("pronunciations/cmudict.txt.xz")))


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("1,204 and 3.05", "one thousand two hundred four and three point zero five"),
        ("-5°C, 007", "minus five degrees celsius, zero zero seven"),
        ("the 2nd and 101st", "the second and one hundred first"),
        ("1905, 2005, the 1990s", "nineteen oh five, two thousand five, the nineteen nineties"),
        ("Mar. 3, 1999", "March third nineteen ninety-nine"),
        ("5 May 2020", "the fifth of May twenty twenty"),
        ("2024-03-05", "March fifth twenty twenty-four"),
        ("25/12/2023", "December twenty-fifth twenty twenty-three"),
        ("at 9:05 a.m. or 10:00", "at nine oh five ay m or ten o'clock"),
        ("at 3 p.m. Then rest.", "at three p m. Then rest."),
        ("$4.50, $1, $0.99", "four dollars and fifty cents, one dollar, ninety-nine cents"),
        ("£1.01 or €3 million", "one pound and one penny or three million euros"),
        ("$5-10, pages 10-20", "five to ten dollars, pages ten to twenty"),
        ("¾ of 2 ft is 75%", "three quarters of two feet is seventy-five percent"),
        ("555-0123", "five five five zero one two three"),
        ("Dr. Lee vs. Mr. Wu, etc.", "doctor Lee versus mister Wu, et cetera."),
        ("St. Louis, on Main St. now", "saint Louis, on Main street now"),
        ("A café in the U.S.A. has plan A.", "A cafe in the u s ay has plan ay."),
    ],
)
def test_text_is_read_as_people_say_it(written, said):
    assert spell_out(written) == said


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
@given(strategies.text("019aAsSt.,:/-$%' \n½٣éя😀", max_size=12))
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
