"""Texts for the models with trained weights."""

import contextlib
import random
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

type Prompt = str | list[dict[str, str]]

_CHARACTERS_A_TOKEN = 6  # More than enough. Both engines tokenise the whole file, so it should not be far longer.
_PASSAGE = (
    "The harbour town wakes early. By five the first boats are back, and their crews stack crates of herring on the "
    "quay while gulls argue overhead. The market opens at six, when the bakers bring their bread down the hill, and "
    "by eight the narrow streets are full of children on their way to school. In the afternoon the wind usually "
    "turns, the fog comes in from the sea, and the lighthouse keeper climbs his ninety steps to light the lamp."
)
_STORY = (
    "Anna keeps the bookshop at the end of the lane. Every morning Anna unlocks the door, sweeps the step and sets a "
    "table of old maps in the window. The neighbours say that Anna has read every book on her shelves, and they bring "
    "her their questions before they try the library. On Fridays Anna closes early and walks along the river to the "
    "school, where she reads aloud to the youngest class until their parents come to take them home for supper. Then "
    "Anna goes back to the shop, counts the day's takings and feeds the cat."
)
_SUBJECTS = ("volcanoes", "the printing press", "how bees live", "the Silk Road", "jazz", "sleep", "tides", "chess")
_DRAWN, _EDITS, _WORDS, _WORDS_LEFT = 2, 4, range(85, 160), 70


def _quoting(passage: str) -> str:
    return f"Text: {passage}\n\nThe same text again: {' '.join(passage.split()[:2])}"


def _editing(passage: str, old: str, new: str) -> str:
    """The answer is begun, up to the second change. Otherwise SmolLM2 only quotes, or wanders off."""
    begun = "".join(part + new for part in re.split(rf"\b{old}\b", passage)[:2])
    return f"Text: {passage}\n\nThe same text, with {new} in place of {old}: {begun}"


def _asking(subject: str) -> Prompt:
    return [{"role": "user", "content": f"Tell me about {subject}."}]


USUAL_TASKS = {
    "quoting": [_quoting(_PASSAGE)],
    "editing": [_editing(_STORY, "Anna", "Maria")],
    "free prose": [_asking("the history of the bicycle")],
}


def fresh_tasks(rng: random.Random) -> dict[str, list[Prompt]]:
    """On paragraphs drawn from Python's own manual. An edit replaces a word that comes early and often."""
    paragraphs = {" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")}
    plain = sorted(part for part in paragraphs if len(part.split()) in _WORDS and re.fullmatch(r"[A-Z][^|=>*]+", part))
    edits = [
        (part, word)
        for part in plain
        for word, count in Counter(re.findall(r"\b[a-z]{5,}\b", part)).most_common(1)
        if count >= _EDITS and len(part.split(word, 2)[-1].split()) >= _WORDS_LEFT
    ]
    return {
        "quoting": [_quoting(part) for part in rng.sample(plain, _DRAWN)],
        "editing": [_editing(part, word, "widget") for part, word in rng.sample(edits, _DRAWN)],
        "free prose": [_asking(subject) for subject in rng.sample(_SUBJECTS, _DRAWN)],
    }


def prose(tokens: int) -> str:
    """At least that many."""
    return " ".join(" ".join(topics.values()).split())[: _CHARACTERS_A_TOKEN * tokens]


@contextlib.contextmanager
def prose_file(tokens: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "text.txt")
        path.write_text(prose(tokens), encoding="utf-8")
        yield path
