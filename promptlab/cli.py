"""The command line: a thin front. Each command imports what it needs, so that --help is instant."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from promptlab import __version__
from promptlab.errors import PromptlabError, without_ci_commands

if TYPE_CHECKING:
    from promptlab.inputs.experiment import Experiment
    from promptlab.workflows.comparison import Requirement

_FILE = click.Path(dir_okay=False, path_type=Path)
_EXPORTS = {
    "html": "Write the report.",
    "markdown": "Write a summary for a pull request.",
    "csv": "Write each case's result, for a spreadsheet.",
    "comparisons": "Write the judgments, as `pairwise` reads them.",
    "junit": "Write JUnit XML.",
}
_require = click.option(
    "--require",
    type=click.Choice(["better", "no-worse"]),
    default="better",
    show_default=True,
    help="What exit 0 needs: a BETTER decision, or every dimension safe.",
)
_experiment = click.argument("file", type=_FILE)
_dry_run = click.option("--dry-run", is_flag=True, help="Show the calls, tokens and price, and make no call.")
_refresh = click.option(
    "--refresh", is_flag=True, help="Fetch answers and verdicts again, as after a change of model."
)
_confirm = click.option("--confirm", is_flag=True, help="Run on the held-back cases.")
_candidate = click.option("--candidate", metavar="NAME", help="Which one, if the experiment has several.")
_dask = click.option("--dask", metavar="ADDRESS", help="Send the calls from this Dask scheduler's workers.")


def _outputs(*kinds: str) -> Callable[[Any], Any]:
    def add(command: Any) -> Any:
        for kind in reversed(kinds):
            command = click.option(f"--{kind}", type=_FILE, help=_EXPORTS[kind])(command)
        return click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")(command)

    return add


@contextmanager
def _replacing(paths: dict[str, Path], inputs: Sequence[Path | None]) -> Iterator[None]:
    """CI publishes whatever files it finds, so a run that fails must not leave those of one that passed."""
    from promptlab.files import export, remove_outputs
    from promptlab.redaction import redact_error

    try:
        remove_outputs(inputs, paths.values())
        yield
    except BaseException as error:
        junit = paths.get("junit")
        if junit and not junit.is_file():
            from promptlab.report.plain import junit_text

            message = redact_error(str(error) or type(error).__name__)
            with suppress(PromptlabError):
                export(junit, junit_text("promptlab", [("It ran", "error", message)]))
        raise


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Whatever the user's functions or their child processes print must not end up in the JSON."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)


def _present(work: Callable[[], Any], inputs: Sequence[Path | None], as_json: bool, **paths: Any) -> Any:
    """Do the work, write its result to each of the ``paths``, and print it."""
    import json

    from promptlab.files import check_writable, refuse_overwriting
    from promptlab.redaction import redact_data

    wanted = {kind: path for kind, path in paths.items() if path}
    with _replacing(wanted, inputs):
        # Find out before any call is paid for.
        refuse_overwriting(inputs, wanted.values())
        for path in wanted.values():
            check_writable(path)
        with _stdout_to_stderr():
            result = work()
        try:
            # The files come first, since a reader such as `head` can end the process by closing the pipe.
            for kind, path in wanted.items():
                getattr(result, f"to_{kind}")(path)
        finally:
            if as_json:
                text = json.dumps(redact_data(result.to_dict()), indent=2, allow_nan=False)
                click.echo(without_ci_commands(text, "\\u0023"))
            else:
                click.echo(repr(result))
    for path in wanted.values():
        click.echo(f"Wrote {path}", err=True)
    return result


def _run(
    work: Callable[[Experiment], Any],
    file: Path,
    dry_run: bool,
    as_json: bool,
    baseline: Path | None = None,
    **outputs: Path | None,
) -> Any:
    """Present the work on an experiment's file. After a dry run, the command ends here."""
    paths = {kind: path for kind, path in outputs.items() if path}
    if dry_run:
        # A plan has no results to export, so it leaves those files alone.
        paths = {kind: path for kind, path in paths.items() if kind in ("html", "markdown")}
    try:
        from promptlab.inputs.experiment import Experiment

        experiment = Experiment.load(file)
    except BaseException:
        # Its inputs are unknown, so any file that it names is taken for one.
        text = b""
        with suppress(OSError):
            text = file.read_bytes().replace(b"\0", b"")
        named = [path for path in paths.values() if os.fsencode(path.name) in text]
        with _replacing(paths, [file, file.parent / "labels.jsonl", baseline, *named]):
            raise
    result = _present(partial(work, experiment), [*experiment.files, baseline], as_json, **paths)
    if dry_run:
        click.get_current_context().exit(0)
    return result


def _cost_first(plan: Callable[..., Any], work: Callable[..., Any], dry_run: bool) -> Callable[..., Any]:
    """Work that shows its plan before it starts. In a dry run, the plan is all."""

    def both(*arguments: Any, **keys: Any) -> Any:
        import dataclasses

        brief = dataclasses.replace(plan(*arguments, **keys), first_requests={})
        click.echo(f"{brief!r}\n", err=True)
        return work(*arguments, **keys)

    return plan if dry_run else both


