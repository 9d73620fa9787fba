"""From a recipe or a user's rule to the type of each weight."""

import difflib
import fnmatch
from collections.abc import Callable, Collection, Mapping, Sequence

from realizar_jax.errors import InputError
from realizar_jax.loading import families
from realizar_jax.loading.layout import Place, find_places
from realizar_jax.model.config import Config
from realizar_jax.weights.formats import FORMATS
from realizar_jax.weights.recipes import fitting_type, is_quantizable, recipe_types

type Recipe = str | Mapping[str, str | None] | Callable[[str, tuple[int, ...]], str | None] | Sequence[Recipe]


def gguf_places(config: Config) -> dict[str, Place]:
    """llama.cpp's recipes speak of a GGUF's tensors, and so give the weights that share one the same type."""
    return {name: place for place in find_places(families.get(config.family).gguf, config) for name in place.weights}


def named_types(config: Config, recipe: str, *, pure: bool = False) -> dict[str, str]:
    places = gguf_places(config)
    types = recipe_types(
        recipe,
        {place.name(): place.shape for place in places.values()},
        layers=config.layers,
        heads=config.heads,
        kv_heads=config.kv_heads,
        experts=config.experts,
        architecture=families.get(config.family).architecture,
        pure=pure,
    )
    return {name: types[place.name()] for name, place in places.items()}


def chosen_types(config: Config, recipe: Recipe) -> dict[str, str | None]:
    """The weights that the recipe speaks of. None keeps one as it is."""
    if isinstance(recipe, str):
        return dict(named_types(config, recipe))
    if isinstance(recipe, Sequence):
        return {name: kind for each in reversed(recipe) for name, kind in chosen_types(config, each).items()}
    places = gguf_places(config)
    shapes = {name: place.weights[name] for name, place in places.items() if is_quantizable(place.name(), place.shape)}
    if isinstance(recipe, Mapping):
        choices = {name: recipe[pattern] for pattern in reversed(list(recipe)) for name in matching(pattern, shapes)}
    elif callable(recipe) and not isinstance(recipe, type):
        choices = {name: choice for name, shape in shapes.items() if (choice := recipe(name, shape)) is not None}
    else:
        raise InputError(f"a recipe is a name, a mapping from patterns to types, or a function, not {recipe!r}")

    for choice in choices.values():
        if not isinstance(choice, str | None):
            raise InputError(f"a rule must give the name of a type or a recipe, or None, not {choice!r}")
    mixtures = {choice: named_types(config, choice) for choice in set(choices.values()) if choice is not None}

    def type_of(name: str, choice: str) -> str:
        return fitting_type(choice.upper(), shapes[name][-1]) if choice.upper() in FORMATS else mixtures[choice][name]

    return {name: choice and type_of(name, choice) for name, choice in choices.items()}


def matching(pattern: str, names: Collection[str], kind: str = "whose type can change") -> list[str]:
    """A pattern that matches nothing is most likely misspelt."""
    if not isinstance(pattern, str):
        raise InputError(f"a pattern of weight names is a string, not {pattern!r}")
    if found := [name for name in names if fnmatch.fnmatchcase(name, pattern)]:
        return found
    hint = "".join(f"; did you mean {near!r}?" for near in difflib.get_close_matches(pattern, names, 1))
    hint = hint or f"; the names are like {max(names, key=len, default='embedding')!r}, whatever the file's format"
    raise InputError(f"{pattern!r} matches no matrix {kind}{hint}")
