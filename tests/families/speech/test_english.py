"""Numbers, signs and abbreviations as words."""

from pathlib import Path

import pytest

from trainlib.families.speech.english import spell_out
from trainlib.families.speech.pronouncer import phrases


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
