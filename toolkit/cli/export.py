from pathlib import Path
from typing import Annotated, Any

import typer

import toolkit
from toolkit.cli import options
from toolkit.cli.display import progress_bar, say
from toolkit.cli.network import with_network_options
from toolkit.cli.process import tune_for_pytorch
from toolkit.cli.summary import show_layout, show_reduction, show_verification


@with_network_options
def command(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A shipped model, a .safetensors file, a network or file.py:Class with --weights, "
            "or for an engine an .onnx file.",
        ),
    ] = toolkit.DEFAULT_MODEL,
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
        options.DeviceName | None,
        typer.Option(
            help="Where it will run. With --res, cpu adds the rewrites that suit only a CPU."
        ),
    ] = None,
    precision: options.Precision = None,
    max_error: options.MaxError = None,
    data: Annotated[
        Path | None,
        typer.Option(
            help="Also verify on up to 8 of these slices, and calibrate a reduced precision on "
            "up to 8 others."
        ),
    ] = None,
    lean: Annotated[
        bool, typer.Option("--lean", help="Build an engine that TensorRT's lean runtime can load.")
    ] = False,
    **shared: Any,
) -> None:
    """Write a verified ONNX file or TensorRT engine: HU in, HU out."""
    size = options.parse_res(res)
    options.check_request(precision, max_error)
    tune_for_pytorch()
    with progress_bar() as progress:
        exported = toolkit.export_model(
            model,
            output,
            res=size,
            batch=batch,
            device=device,
            precision=precision,
            max_error=max_error,
            data=data,
            lean=lean,
            progress=progress,
            **shared,
        )
    spec = exported.spec
    show_layout(spec)
    if spec.rewrites:
        say(f"Rewrites: {', '.join(spec.rewrites)}.")
    show_reduction(spec, layers=True)
    if spec.verification is not None:
        show_verification(spec.verification, spec)
    sides = "x".join(map(str, spec.size)) if spec.size else f"sides {spec.min_side}-{spec.max_side}"
    form = f"{spec.precision}, {sides}, batch {spec.batch or 'any'}"
    megabytes = exported.path.stat().st_size / 1e6
    say(f"Wrote {exported.path} ({megabytes:.1f} MB): {form}.")
    if spec.engine is None and "bf16" in spec.precisions:
        say("It has bf16 layers, which OpenVINO and TensorRT load, but not ONNX Runtime.")
    if spec.engine is not None:
        say(f"Built with {spec.engine.library} {spec.engine.version}. Keep its .json beside it.")
        if spec.verification is None:
            say(
                "The engine was NOT RUN, because there is no GPU here. toolkit checks it against a "
                "stored result whenever it loads it; before another host uses it, run on the GPU: "
                f"toolkit verify {exported.path} --against {model}"
            )
