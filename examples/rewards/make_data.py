"""Write train.jsonl and heldout.jsonl: notes about a delivery, and the city that it goes to.

The held-out notes have other cities and other names.
"""

import json
import random
from pathlib import Path

CITIES = [
    "Lisbon",
    "Oslo",
    "Paris",
    "Berlin",
    "Madrid",
    "Rome",
    "Vienna",
    "Prague",
    "Dublin",
    "Athens",
    "Cairo",
    "Tokyo",
    "Seoul",
    "Delhi",
    "Sydney",
    "Toronto",
    "Boston",
    "Denver",
    "Lima",
    "Nairobi",
    "Warsaw",
    "Geneva",
    "Milan",
    "Munich",
    "Houston",
    "Seattle",
    "Bangkok",
    "Manila",
    "Helsinki",
    "Budapest",
    "Chicago",
    "Istanbul",
]
NAMES = ["Maria", "Ken", "Ann", "Tom", "Priya", "Omar", "Lena", "Hugo", "Mei", "Sam", "Ivan", "Rosa"]
THINGS = ["lamps", "boxes", "chairs", "books", "phones", "shirts"]
NOTES = (
    "{name} sent {count} {things} from {origin} to {city}.",
    "{name} in {origin} mailed {count} {things} to {city}.",
    "{count} {things} arrived in {city}, from {name} in {origin}.",
    "Ship {count} {things} to {city}, says {name} of the {origin} office.",
)


def records(count: int, cities: list[str], names: list[str], draw: random.Random) -> list[dict[str, str]]:
    rows = []
    for _ in range(count):
        origin, city = draw.sample(cities, 2)
        parts = {"name": draw.choice(names), "count": draw.randint(2, 9), "things": draw.choice(THINGS)}
        note = draw.choice(NOTES).format(origin=origin, city=city, **parts)
        rows.append({"prompt": f"{note}\nTo which city? Answer with one word.", "answer": city, "origin": origin})
    return rows


if __name__ == "__main__":
    draw = random.Random(0)
    splits = {"train": records(96, CITIES[:22], NAMES[:8], draw), "heldout": records(48, CITIES[22:], NAMES[8:], draw)}
    for split, rows in splits.items():
        text = "".join(json.dumps(row) + "\n" for row in rows)
        Path(__file__).with_name(f"{split}.jsonl").write_text(text, encoding="utf-8")
