import toolkit
from toolkit.cli.display import say, table
from toolkit.networks import BASELINES, NETWORKS


def command() -> None:
    """List the shipped models, the networks and the baselines."""
    shipped = toolkit.list_models()
    rows = [
        (m.name, m.summary, "{:g} to {:g} HU".format(*m.spec.range) if m.spec.unit else "0 to 1")
        for m in shipped
    ]
    table(("Model", "What it is", "Range"), (), rows)
    for model in shipped:
        say(f"Data and limits of {model.name}: {model.card}")
    for heading, entries in (("Network, with --weights", NETWORKS), ("Baseline", BASELINES)):
        say("")
        table((heading, "What it is"), (), [(name, e.summary) for name, e in entries.items()])
