import pytest
from lightgbm import LGBMRegressor
from support.boosting import LIGHTGBM, assert_same_rounds, make_table
from support.jobs import run_job

import foldwise as fw


@pytest.mark.parametrize("is_fraction", [False, True])
def test_backends_stop_at_same_round(spark, is_fraction):
    training, held_out = (make_table(300, seed)[["x0", "x1", "amount"]] for seed in (0, 1))
    model = LGBMRegressor(early_stopping_round=3, **LIGHTGBM)
    validations = {"spark": spark.createDataFrame(held_out), "pandas": held_out}
    options = {"target": "amount", "rows": 150, "collect": False}
    actual, expected = (
        run_job(
            fw.fit,
            model,
            training,
            backend=backend,
            validation=0.3 if is_fraction else rows,
            **options,
        )
        for backend, rows in validations.items()
    )
    assert_same_rounds(actual, expected, held_out[["x0", "x1"]])
