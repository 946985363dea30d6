"""Records when each kernel runs on the GPU, for one 512x512 slice of ct-dfds.

From the checkout: python -m benchmarks.scripts.gpu_profile FILE.json
"""

import json
import sys
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

import toolkit
from toolkit.simulation.scenes import phantom

WARM_UP_RUNS = 200


def timeline(model: str, precision: str) -> dict[str, object]:
    image = phantom((1, 1, 512, 512), seed=7)
    with toolkit.load(model, runtime="torch", device="cuda", precision=precision) as denoise:
        for _ in range(WARM_UP_RUNS):
            denoise(image)
        with profile(activities=[ProfilerActivity.CUDA]) as recorded:
            denoise(image)
    events = [event for event in recorded.events() if event.device_type.name == "CUDA"]
    events.sort(key=lambda event: event.time_range.start)
    kernels = [
        {
            "name": event.name,
            "start_us": round(event.time_range.start - events[0].time_range.start, 1),
            "duration_us": round(event.device_time, 1),
        }
        for event in events
    ]
    return {"model": model, "precision": precision, "kernels": kernels}


if __name__ == "__main__":
    timelines = [timeline("ct-dfds", precision) for precision in ("fp32", "fp16")]
    result = {"gpu": torch.cuda.get_device_name(), "timelines": timelines}
    Path(sys.argv[1]).write_text(json.dumps(result, indent=1) + "\n")
    print(f"Wrote {sys.argv[1]}")
