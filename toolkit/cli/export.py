from pathlib import Path
from typing import Annotated, Literal

import typer

import toolkit
from toolkit.cli import options
from toolkit.cli.display import progress_bar, say, show_verification
from toolkit.networks import NETWORKS
from toolkit.spec import GROUPS


def command(
    model: Annotated[str, typer.Argument(help=options.MODEL_HELP)] = toolkit.DEFAULT_MODEL,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A new .onnx or .engine file. By default MODEL.onnx."),
    ] = None,
    res: Annotated[
        str | None,
        typer.Option(metavar="512|HxW", help="Fix the size, which allows a faster graph."),
    ] = None,
    batch: Annotated[
        int | None, typer.Option(min=1, help="Fix the batch. 1 with --res and for engines.")
    ] = None,
    device: Annotated[
        Literal["cpu", "cuda"] | None,
        typer.Option(help="With --res, cpu adds the rewrites that suit only a CPU."),
    ] = None,
    precision: options.Precision = "fp32",
    data: options.VerifyData = None,
    weights: options.Weights = None,
    range: options.Range = None,
) -> None:
    """Write a verified ONNX file or TensorRT engine: HU in, HU out."""
    size = options.parse_res(res)
    with progress_bar() as progress:
        exported = toolkit.export_model(
            model,
            output,
            res=size,
            batch=batch,
            device=device,
            precision=precision,
            data=data,
            weights=weights,
            range=range,
            progress=progress,
        )
    spec = exported.spec
    if spec.rewrites:
        say(f"Rewrites: {', '.join(spec.rewrites)}.")
    if spec.verification is not None:
        show_verification(spec.verification)
    sides = "x".join(map(str, spec.size)) if spec.size else f"sides {spec.min_side}-{spec.max_side}"
    megabytes = exported.path.stat().st_size / 1e6
    say(f"Wrote {exported.path} ({megabytes:.1f} MB): {sides}, batch {spec.batch or 'any'}.")
    if spec.engine is None and GROUPS not in spec.rewrites and spec.network in NETWORKS:
        say("For the most speed with toolkit on a CPU, export with --res and --device cpu.")
    if spec.engine is not None:
        say(f"Built with {spec.engine.library} {spec.engine.version}. Keep its .json beside it.")
        if spec.verification is None:
            say(
                "The engine was NOT RUN, because there is no GPU here. toolkit checks it against a "
                "stored result whenever it loads it; before another host uses it, run on the GPU: "
                f"toolkit verify {exported.path} --against {model}"
            )
