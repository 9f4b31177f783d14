"""Set up OpenVINO as a peer for scoring on a CPU. It is an optional dependency."""

import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from recam.core.errors import first_line
from recam.experiments.bench.peers import Ids, PlainMlm, logits_at_gaps, precision_name
from recam.experiments.bench.timing import LeftOut, Rows, fastest
from recam.experiments.bench.tuning import CPU_BATCH, CPU_LEAST_FILL, typical
from recam.models.runtime import Runtime


@dataclass
class OpenVinoMlm(PlainMlm):
    """An `OpenVinoMlm` answers rows with a masked LM that OpenVINO has compiled."""

    library = "OpenVINO"
    queue: Any = None  # of OpenVINO's requests, which run side by side

    def __str__(self) -> str:
        return f"{super().__str__()}, {len(self.queue)} at once"

    def gap_logits(self, encoded: Sequence[Ids]) -> Tensor:
        logits: dict[int, Tensor] = {}

        def keep(request: Any, rows: list[int]) -> None:
            logits.update(zip(rows, torch.tensor(request.get_output_tensor().data), strict=True))

        self.queue.set_callback(keep)
        for rows, batch in self.batches(encoded):
            inputs = (batch["input_ids"], batch["attention_mask"], self.gaps(batch["input_ids"]))
            self.queue.start_async([tensor.numpy() for tensor in inputs], rows)
        self.queue.wait_all()
        return torch.stack([logits[row] for row in range(len(encoded))])


class _AtGaps(nn.Module):
    """`_AtGaps` wraps a masked LM so that it returns only the logits at the gaps, as a module that can be traced."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor, gaps: Tensor) -> Tensor:
        return logits_at_gaps(self.model, input_ids, attention_mask, gaps)


def at_its_best(folder: Path, runtime: Runtime, practice: Rows) -> OpenVinoMlm:
    """Convert a masked LM to OpenVINO, and return a scorer to benchmark recam against.

    Its threads take a row each or share a batch, whichever is faster on the practice rows.
    """
    openvino, threads = _import_without_telemetry(), torch.get_num_threads()
    core, precision = openvino.Core(), "bf16" if runtime.dtype is torch.bfloat16 else "f32"
    if precision == "bf16" and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        raise LeftOut(f"it cannot compute in {precision_name(runtime.dtype)} on this CPU")
    graph, rows = _convert(openvino, folder, practice), typical(practice)
    first = OpenVinoMlm(folder, runtime.device, runtime.dtype, least_fill=CPU_LEAST_FILL)

    def candidate(streams: int, batch_size: int) -> OpenVinoMlm:
        settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": streams}
        # Pinned threads could not leave a core that something else is using.
        compiled = core.compile_model(graph, "CPU", {**settings, "ENABLE_CPU_PINNING": False})
        return replace(first, batch_size=batch_size, queue=openvino.AsyncInferQueue(compiled, streams))

    streams = min(threads, CPU_BATCH)
    candidates = (candidate(*setup) for setup in ((streams, 1), (1, CPU_BATCH)))
    return fastest(candidates, rows, rows[:streams])[0]


def _convert(openvino: Any, folder: Path, practice: Rows) -> Any:
    """Trace the masked LM in `folder`, and return it as an OpenVINO graph."""
    source = PlainMlm(folder, torch.device("cpu"), torch.float32)
    [ids] = source.encode(source.texts(practice[:1]), 16)
    batch = source.padded([ids, ids[:-1]])  # with padding, or the trace would leave the mask out
    example = (batch["input_ids"], batch["attention_mask"], source.gaps(batch["input_ids"]))
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            traced = torch.jit.trace(_AtGaps(source.model).eval(), example, check_trace=False)
            return openvino.convert_model(traced, example_input=example)
    except Exception as error:  # the tracer's and the converter's errors share no base class
        raise LeftOut(f"it cannot convert the model: {first_line(error)}") from error


def _import_without_telemetry() -> Any:
    """Import and return OpenVINO with its telemetry disabled, or raise `LeftOut` if it is not installed."""
    if not find_spec("openvino"):
        raise LeftOut("it is not installed: pip install --no-deps openvino")
    # OpenVINO reports even its import to its maker, unless importing this package fails.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino
