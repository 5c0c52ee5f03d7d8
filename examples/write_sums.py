"""Writes questions with their answers as JSON Lines: python write_sums.py FILE"""

import json
import random
import sys

pairs = [(a, b) for a in range(10, 50) for b in range(10, 50)]
with open(sys.argv[1], "w") as file:
    for a, b in random.Random(0).sample(pairs, 300):
        example = {"question": f"What is {a} plus {b}?", "answer": f"Sum: {a + b}. Ask me another!"}
        print(json.dumps(example), file=file)
