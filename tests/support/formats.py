"""The same rows in each of the formats that foldwise reads."""

import json


def write_format(frame, directory, data_format):
    """Return `frame` as data in `data_format`. Files are written to `directory`."""
    path = directory / f"data.{data_format}"
    match data_format:
        case "csv":
            frame.to_csv(path, index=False)
        case "jsonl":
            # `DataFrame.to_json` would round floats.
            records = frame.astype(object).where(frame.notna(), None).to_dict("records")
            path.write_text("".join(json.dumps(record, default=str) + "\n" for record in records))
        case "parquet":
            frame.to_parquet(path)
        case "iterable":
            return (frame[start : start + 100] for start in range(0, len(frame), 100))
        case "frame":
            return frame
    return path
