"""The options that `run` and `chat` share, and what they load."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import realizar_jax as rj
from realizar_jax.cli import options

_FILTERS = ("top_k", "top_p", "min_p", "typical_p")
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")


@dataclass(frozen=True, kw_only=True)
class Answering:
    system: Annotated[str | None, Option(help="A system message.")] = None
    max_new_tokens: Annotated[int, Option(min=1, help="The most tokens in an answer.")] = 512
    temperature: Annotated[float | None, Option(help="0 is greedy, the default; with a filter it is 1.")] = None
    top_k: Annotated[int, Option(help="Draw among this many tokens. 0 is all.")] = 0
    top_p: Annotated[float, Option(help="Draw among the fewest tokens that hold this share of the probability.")] = 1.0
    min_p: Annotated[float, Option(help="Draw among the tokens at least this many times as likely as the best.")] = 0.0
    typical_p: Annotated[float, Option(help="Draw among the most typical tokens, up to this share.")] = 1.0
    repetition_penalty: Annotated[float, Option(help="Above 1, makes earlier tokens less likely.")] = 1.0
    frequency_penalty: Annotated[float, Option(help="Lowers a token's logit each time that it is written.")] = 0.0
    presence_penalty: Annotated[float, Option(help="Lowers a token's logit once it has been written.")] = 0.0
    seed: Annotated[int | None, Option(help="Repeats a draw. By default, one is chosen and reported.")] = None
    stop: Annotated[list[str] | None, Option(help="End the answer before this text. May be repeated.")] = None
    json_schema: Annotated[Path | None, Option(metavar="FILE", help="Hold the answer to this JSON schema.")] = None
    regex: Annotated[str | None, Option(help="Hold the answer to this regular expression.")] = None
    grammar: Annotated[Path | None, Option(metavar="FILE", help="Hold the answer to this Lark or GBNF grammar.")] = None
    draft: Annotated[str | None, Option(metavar="MODEL", help="Guess ahead with a smaller model, or by `lookup`.")] = (
        None
    )
    cache_dtype: options.CacheDtype = None
    precision: options.Precision = "fast"
    kernels: options.Kernels = "auto"
    device: options.Device = None
    mesh: options.Mesh = None
    memory_budget: options.MemoryBudget = None
    room_for: Annotated[
        int | None, Option(min=1, help="The tokens that a budget leaves room for. By default, 2,048.")
    ] = None
    override: options.Override = None

    @property
    def opening(self) -> list[dict[str, str]]:
        return [] if self.system is None else [{"role": "system", "content": self.system}]

    def load(self, source: str, tokenizer: rj.Tokenizer) -> Callable[..., rj.Stream]:
        """`stream` with the model and these options in place."""
        chosen: dict[str, Any] = {
            name: getattr(self, name) for name in ("max_new_tokens", "seed", "regex", "cache_dtype")
        }
        chosen |= {"sampler": self._sampler(), "stop": self.stop or ()}
        chosen |= {"json_schema": _read(self.json_schema), "grammar": _read(self.grammar)}
        where = options.parse_placement(self.device, self.mesh, self.memory_budget)
        where["room_for"] = self.room_for and (1, self.room_for)
        load: Any = functools.partial(rj.load, precision=self.precision, kernels=self.kernels, **where)
        model = load(source, overrides=options.parse_overrides(self.override))
        draft = self.draft if self.draft in (None, "lookup") else load(str(self.draft))
        return functools.partial(rj.stream, model, tokenizer, draft=draft, **chosen)

    def _sampler(self) -> rj.Sampler | None:
        changed = {
            name: value for name in _FILTERS + _PENALTIES if (value := getattr(self, name)) != getattr(Answering, name)
        }
        if not (self.temperature or changed):
            return None
        usual = 0.0 if changed.keys().isdisjoint(_FILTERS) else 1.0
        return rj.Sampler(temperature=usual if self.temperature is None else self.temperature, **changed)


def with_answering(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer each field of `Answering` as an option, in the place of the command's parameter `answering`."""
    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "answering"]

    def expanded(**given: Any) -> None:
        answering = Answering(**{field.name: given.pop(field.name) for field in dataclasses.fields(Answering)})
        command(**given, answering=answering)

    functools.update_wrapper(expanded, command, assigned=("__name__", "__doc__"))
    vars(expanded)["__signature__"] = inspect.Signature([*own, *inspect.signature(Answering).parameters.values()])
    return expanded


def _read(path: Path | None) -> str | None:
    try:
        return None if path is None else path.expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise rj.FileError(f"the file {path} cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise rj.FileError(f"{path} is not UTF-8 text: {error}") from error