def _refuse_outage(result: Any) -> None:
    if result.calls_failed:
        raise PromptlabError(result.outage)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="promptlab")
def cli() -> None:
    """Find out whether a prompt change is really better."""


@cli.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path), default=".")
def init(folder: Path) -> None:
    """Copy the notebooks and the examples into DIR, and start an experiment of your own."""
    from promptlab.workflows import starter

    copied, kept = starter.init(folder)
    left = f" Left {kept} that were already there." if kept else ""
    click.echo(f"Copied {copied} files to {folder}.{left}")
    click.echo(f"Next: promptlab compare {folder / 'data/support/experiment.yaml'}")
    click.echo(f"  or: jupyter lab {folder / 'notebooks/01_compare_prompts.ipynb'}")
    click.echo(f"Your own: jupyter lab {folder / starter.OWN / starter.FIRST_NOTEBOOK}")


@cli.command()
@_experiment
@_outputs("html", "markdown", "csv", "comparisons", "junit")
@_dry_run
@click.option("--stop-early", is_flag=True, help="Stop judging each dimension once it is settled.")
@_require
@_confirm
@_refresh
@_dask
def compare(
    require: Requirement, stop_early: bool, confirm: bool, refresh: bool, dask: str, **options: Any
) -> int:
    """Compare the experiment's candidate with its baseline.

    Exits 0 if the requirement is met, 2 if not, and 1 if the run could not tell.
    """
    from promptlab.workflows.comparing import compare, plan

    work = plan if options["dry_run"] else partial(compare, require=require, stop_early=stop_early, dask=dask)
    result = _run(partial(work, confirm=confirm, refresh=refresh), **options)
    _refuse_outage(result)
    return int(result.exit_code(require))


@cli.command()
@_experiment
@_candidate
@_outputs("html", "markdown", "csv")
@_dry_run
@_confirm
@_refresh
@_dask
def score(candidate: str | None, confirm: bool, refresh: bool, dask: str, **options: Any) -> int:
    """Grade one prompt alone: its pass rates and its failing cases.

    Exits 2 if a floor or a required dimension is missed, and 1 if the run could not tell.
    """
    from promptlab.workflows.scoring import plan_score, score

    work = plan_score if options["dry_run"] else partial(score, dask=dask)
    result = _run(partial(work, candidate=candidate, confirm=confirm, refresh=refresh), **options)
    return int(result.exit_code)


@cli.command()
@click.option("--comparisons", "rows", type=_FILE, help="Rows of id, model_a, model_b, score and dimension.")
@click.option("--candidate", default="candidate", show_default=True, help="The candidate's name in the rows.")
@click.option("--baseline", default="baseline", show_default=True, help="The baseline's name in the rows.")
@click.option("--n-iter", default=10_000, show_default=True, help="Bootstrap draws.")
@click.option("--labels", type=_FILE, help="People's labels, to correct the verdicts.")
@click.option("--cases", type=_FILE, help="The inputs and answers, to show with the verdicts.")
@_outputs("html", "markdown", "csv")
@_require
@click.option("--self-test", is_flag=True, help="Check the statistics on rows with known answers.")
def pairwise(
    rows: Path | None,
    candidate: str,
    baseline: str,
    n_iter: int,
    labels: Path,
    cases: Path,
    require: str,
    self_test: bool,
    **outputs: Any,
) -> int:
    """Compute verdicts from any judge's comparison rows.

    Exits 0 if the requirement is met, and 2 if not.
    """
    from promptlab.workflows import analysis

    if self_test:
        if faults := analysis.self_test():
            raise PromptlabError(f"The self-test failed: {'; '.join(faults)}.")
        click.echo("self-test OK")
        return 0

    def work() -> Any:
        if rows is None:
            raise click.UsageError("Give --comparisons FILE, or --self-test.")
        return analysis.analyze(rows, candidate, baseline, labels=labels, cases=cases, n_resamples=n_iter)

    result = _present(work, [rows, labels, cases], **outputs)
    return int(result.exit_code(require))


@cli.command()
@_experiment
@click.option(
    "--baseline", metavar="RUN", type=_FILE, help="Compare with this run, in place of baseline_run."
)
@click.option("--no-baseline", is_flag=True, help="Run with no baseline, to make a first one.")
@click.option("--save", metavar="RUN", type=_FILE, help="Also save the run here.")
@_outputs("html", "markdown", "csv", "junit")
@_dry_run
@_dask
def gate(baseline: Path | None, no_baseline: bool, save: Path | None, dask: str, **options: Any) -> int:
    """Check that fresh answers still mean the same as the references.

    Exits 0 to pass, 2 to block, 3 for review, and 1 if it could not evaluate.
    """
    from promptlab.files import check_writable, refuse_overwriting
    from promptlab.workflows import gating

    def work(experiment: Experiment) -> Any:
        if baseline and no_baseline:
            raise click.UsageError("Give --baseline or --no-baseline, not both.")
        if options["dry_run"]:
            return gating.plan_gate(experiment)
        if save:
            refuse_overwriting([], [save, *map(options.get, _EXPORTS)])
            check_writable(save)
        return gating.gate(experiment, baseline=False if no_baseline else baseline, save=save, dask=dask)

    run = _run(work, baseline=baseline, **options)
    click.echo(f"The run is saved in {save or run.path}", err=True)
    return int(run.exit_code)


