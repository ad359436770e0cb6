"""How the voice reads text: numbers, abbreviations, pauses and pronunciations."""

import ast
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies

from trainlib.core.errors import UserError
from trainlib.data.files import sample_path
from trainlib.families.speech._english import spell_out
from trainlib.families.speech._phonemes import PHONEMES, Lexicon
from trainlib.families.speech._pronouncer import SILENCE, Pronouncer, phrases
from trainlib.families.speech._voice_script import script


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


READINGS = """
Henry VIII = Henry the eighth
Elizabeth II's reign = Elizabeth the second's reign
Pope John Paul II = Pope John Paul the second
Charles I was tried = Charles the first was tried
World War I began = World War one began
chapter IV of Rocky III = chapter four of Rocky three
¥500 = five hundred yen
₹1,00,000 = one hundred thousand rupees
20 EUR or 50¢ = twenty euros or fifty cents
US$5 = five u s dollars
$1.5B = one point five billion dollars
$2T or €3 Million = two trillion dollars or three million euros
1.5M or 5m records = one point five million or five million records
a $5 bill = a five dollar bill
two $5 bills = two five dollar bills
the $1.5 million grant = the one point five million dollar grant
a 6 ft fence = a six foot fence
25.12.2020 = December twenty fifth twenty twenty
03.04.2020 = April third twenty twenty
25-12-2020 = December twenty fifth twenty twenty
2020/12/25 = December twenty fifth twenty twenty
25-Dec-2020 = the twenty fifth of December twenty twenty
9am-5pm = nine ay m to five p m
9 a.m. - 5 p.m. daily = nine ay m to five p m daily
Mon-Fri or May 3-5 = Monday to Friday or May third to fifth
5%-10% = five percent to ten percent
$1,000-2,000 = one thousand to two thousand dollars
500-1000 = five hundred to one thousand
the 1,000th = the one thousandth
1/100th = one hundredth
60 W = sixty watts
1 W at 2.4 GHz = one watt at two point four gigahertz
5 m² or 30 m/s = five square meters or thirty meters per second
1/2 tsp = one half teaspoon
1h 30m = one hour thirty minutes
Capt. Smith = captain Smith
Lt. Col. Smith = lieutenant colonel Smith
see Fig. 3 on p. 5 = see figure three on page five
Elm Dr. is closed = Elm drive is closed
60 W 42nd St. is shut = sixty west forty second street is shut
Visit St. Louis = Visit saint Louis
"""
LOOK_ALIKES = """
I told Henry I was late = I told Henry I was late
the part I like = the part I like
Malcolm X had an IV in DC = Malcolm X had an IV in DC
John V. Smith = John v Smith
the $5 you owe = the five dollars you owe
the $5 million raised = the five million dollars raised
The boy ran 5 km uphill = The boy ran five kilometers uphill
version 1.2.2020 = version one point two point two zero two zero
Jan read the Sun 5 times = Jan read the Sun five times
1 in 5 took seat 12B = one in five took seat twelve B
5 V-necks = five V necks
Gen Z = Gen Z
On 5 May Dr. Lee came = On the fifth of May doctor Lee came
The Dr. is in = The doctor is in
Ask Dr. Who = Ask doctor Who
"""


@pytest.mark.parametrize("line", (READINGS.strip() + LOOK_ALIKES).splitlines())
def test_neighbours_decide_a_reading_and_bring_no_pause(line):
    written, said = line.split(" = ")
    assert [" ".join(words) for words, _ in phrases(written, english=True)] == [said]


def test_most_hard_sentences_are_read_rightly():
    """They were written after the rules, and are model-labelled."""
    lines = Path(__file__).with_name("hard_sentences.tsv").read_text("utf-8").splitlines()
    pairs = [line.split("\t") for line in lines]
    assert sum(phrases(written, True) == phrases(said, True) for written, said in pairs) >= 62


def test_the_modules_of_the_exported_script_share_no_name():
    body = ast.parse(script()).body
    names = Counter(node.name for node in body if hasattr(node, "name"))
    targets = (node.targets[0] for node in body if isinstance(node, ast.Assign))
    names.update(target.id for target in targets if isinstance(target, ast.Name))
    assert [name for name, count in names.items() if count > 1] == []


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
