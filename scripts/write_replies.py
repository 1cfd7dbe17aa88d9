#!/usr/bin/env python
"""Writes a model's greedy replies to short questions, as chats for `measure.py --texts`.

python scripts/write_replies.py MODEL dolly.jsonl > replies.jsonl
"""

import argparse
import json
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

QUESTIONS, LONGEST_QUESTION, REPLY_TOKENS = 48, 120, 160


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("chats", type=Path, help="JSON Lines, with `messages` in each row")
    given = parser.parse_args()
    chats = [json.loads(line)["messages"] for line in given.chats.read_bytes().splitlines()]
    asked = [message for chat in chats for message in chat[:2] if message["role"] == "user"]
    questions = [[each] for each in asked if len(each["content"]) < LONGEST_QUESTION][:QUESTIONS]

    tokenizer = AutoTokenizer.from_pretrained(given.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype="bfloat16")
    inputs = tokenizer.apply_chat_template(
        questions, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    written = model.generate(**inputs, max_new_tokens=REPLY_TOKENS, do_sample=False)
    replies = written[:, inputs["input_ids"].shape[1] :]
    for question, reply in zip(questions, replies, strict=True):
        content = tokenizer.decode(reply, skip_special_tokens=True)
        print(json.dumps({"messages": [*question, {"role": "assistant", "content": content}]}))


if __name__ == "__main__":
    main()
