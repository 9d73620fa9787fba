"""`run` and `chat`: text in, a streamed answer out."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

import realizar_jax as rj
from realizar_jax.cli import options
from realizar_jax.cli.answering import Answering, with_answering
from realizar_jax.cli.output import note, write, write_json
from realizar_jax.display import format_kernels

_CUT_SHORT = {
    rj.Finish.LENGTH: "The answer was cut at the limit: raise --max-new-tokens for more.",
    rj.Finish.CONTEXT_FULL: "The answer was cut: the model's context is full.",
}


@with_answering
def run(
    source: options.Source,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="A question, a text for --raw, or - for stdin.")],
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    as_json: options.AsJson = False,
    *,
    answering: Answering,
) -> None:
    """Answer one prompt."""
    if prompt == "-":
        prompt = sys.stdin.read().removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\n")
    if not prompt:
        raise rj.InputError("the prompt is empty")
    tokenizer = _tokenizer(source)
    as_chat = tokenizer.chat_template is not None and not raw
    if answering.opening and not as_chat:
        raise rj.InputError(f"--system needs a chat template, and {'--raw turns it off' if raw else 'there is none'}")
    answer = answering.load(source, tokenizer)
    pieces = answer([*answering.opening, {"role": "user", "content": prompt}] if as_chat else prompt)
    if as_json:
        write_json(_as_report(pieces.wait()))
    else:
        completion = _show(pieces)
        _note_machine(completion.stats)
        _note_outcome(completion)


@with_answering
def chat(source: options.Source, *, answering: Answering) -> None:
    """Hold a conversation, one line of input a turn."""
    tokenizer = _tokenizer(source)
    if tokenizer.chat_template is None:
        raise rj.InputError(f"{source} has no chat template: use `run` to continue plain text")
    answer, earlier = answering.load(source, tokenizer), rj.PrefixCache()
    interactive = sys.stdin.isatty()
    if interactive:
        note("Ctrl-C stops an answer, and Ctrl-D ends the chat.")
    turns: list[dict[str, str]] = []
    for line in _lines(interactive):
        question = {"role": "user", "content": line}
        pieces = answer([*answering.opening, *turns, question], cache=earlier)
        try:
            completion = _show(pieces)
        except KeyboardInterrupt:
            if not interactive:
                raise
            note("Stopped. That turn is forgotten.")
            continue
        if not turns:
            _note_machine(completion.stats)
        _note_outcome(completion)
        turns += [question, {"role": "assistant", "content": completion.text}]


def _tokenizer(source: str) -> rj.Tokenizer:
    try:
        return rj.load_tokenizer(source)
    except rj.FileError as error:
        if reason := rj.describe(source).reason:  # That the model cannot run at all says more.
            raise rj.UnsupportedError(reason) from error
        raise


def _lines(interactive: bool) -> Iterator[str]:
    """The lines of standard input that are not blank."""
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
    cue = "> " if interactive and sys.stdout.isatty() else ""
    with contextlib.suppress(EOFError):
        while True:
            if (line := input(cue).removeprefix("\ufeff").removesuffix("\r")).strip():
                yield line
    if cue:
        write("\n")


def _show(pieces: rj.Stream) -> rj.Completion:
    """Write the answer as it comes, and end its line however it ends."""
    try:
        for piece in pieces:
            write(piece)
    finally:
        pieces.close()
        write("\n")
    return pieces.result


def _as_report(completion: rj.Completion) -> dict[str, object]:
    report, stats = dataclasses.asdict(completion), completion.stats
    rates = {"prefill_rate": stats.prefill_rate, "decode_rate": stats.decode_rate}
    del report["top_logprobs"], report["state"]
    return report | {"finish": completion.finish.name.lower(), "stats": report["stats"] | rates}


def _note_machine(stats: rj.Stats) -> None:
    note(f"device: {stats.device} | precision: {stats.precision} | kernels: {format_kernels(stats.kernels)}")


def _note_outcome(completion: rj.Completion) -> None:
    stats = completion.stats
    note(
        f"prefill: {stats.prompt_tokens} tokens, {stats.prefill_rate:.1f} tokens/s"
        f" | decode: {stats.new_tokens} tokens, {stats.decode_rate:.1f} tokens/s"
        + (f" | guesses: {stats.accepted_tokens} right of {stats.guessed_tokens}" if stats.guessed_tokens else "")
        + (f" | compiling: {stats.compile_seconds:.1f} s" if stats.compile_seconds else "")
        + ("" if completion.seed is None else f" | seed: {completion.seed}")
    )
    if completion.finish in _CUT_SHORT:
        note(_CUT_SHORT[completion.finish])
