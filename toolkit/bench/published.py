"""Finds a model among the rows that the papers timed."""

import inspect
from typing import Any

from toolkit import networks
from toolkit.bench import catalogue
from toolkit.bench.results import Published
from toolkit.spec import Size, Spec


def published_for(spec: Spec, size: Size) -> Published | None:
    """All that the papers give for this very network and size. A later table is more exact."""
    figures: dict[str, Any] = {}
    for suite in catalogue.choose("speed"):
        for row in suite.rows:
            if (row.network, (row.res, row.res)) != (spec.network, size):
                continue
            parameters = inspect.signature(networks.constructor(spec.network)).parameters
            defaults = {name: parameter.default for name, parameter in parameters.items()}
            if defaults | row.arguments == defaults | spec.arguments:
                figures |= row.published | {"arguments": row.arguments, "hardware": suite.hardware}
    return Published(**figures) if figures else None
