"""Time realizar-jax and its peers in turn on the same weights and cores, and print each figure beside its target."""

import argparse
import json
import platform
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from benchmarks import costs, llamacpp, machine, report
from benchmarks.results import Report, Result
from benchmarks.row import Row
from benchmarks.rows import OTHER_GROUPS, TYPES, USUAL_GROUPS, all_rows
from benchmarks.turns import Engines
from realizar_jax.ops.cpu.isa import chosen


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    for path in (args.show, args.kl):
        if path and not path.is_file():
            parser.error(f"there is no file {path}")
    if args.plot and args.plot.suffix.lower() not in (".svg", ".png"):
        parser.error(f"--plot must end in .svg or .png, and is {args.plot}")
    if args.show and (args.rows is not None or args.models or args.types or args.work):
        parser.error("--show prints a whole run, and takes no choice of rows")
    if args.threads and args.threads > len(machine.cores()):
        parser.error(f"--threads is {args.threads}, and there are {len(machine.cores())} cores")
    rows = select(all_rows(args.seed), args.rows, args.models, args.types, args.work)
    if not rows and (args.list or not args.kl):
        parser.error(f"no row matches {' '.join(sys.argv[1:] if argv is None else argv)}")
    if args.list:
        lines = [
            {"Group": row.group, "Work": row.title, "Model": row.ours.model.name, "Type": row.ours.model.weights}
            for row in rows
        ]
        print(report.table(lines))
        return 0

    found = _stored(args.show, parser) if args.show else _measure(rows, args)
    print(report.render(found))
    if args.plot:
        from benchmarks.plot import save_roofline

        try:
            save_roofline(found, args.plot)
        except ValueError as error:
            parser.error(str(error))
    return int(any(result.error for result in found.results))


def _stored(path: Path, parser: argparse.ArgumentParser) -> Report:
    try:
        return Report.from_json(json.loads(path.read_bytes()))
    except (ValueError, KeyError, TypeError) as error:
        parser.error(f"{path} does not hold the samples of a run: {error!r}")


def _parser() -> argparse.ArgumentParser:
    parser, groups = argparse.ArgumentParser("python -m benchmarks", description=__doc__), USUAL_GROUPS + OTHER_GROUPS
    add = parser.add_argument
    add(
        "--rows",
        nargs="*",
        choices=groups,
        metavar="GROUP",
        help=f"of {', '.join(groups)}; by default, those up to unseen",
    )
    add("--models", nargs="+", default=[], metavar="TEXT", help="only models with one of these in their name")
    add("--types", nargs="+", default=[], choices=[*TYPES, "Q4_K_M"], metavar="TYPE", help="only these weight types")
    add("--work", nargs="+", default=[], metavar="TEXT", help="only rows with one of these in their first column")
    add("--list", action="store_true", help="name the rows, and time nothing")
    add("--rounds", type=_positive, help="turns for each side, in place of each row's own number")
    add("--seed", type=int, default=0, help="draws the unseen prompts and their lengths")
    add("--threads", type=_positive, help="cores that every engine is held to; by default, all")
    add("--kl", type=Path, metavar="TEXT_FILE", help="also measure mean KL from float32 on this text")
    add("--json", type=Path, default=Path("build/benchmark.json"), metavar="FILE", help="where the samples go")
    add("--show", type=Path, metavar="FILE", help="print an earlier run's samples, and time nothing")
    add("--plot", type=Path, metavar="FILE", help="draw the figures against the machine's limits, as SVG or PNG")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def select(
    rows: Sequence[Row], groups: Sequence[str] | None, models: Sequence[str], types: Sequence[str], works: Sequence[str]
) -> list[Row]:
    """A narrower run is most likely for tuning, so it has the unseen rows only if they are named."""
    if groups is None:
        groups = [group for group in USUAL_GROUPS if group != "unseen" or not (models or types or works)]

    def mentions(text: str, parts: Sequence[str]) -> bool:
        return not parts or any(part.lower() in text.lower() for part in parts)

    return [
        row
        for row in rows
        if row.group in groups
        and mentions(row.ours.model.name, models)
        and mentions(row.title, works)
        and (not types or row.ours.model.weights in types)
    ]


def _measure(rows: Sequence[Row], args: argparse.Namespace) -> Report:
    cores = machine.cores()[: args.threads]
    versions = {"Python": platform.python_version()} | {
        name: version(name) for name in ("jax", "transformers", "torch")
    }
    found = Report(
        machine=f"{machine.processor_name()}, {len(cores)} threads, {chosen().name} kernels",
        versions=versions | {"llama.cpp": f"of llama-cpp-python {llamacpp.RELEASE}"},
        seed=args.seed,
    )

    def save() -> None:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps(found.to_json()))

    _run(
        [replace(row, effort=row.effort._replace(rounds=args.rounds or row.effort.rounds)) for row in rows],
        cores,
        found,
        save,
    )
    if args.kl:  # Last, because it runs engines in this process, whose threads could then disturb a timing.
        from benchmarks import accuracy

        found.mean_kl = accuracy.compare(args.kl)
        save()
    return found


def _run(rows: Sequence[Row], cores: list[int], found: Report, save: Callable[[], None]) -> None:
    """The rows of one model run together, so that one worker does them all."""
    models, done = [row.ours.model for row in rows], {}
    with Engines(cores) as engines:
        for index, row in sorted(enumerate(rows), key=lambda pair: models.index(pair[1].ours.model)):
            with_limits = bool(row.target.share) or not found.limits
            done[index] = result = _result(row, engines, len(cores), with_limits=with_limits)
            found.results = [done[index] for index in sorted(done)]
            save()
            words = filter(None, [*report.cells(result).values(), result.error])
            print(f"{len(done)}/{len(rows)} in {result.seconds:.0f} s", *words, sep=" | ", file=sys.stderr)


def _result(row: Row, engines: Engines, cores: int, *, with_limits: bool) -> Result:
    """A row that fails is reported as such, and the others still run."""
    side, start, others = row.ours, time.perf_counter(), engines.others_seconds()
    names = {"table": row.table, "group": row.group, "title": row.title, "model": side.model.name}
    result = Result(
        **names, weights=side.model.weights, arguments=side.arguments, measure=row.measure, target=row.target
    )
    try:
        ours, peers, limits = engines.measure(row, with_limits=with_limits)
    except RuntimeError as error:
        engines.close()
        return replace(result, error=str(error))
    seconds, cost = time.perf_counter() - start, None
    if row.group not in ("exact", "streaming") and side.work in ("prefill", "decode"):
        cost = getattr(costs, side.work)(costs.weights_in(side.model.file()), **side.arguments)
    share = max(0.0, engines.others_seconds() - others) / (cores * seconds)
    samples = {"ours": ours.rounds, "peers": {peer.name: peer.rounds for peer in peers}}
    return replace(result, **samples, limits=limits, cost=cost, seconds=seconds, share_of_other_work=share)


if __name__ == "__main__":
    sys.exit(main())
