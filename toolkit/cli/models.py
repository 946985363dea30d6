import toolkit
from toolkit.cli.display import say, table
from toolkit.networks import NETWORKS


def command() -> None:
    """List the shipped models and the networks."""
    shipped = toolkit.list_models()
    rows = [
        (m.name, m.summary, f"{m.spec.range[0]:g} to {m.spec.range[1]:g} {m.spec.unit}")
        for m in shipped
    ]
    table(("Model", "What it is", "Range"), (), rows)
    for model in shipped:
        say(f"Data and limits of {model.name}: {model.card}")
    say(f"Networks, to train or to use with --weights: {', '.join(NETWORKS)}")
