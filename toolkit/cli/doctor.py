import toolkit
from toolkit.cli.display import say, table


def command() -> None:
    """Show what can run here, and what to do about the rest."""
    found = toolkit.doctor()
    say(f"toolkit {found.toolkit}, Python {found.python}, {found.system}, {found.threads} cores")
    say(", ".join(f"{name} {version}" for name, version in found.packages.items()))
    rows = [(check.name, "yes" if check.ok else "no", check.detail) for check in found.checks]
    table(("Check", "Works", "Detail"), (), rows)
