"""Texts for the models with trained weights."""

import contextlib
import random
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

Prompt = str | list[dict[str, str]]

_CHARACTERS_A_TOKEN = 6  # More than enough. Both engines tokenise the whole file, so it should not be far longer.
_PASSAGE = (
    "The harbour town wakes early. By five the first boats are back, and their crews stack crates of herring on the "
    "quay while gulls argue overhead. The market opens at six, when the bakers bring their bread down the hill, and "
    "by eight the narrow streets are full of children on their way to school. In the afternoon the wind usually "
    "turns, the fog comes in from the sea, and the lighthouse keeper climbs his ninety steps to light the lamp."
)
_SUBJECTS = ("volcanoes", "the printing press", "how bees live", "the Silk Road", "jazz", "sleep", "tides", "chess")
_DRAWN, _WORDS = 2, range(85, 140)


def _tasks(passages: list[tuple[str, str, str]], subjects: list[str]) -> dict[str, list[Prompt]]:
    """Each passage comes with a word of it, and another to put in its place."""

    def again(passage: str, how: str) -> str:
        return f"Text: {passage}\n\nThe same text{how}: {' '.join(passage.split()[:2])}"

    return {
        "quoting": [again(passage, " again") for passage, _, _ in passages],
        "editing": [again(passage, f", with {new} in place of {old}") for passage, old, new in passages],
        "free prose": [[{"role": "user", "content": f"Tell me about {subject}."}] for subject in subjects],
    }


USUAL_TASKS = _tasks([(_PASSAGE, "herring", "sardines")], ["the history of the bicycle"])


def fresh_tasks(rng: random.Random) -> dict[str, list[Prompt]]:
    """On paragraphs drawn from Python's own manual."""
    paragraphs = {" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")}
    plain = sorted(part for part in paragraphs if len(part.split()) in _WORDS and re.fullmatch(r"[A-Z][^|=>*]+", part))
    passages = [
        (part, Counter(re.findall(r"\b[a-z]{6,}\b", part)).most_common(1)[0][0], "widget")
        for part in rng.sample(plain, _DRAWN)
    ]
    return _tasks(passages, rng.sample(_SUBJECTS, _DRAWN))


def prose(tokens: int) -> str:
    """At least that many."""
    return " ".join(" ".join(topics.values()).split())[: _CHARACTERS_A_TOKEN * tokens]


@contextlib.contextmanager
def prose_file(tokens: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "text.txt")
        path.write_text(prose(tokens), encoding="utf-8")
        yield path
