"""`fedward simulate`."""

from pathlib import Path

import click

from edge_sdk.cli import needs_extra


@click.command("simulate")
@click.argument("files", nargs=-1, type=Path, metavar="[FILE]...")
@click.option("--out", required=True, type=Path, metavar="DIR", help="Where to write results.")
@click.option("--test", type=Path, metavar="FILE", help="Test on this, not on held-out rows.")
@click.option("--label", metavar="COLUMN", help="The label column of your own table.")
@click.option("--benign", multiple=True, metavar="VALUE", help="A label that means no attack.")
@click.option(
    "--model",
    "--recipe",
    "name",
    default="compact",
    metavar="NAME",
    help="compact, bilstm, cnn-lstm or cnn-rnn; a paper's own settings, as in paper-bilstm; "
    "or a .toml file of yours.",
)
@click.option("--gateways", type=click.IntRange(3, 300), help="[default: 20, or the recipe's]")
@click.option("--rounds", type=click.IntRange(1), help="[default: 80, or the recipe's]")
@click.option("--broker", metavar="mqtt://HOST:PORT", help="Replaces the embedded broker.")
@click.option("--epsilon", type=float, help="Make each gateway's answers differentially private.")
@click.option("--seed", type=click.IntRange(0), help="Does not affect keys or masks.  [default: 0]")
def command(
    files: tuple[Path, ...],
    out: Path,
    test: Path | None,
    label: str | None,
    benign: tuple[str, ...],
    name: str,
    gateways: int | None,
    rounds: int | None,
    broker: str | None,
    epsilon: float | None,
    seed: int | None,
) -> None:
    """Federate a detector on labelled files, or on a synthetic ward.

    Partitions the rows among gateways, trains through masked rounds over MQTT, and writes
    model.fwb, report.json and report.html.
    """
    with needs_extra("bench"):
        from msgspec.structs import replace

        from bench import recipes
        from bench.data.dataset import Dataset
        from bench.simulation import Setup, simulate
        from bench.ward import write_ward
        from edge_sdk.mqtt.broker import Broker

    recipe = recipes.load(name, gateways=gateways, rounds=rounds)
    plan = recipe.plan if seed is None else replace(recipe.plan, seed=seed)
    address = Broker.parse(broker) if broker else None
    setup = Setup(recipe.gateways, recipe.alpha, epsilon, address)
    out.mkdir(parents=True, exist_ok=True)
    synthetic = not files
    files = files or (write_ward(out, plan.seed),)
    data = Dataset.read(files, test, label=label, benign=benign, architecture=plan.architecture)
    report = simulate(data, plan, setup, out, files=files, synthetic=synthetic)
    for objection in report.objections:
        click.echo(f"a running fleet would not release this detector: {objection}", err=True)
    scores = report.test
    click.echo(
        f"F1 {scores.f1:.4f}, false-positive rate {scores.fpr:.4f}, ECE {scores.ece:.4f} "
        f"on {report.test_rows:,} {'synthetic ' if synthetic else ''}test rows\n"
        f"bundle: {out / 'model.fwb'}\nreport: {out / 'report.html'}"
    )
