"""Run under torchrun by test_recipes.py: several commands, to pay for starting ranks only once."""

import json
import sys

from trainlib.commands.main import main

if __name__ == "__main__":
    sys.exit(max(main(words) for words in json.loads(sys.argv[1])))
