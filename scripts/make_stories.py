"""Make data_samples/stories: questions by rule, and preferences labelled by rule."""

import json
import re
from pathlib import Path
from random import Random

import trainlib
from trainlib.recipes.tuning import DEFAULT_BASE

FOLDER = Path(__file__).resolve().parents[1] / "data_samples" / "stories"
# The test set has other names and other kinds of fact than the training set.
TRAIN = {
    "names": "Mia Tom Zoe Ben Ana Leo Sam Eva Max Amy Dan Kim Joe Ida Raj Lin Omar Nina Paul Rosa",
    "facts": {
        "{} is {} years old.": "How old is {}?",
        "{} has {} books.": "How many books does {} have?",
        "{} scored {} points.": "How many points did {} score?",
        "{} lives on floor {}.": "On which floor does {} live?",
        "{} walked {} miles.": "How far did {} walk?",
        "{} paid {} dollars.": "How much did {} pay?",
        "{} takes bus {}.": "Which bus does {} take?",
        "{} planted {} trees.": "How many trees did {} plant?",
    },
}
TEST = {
    "names": "Lucy Ivan Sara Hugo Tara Noah Ruth Finn Maya Carl",
    "facts": {
        "{} waited {} minutes.": "How long did {} wait?",
        "{} is in room {}.": "Which room is {} in?",
        "{} sold {} tickets.": "How many tickets did {} sell?",
        "{}'s bag weighs {} pounds.": "How heavy is {}'s bag?",
    },
}


def questions(kind: dict, count: int, seed: int) -> list[dict[str, str]]:
    random = Random(seed)
    rows = []
    for _ in range(count):
        fact, question = random.choice(list(kind["facts"].items()))
        names = random.sample(kind["names"].split(), 5)
        numbers = random.sample(range(11, 100), 5)
        asked = random.randrange(5)
        prompt = " ".join([*map(fact.format, names, numbers), question.format(names[asked])])
        rows.append({"prompt": prompt, "answer": str(numbers[asked])})
    return rows


def preferences(rows: list[dict[str, str]]) -> list[dict[str, str]]:
    """Every other pair rejects the base's own reply, if that is wrong. The rest swap a number."""
    model = trainlib.load(DEFAULT_BASE, "cpu")
    own = model.generate([row["prompt"] for row in rows[::2]], max_new_tokens=16, seed=0)
    random = Random(0)
    pairs = []
    for number, row in enumerate(rows):
        prompt, answer = row["prompt"], row["answer"]
        [fact] = (f"{part}." for part in prompt.split(". ") if answer in part)
        other = random.choice([found for found in re.findall(r"\d+", prompt) if found != answer])
        rejected = own[number // 2]
        if number % 2 or not rejected or re.findall(r"\d+", rejected)[-1:] == [answer]:
            rejected = fact.replace(answer, other)
        pairs.append({"prompt": prompt, "chosen": fact, "rejected": rejected})
    return pairs


def write(name: str, rows: list[dict[str, str]]) -> None:
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    (FOLDER / f"{name}.jsonl").write_text(lines, "utf-8")


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    write("questions", training := questions(TRAIN, 800, seed=0))
    write("test", test := questions(TEST, 200, seed=1))
    write("preferences", preferences(training[:400]))
    write("test_preferences", preferences(test[:100]))
