"""Writes the recipes' local data. With `spoiled`, one late row of each file cannot be trained."""

import json
import math
import wave
from array import array

ROWS, SPOILED_ROW = 400, 317
TOPICS = ["rivers", "glass", "bread", "comets", "chess", "moss", "tides", "copper"]


def chats(spoiled):
    for number in range(ROWS):
        topic = TOPICS[number % len(TOPICS)]
        question, answer = f"Tell me fact {number} about {topic}.", f"It is about {topic}. "
        repeats = 250 if spoiled and number == SPOILED_ROW else 1 + number % 4
        yield {"instruction": question, "input": "", "output": answer * repeats}


def conversations(spoiled):
    for row in chats(spoiled=False):
        turns = ("user", row["instruction"]), ("assistant", row["output"])
        yield {"messages": [{"role": role, "content": content} for role, content in turns]}


def pairs(spoiled):
    for number in range(ROWS):
        first, second = TOPICS[number % 8], TOPICS[number // 8 % 8]
        score = None if spoiled and number == SPOILED_ROW else float(first == second)
        yield {"sentence1": f"A note on {first}.", "sentence2": f"On {second}.", "score": score}


def reviews(spoiled):
    for number in range(ROWS):
        label = 2 if spoiled and number == SPOILED_ROW else number % 2
        yield {"text": f"A {['dull', 'fine'][number % 2]} film, part {number}.", "label": label}


def speech(spoiled):
    for number in range(ROWS // 4):
        repeats = 300 if spoiled and number == SPOILED_ROW // 4 else 1
        yield {"audio": "data/tone.wav", "sentence": f"This is tone {number}. " * repeats}


def write(folder, spoiled):
    for make in (chats, conversations, pairs, reviews, speech):
        (folder / make.__name__).mkdir(parents=True)
        lines = (f"{json.dumps(row)}\n" for row in make(spoiled))
        (folder / make.__name__ / "train.jsonl").write_text("".join(lines))
    (folder / "dataset_info.json").write_text('{"chats": {"file_name": "chats/train.jsonl"}}')
    with wave.open(str(folder / "tone.wav"), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(array("h", (int(9000 * math.sin(n / 9)) for n in range(16_000))))
