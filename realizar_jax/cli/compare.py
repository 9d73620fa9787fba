"""`compare`: two ways of running a model on one text, with a report and a verdict."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import realizar_jax as rj
from realizar_jax.cli import options
from realizar_jax.cli.output import as_json, note, write
from realizar_jax.display import new_figure
from realizar_jax.formats.atomic import replace_files
from realizar_jax.loading.source import expand
from realizar_jax.ops.options import Kernels, Precision
from realizar_jax.study.comparison import ReadingPath, shared_sites
from realizar_jax.study.sides import Side, open_side, open_transformers

PAST_THRESHOLD = 3
_TRANSFORMERS = "transformers:"
_SIDE = f"A model, {_TRANSFORMERS}MODEL to run it in transformers, or a file of llama.cpp's saved logits."


def compare(
    reference: Annotated[str, Argument(metavar="REFERENCE", help=_SIDE)],
    candidate: Annotated[str, Argument(metavar="CANDIDATE", help="Likewise.")],
    file: Annotated[
        str | None, Argument(metavar="[FILE]", help="A text in UTF-8, or - for standard input. Saved logits need none.")
    ] = None,
    context: Annotated[int | None, Option(help="The tokens in a chunk: 512, unless the text is scored whole.")] = None,
    chunks: options.Chunks = None,
    path: Annotated[ReadingPath, Option(help="With decode, the candidate reads a token at a time.")] = "prefill",
    logits_only: Annotated[bool, Option("--logits-only", help="Skip the sites.")] = False,
    tolerance: Annotated[
        float | None, Option(help="The error past which a site diverges. By default, what rounding explains.")
    ] = None,
    tokenizer: Annotated[str | None, Option(metavar="MODEL", help="Take the tokenizer from this source.")] = None,
    precision: options.Precision = "fast",
    kernels: options.Kernels = "auto",
    device: options.Device = None,
    cache_dtype: options.CacheDtype = None,
    override: options.Override = None,
    reference_precision: Annotated[Precision, Option(help="As --precision is for the candidate.")] = "exact",
    reference_kernels: Annotated[Kernels, Option(help="As --kernels is.")] = "auto",
    reference_device: Annotated[str | None, Option(help="As --device is.")] = None,
    reference_override: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="As --override is.")] = None,
    max_kl: Annotated[float | None, Option(min=0, help="Fail if the mean KL is above this.")] = None,
    max_perplexity_ratio: Annotated[float | None, Option(min=0, help="Fail if the ratio is above this.")] = None,
    min_agreement: Annotated[
        float | None, Option(min=0, max=1, help="Fail if the share of same top tokens is below this.")
    ] = None,
    fail_on_divergence: Annotated[bool, Option("--fail-on-divergence", help="Fail if any site diverges.")] = False,
    html: Annotated[str | None, Option(metavar="FILE", help="Write a report with plots to this .html file.")] = None,
    print_json: options.AsJson = False,
) -> None:
    """Compare a candidate with a reference. Exits with 3 past a threshold."""
    page = None if html is None else _page_path(html)
    if fail_on_divergence and logits_only:
        raise rj.InputError("--fail-on-divergence needs the sites that --logits-only skips")
    text = None if file is None else options.read_corpus(file)
    first = _open(reference, reference_override, kernels=reference_kernels, device=reference_device)
    second = _open(candidate, override, precision=precision, kernels=kernels, device=device)
    if fail_on_divergence:
        sites, notes = shared_sites(first, second)
        if not sites:
            raise rj.InputError(f"--fail-on-divergence has no sites to judge. {' '.join(notes)}")
    result = rj.compare(
        first,
        second,
        text,
        context=context,
        chunks=chunks,
        tokenizer=None if tokenizer is None else rj.load_tokenizer(tokenizer),
        path=path,
        logits_only=logits_only,
        tolerance=tolerance,
        reference_precision=reference_precision,
        cache_dtype=cache_dtype,
    )
    failures = list(_failures(result, max_kl, max_perplexity_ratio, min_agreement, fail_on_divergence))
    write(as_json(result.to_dict() | {"failures": failures}) if print_json else f"{result}\n")
    if page:
        shown = replace(result, notes=(*result.notes, *(f"Failed: {failure}." for failure in failures)))
        replace_files({page: lambda target: target.write(shown.to_html().encode())})
    for failure in failures:
        note(f"failed: {failure}")
    if failures:
        raise typer.Exit(PAST_THRESHOLD)


def _page_path(given: str) -> Path:
    """Refuses before the work what would fail after it, and never lets the report replace a model or a text."""
    if (path := expand(given)).suffix.lower() not in (".html", ".htm") or os.path.isdir(path):  # noqa: PTH112
        raise rj.InputError(f"--html takes the name of an .html file, not {given!r}")
    new_figure(1, 1)
    return path


def _open(source: str, override: list[str] | None, **settings: Any) -> Side:
    if not source.startswith(_TRANSFORMERS):
        return open_side(source, overrides=options.parse_overrides(override), **settings)
    if override:
        raise rj.InputError(f"an override is for our own models, and not for {source}")
    return open_transformers(source.removeprefix(_TRANSFORMERS))


def _failures(
    result: rj.Comparison, kl: float | None, ratio: float | None, agreement: float | None, divergence: bool
) -> Iterator[str]:
    """Each test is written so that NaN fails it."""
    if math.isnan(result.mean_kl):
        yield "the logits hold NaN"
    if kl is not None and not result.mean_kl <= kl:
        yield f"the mean KL is {result.mean_kl:.6g}, and may be at most {kl:g}"
    if ratio is not None and not result.perplexity_ratio <= ratio:
        yield f"the perplexity ratio is {result.perplexity_ratio:.6g}, and may be at most {ratio:g}"
    if agreement is not None and not result.top_agreement >= agreement:
        yield f"the share of same top tokens is {result.top_agreement:.6g}, and must be at least {agreement:g}"
    if divergence and result.divergence:
        yield f"the sides diverge at {result.divergence.site}"