@cli.command()
@_experiment
@click.argument("run", type=_FILE)
@click.option("--note", default="", help="Why the run is acceptable.")
def accept(file: Path, run: Path, note: str) -> None:
    """Make a run of the gate the baseline, and record the note."""
    from promptlab.workflows import gating

    accepted = gating.accept(file, run, note)
    click.echo(f"The baseline is now {accepted.path}. Commit it and {file}. {accepted.acceptance}")


@cli.command()
@_experiment
@click.option("--dimension", required=True, metavar="ID", help="The dimension that got worse.")
@_candidate
@_outputs("html")
@_dry_run
@_refresh
@_dask
def blame(dimension: str, candidate: str | None, refresh: bool, dask: str, **options: Any) -> None:
    """Find the edit that made a dimension worse. The cost is shown first."""
    from promptlab.workflows.blame import blame, plan_blame

    work = _cost_first(plan_blame, partial(blame, dask=dask), options["dry_run"])
    result = _run(partial(work, dimension=dimension, candidate=candidate, refresh=refresh), **options)
    _refuse_outage(result)


@cli.command()
@_experiment
@click.option("--generate", "n", default=30, show_default=True, metavar="N", help="How many to write.")
@click.option("--out", type=_FILE, help="A new file for them. By default, the experiment's if it is missing.")
@_outputs()
@_dry_run
def cases(file: Path, n: int, out: Path | None, dry_run: bool, as_json: bool) -> None:
    """Have the judge's model write cases, aimed at what the edit could break."""
    from promptlab.workflows.generating import generate_cases, plan_cases

    work = _cost_first(plan_cases, partial(generate_cases, out=out), dry_run)
    _present(partial(work, file, n), [], as_json)


@cli.command()
@_experiment
@_candidate
@_outputs("html", "markdown")
@_dry_run
def explain(candidate: str | None, **options: Any) -> None:
    """Find themes in how the two sides' answers differ, or in one prompt's failures."""
    from promptlab.workflows.explaining import explain, plan_explain

    work = _cost_first(plan_explain, explain, options["dry_run"])
    result = _run(partial(work, candidate=candidate), **options)
    _refuse_outage(result)


@cli.command()
@_experiment
@_candidate
@click.option("--out", type=_FILE, help="Write the new prompt here, if it is confirmed.")
@_outputs("html", "markdown")
@_dry_run
def improve(candidate: str | None, out: Path | None, **options: Any) -> int:
    """Search for a better prompt, and test it once on held-back cases.

    Exits 0 if it is BETTER than the baseline there, 2 if not, and 1 if the run could not tell.
    """
    from promptlab.files import check_writable, refuse_overwriting, write_atomically
    from promptlab.workflows.improving import improve, plan_improve

    def work(experiment: Experiment) -> Any:
        if out:
            refuse_overwriting(experiment.files, [out, *map(options.get, _EXPORTS)])
            check_writable(out)
        return _cost_first(plan_improve, improve, options["dry_run"])(experiment, candidate=candidate)

    result = _run(work, **options)
    if result.comparison:
        _refuse_outage(result.comparison)
    if out and result.prompt is not None:
        click.echo(f"Wrote {write_atomically(out, result.prompt)}", err=True)
    return 2 if result.prompt is None else 0


def _skip_last_collection() -> None:
    # triton, which comes with torch on Linux, would report all that is left as a leak.
    if "triton" not in sys.modules:
        gc.freeze()


def main(arguments: Sequence[str] | None = None) -> None:
    # A command is short and makes few cycles, so collecting them often, or at exit, only costs time.
    gc.set_threshold(50_000, 20, 100)
    atexit.register(_skip_last_collection)
    # CI cancels a job with SIGTERM, and the replies in flight are worth keeping then too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A console that cannot show an answer's script must not cost the user the verdict.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    code = 1  # click's own code for a usage error is 2, which here means "not better".
    try:
        code = cli.main(arguments, prog_name="promptlab", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
    except click.Abort:
        click.echo("Interrupted. The replies so far are kept: run again to go on from here.", err=True)
        code = 130
    except PromptlabError as error:
        from promptlab.redaction import redact

        click.echo(without_ci_commands(f"Error: {redact(str(error))}"), err=True)
    sys.exit(code)
