"""`fedward evaluate`."""

import os
from pathlib import Path

import click

from edge_sdk.cli import needs_extra

_MAX_WORKERS = 4  # each holds its own copy of the rows


@click.command("evaluate")
@click.argument("files", nargs=-1, type=Path, metavar="[FILE]...")
@click.option("--out", type=Path, default="evaluation", metavar="DIR", help="For the results.")
@click.option("--test", type=Path, metavar="FILE", help="Test on this, not on held-out rows.")
@click.option("--label", metavar="COLUMN", help="The label column of your own table.")
@click.option("--benign", multiple=True, metavar="VALUE", help="A label that means no attack.")
@click.option("--study", multiple=True, default=["usual"], metavar="NAME,...", help="See above.")
@click.option(
    "--model", "--recipe", "name", default="compact", metavar="NAME", help="As for simulate."
)
@click.option("--gateways", type=click.IntRange(3, 300), help="[default: 20, or the recipe's]")
@click.option("--rounds", type=click.IntRange(1), help="[default: the recipe's]")
@click.option("--seeds", type=click.IntRange(1, 100), default=3, help="Runs of each learner.")
@click.option("--transfer-to", type=Path, metavar="FILE", help="Adds the study transfer.")
@click.option("--workers", type=click.IntRange(1, 256), help="[default: one per core, up to 4]")
@click.option("--cluster", metavar="ADDRESS", help="A Dask scheduler, in place of --workers.")
def command(
    files: tuple[Path, ...],
    out: Path,
    test: Path | None,
    label: str | None,
    benign: tuple[str, ...],
    study: tuple[str, ...],
    name: str,
    gateways: int | None,
    rounds: int | None,
    seeds: int,
    transfer_to: Path | None,
    workers: int | None,
    cluster: str | None,
) -> None:
    """Test a detector on labelled files, against other detectors.

    Writes evaluation.json and evaluation.html. Run it again after an interruption, or with more
    studies or seeds, and it does only what is missing. With no file, it uses a synthetic ward.

    \b
    The usual studies:
      detection     figures, classes, false alarms per million flows
      leakage       columns that leak the label; repeated rows
      baselines     tree, SVM, forest, LightGBM, and the detector trained centrally
      alone         each site by itself, and attacks that it never saw
      canonical     on only the columns that a gateway's sensor gives
      cost          cost against threshold; risk against coverage
    The rest of "all":
      networks      a central CNN and LSTM
      cost-steps    the published savings on bilstm, a step at a time
      explanations  insertion curves; faithfulness against latency
      skew, label-noise, input-noise, gateways
      transfer      on another network's data
      personal      each site's own copy of the release
      new-class     an attack that only one site labels
      answers       answers to referrals against random labels
    """
    with needs_extra("bench"):
        import msgspec

        from bench import recipes
        from bench.evaluation.executors import cluster_workers, local_workers
        from bench.evaluation.experiments import Experiment, LabelledFiles
        from bench.evaluation.html_report import render
        from bench.evaluation.studies import evaluate
        from bench.ward import write_ward

    recipe = recipes.load(name, gateways=gateways, rounds=rounds)
    names = [each.strip().lower() for given in study for each in given.split(",")]
    synthetic = not files
    files = files or (write_ward(out),)
    run = Experiment(LabelledFiles.of(files, test, label=label, benign=benign), recipe)
    target = LabelledFiles.of([transfer_to], label=label, benign=benign) if transfer_to else None

    count = workers or min(os.cpu_count() or 1, _MAX_WORKERS)
    with cluster_workers(cluster) if cluster else local_workers(count) as executor:
        evaluation = evaluate(
            run,
            [*names, "transfer"] if target else names,
            executor,
            out / "runs",
            seeds=seeds,
            rounds=rounds,
            target=target,
            synthetic=synthetic,
        )
    (out / "evaluation.json").write_bytes(msgspec.json.format(msgspec.json.encode(evaluation)))
    (out / "evaluation.html").write_text(render(evaluation), encoding="utf-8")
    if synthetic:
        click.echo("The data is synthetic, so these figures say nothing of real traffic.")
    for key, finding in evaluation.studies.items():
        click.echo(f"{key}: {finding.summary}")
    click.echo(f"report: {out / 'evaluation.html'}")
