"""Text output of a command's result."""

from typing import Any

import numpy as np
import pandas as pd

_MAX_CANDIDATES_SHOWN = 10


def format_result(result: Any) -> str:
    """Return the report, scores, best candidates and output files in `result` as text."""
    if not isinstance(result, dict):
        return str(result)
    lines = [str(result["report"])]
    for name, scores in result.get("scores", {}).items():
        folds = " ".join(f"{score:.4f}" for score in scores)
        name = result["metric"] if name == "score" else name
        lines.append(f"{name}: {np.mean(scores):.4f} +/- {np.std(scores):.4f} (folds: {folds})")
    candidates = sorted(result.get("candidates", ()), key=_get_sort_key)[:_MAX_CANDIDATES_SHOWN]
    lines += [f"mean {result['metric']} of the best candidates:"] if candidates else []
    lines += [f"{_get_mean_score(row):.4f}  {row['params']}" for row in candidates]
    if "metrics" in result:
        table = pd.DataFrame.from_dict(result["metrics"], "index")
        lines += ["", table.to_string(float_format="{:.4f}".format), ""]
    if result.get("pos_label") is not None:
        lines.append(f"positive class: {result['pos_label']!r}")
    if "best_params" in result:
        lines.append(f"best: {result['best_params']}")
    lines += [f"saved {result[name]}" for name in ("model", "output") if result.get(name)]
    return "\n".join(lines)


def _get_mean_score(candidate: dict[str, Any]) -> float:
    return float(next(value for name, value in candidate.items() if name.startswith("mean_")))


def _get_sort_key(candidate: dict[str, Any]) -> tuple[int, float]:
    return -candidate.get("iter", 0), np.nan_to_num(-_get_mean_score(candidate), nan=np.inf)
