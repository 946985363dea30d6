"""Series as independent tasks on a Dask cluster, whose workers see the same files."""

import uuid
from collections.abc import Generator
from contextlib import closing

from toolkit.errors import ToolkitError, UnavailableError, first_line, require
from toolkit.jobs.task import Outcome, Task, perform_remotely

WAIT_S = 30


def outcomes(address: str, tasks: list[Task]) -> Generator[tuple[Task, Outcome]]:
    """As they finish. Dask gives the task of a worker that dies to another."""
    distributed = require("distributed", "dask")
    try:
        client = distributed.Client(address, timeout=WAIT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UnavailableError(
            f"There is no Dask scheduler at {address}: {first_line(error)}.\n"
            "Give the address that `dask scheduler` prints."
        ) from error
    with closing(client):
        try:
            client.wait_for_workers(1, timeout=WAIT_S)
        except TimeoutError as error:
            raise UnavailableError(
                f"The scheduler at {address} has no workers.\nStart some: dask worker {address}"
            ) from error
        # A key of our own keeps the files' names out of the cluster's logs.
        pending = {
            client.submit(perform_remotely, task, key=f"toolkit-{uuid.uuid4().hex}"): task
            for task in tasks
        }
        for future in distributed.as_completed(list(pending), loop=client.loop):
            try:
                outcome = future.result()
            except ToolkitError:
                raise
            except Exception as error:  # Such as a series that kills one worker after another.
                note = (
                    f"The cluster failed on {pending[future].stack.files[0]}: {first_line(error)}"
                )
                outcome = Outcome(
                    error=ToolkitError(f"{note}.\nCheck its workers, then run the command again.")
                )
            yield pending.pop(future), outcome
