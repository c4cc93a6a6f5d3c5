"""The pipeline that job.yaml and prefect.yaml train. Run this file to add a day of made-up data."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

pipeline = Pipeline(
    [
        (
            "columns",
            make_column_transformer(
                (make_pipeline(SimpleImputer(), StandardScaler()), ["months", "spend"]),
                (OneHotEncoder(handle_unknown="ignore"), ["plan"]),
            ),
        ),
        ("model", RidgeClassifier()),
    ]
)


def customers(day: int, rows: int = 5000) -> pd.DataFrame:
    random = np.random.default_rng(day)
    months, spend = random.integers(1, 60, rows), random.gamma(4, 10, rows).round(2)
    plan = random.choice(["basic", "plus", "family"], rows)
    risk = spend / 20 - months / 12 + (plan == "basic") + random.normal(size=rows)
    spend[random.random(rows) < 0.05] = np.nan
    return pd.DataFrame({"months": months, "spend": spend, "plan": plan, "left": risk > 0})


if __name__ == "__main__":
    directory = Path(__file__).parent / "data"
    (directory / "days").mkdir(parents=True, exist_ok=True)
    if not (day := len(list(directory.glob("days/*.csv")))):
        customers(10**6).to_csv(directory / "held-out.csv", index=False)
    customers(day).to_csv(directory / "days" / f"{day:04}.csv", index=False)
