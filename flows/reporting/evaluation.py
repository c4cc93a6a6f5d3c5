"""The result of `evaluate`: its table, its plots and its HTML page."""

import base64
import html
import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from sklearn import metrics
lazy import matplotlib
lazy from matplotlib import pyplot
lazy from matplotlib.figure import Figure
lazy from sklearn.calibration import CalibrationDisplay

from foldwise.backends.columnar.columns import Array
from foldwise.backends.errors import FoldwiseError
from foldwise.flows.reporting.report import format_html_table
from foldwise.monoids.metrics.curves import ClassCurves

# A label such as "$5 to $10" is text, and not a formula.
_PLOT_SETTINGS: Any = {"text.parse_math": False}
#: Above this many classes, no curves are computed.
MAX_CURVES = 20
_MAX_ANNOTATED_CLASSES, _MAX_PLOTTED_CLASSES = 12, 50
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>Evaluation</title>
<style>
body {{ font-family: sans-serif; margin: 2em; }}
td, th {{ padding: 0.2em 0.8em; text-align: right; }}
td:first-child, th:first-child {{ text-align: left; }}
img {{ max-width: 100%; width: 32em; }}
</style>
<h1>Evaluation</h1><p>{summary}</p>{table}<p>{images}</p></html>
"""


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Result of `foldwise.evaluate`. Print it for the table; a notebook also shows the plots.

    Each plot method takes matplotlib axes, or creates them, and returns scikit-learn's display.
    With more than two classes, a curve of each class against the rest is drawn, and a list of
    displays is returned.

    Attributes
    ----------
    scores : DataFrame
        A row per metric. The column "model" has its value, and "constant" that of always predicting
        the mean, or the class frequencies, of these rows. Errors and losses are positive.
    data : str
        Name of the data source.
    rows : int
        Number of rows that were scored.
    confusion_matrix : ndarray or None
        For a classifier, the count of each true label (row) and predicted label (column).
    labels : ndarray or None
        The labels of its rows and columns.
    pos_label : object
        The positive class of a binary classifier, and otherwise None.
    """

    scores: pd.DataFrame
    data: str
    rows: int
    confusion_matrix: Array | None = None
    labels: Array | None = None
    pos_label: Any = None
    curves: Mapping[Any, ClassCurves] = field(default_factory=dict, repr=False)
    #: The true and the predicted values of a regressor on a sample of the rows.
    sample: tuple[Array, Array] | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return f"{self._summarize()}\n\n{self.scores.to_string(float_format='{:.4f}'.format)}"

    def plot_confusion_matrix(self, ax: Any = None) -> Any:
        """Draw `confusion_matrix` as a `ConfusionMatrixDisplay`."""
        if self.confusion_matrix is None:
            raise FoldwiseError("A confusion matrix needs a classifier with one target.")
        display = metrics.ConfusionMatrixDisplay(self.confusion_matrix, display_labels=self.labels)
        count, is_count = len(self.confusion_matrix), self.confusion_matrix.dtype.kind == "i"
        with matplotlib.rc_context(_PLOT_SETTINGS):
            return display.plot(
                ax=ax,
                cmap="Blues",
                include_values=count <= _MAX_ANNOTATED_CLASSES,
                values_format=",d" if is_count else ".3g",
                xticks_rotation="vertical" if count > 3 else "horizontal",
            )

    def plot_roc(self, ax: Any = None) -> Any:
        """Draw the ROC curve as a `RocCurveDisplay`."""

        def plot(curves: ClassCurves, axes: Any, is_last: bool, **names: Any) -> Any:
            rates = {"fpr": curves.false_positive_rates, "tpr": curves.recalls}
            display = metrics.RocCurveDisplay(**rates, roc_auc=self._get_score("roc_auc"), **names)
            return display.plot(axes, plot_chance_level=is_last)

        return self._plot_curves(plot, ax)

    def plot_precision_recall(self, ax: Any = None) -> Any:
        """Draw the precision against the recall as a `PrecisionRecallDisplay`."""

        def plot(curves: ClassCurves, axes: Any, is_last: bool, **names: Any) -> Any:
            display = metrics.PrecisionRecallDisplay(
                curves.precisions[::-1],
                curves.recalls[::-1],
                average_precision=self._get_score("average_precision"),
                prevalence_pos_label=curves.prevalence,
                **names,
            )
            return display.plot(axes, plot_chance_level=self.pos_label is not None)

        return self._plot_curves(plot, ax)

    def plot_calibration(self, ax: Any = None) -> Any:
        """Draw the fraction of positives in ten bins of probability as a `CalibrationDisplay`."""

        def plot(curves: ClassCurves, axes: Any, is_last: bool, **names: Any) -> Any:
            if curves.calibration is None:
                raise FoldwiseError("A calibration curve needs a model with predict_proba.")
            fractions, probabilities = curves.calibration
            return CalibrationDisplay(fractions, probabilities, None, **names).plot(ax=axes)

        return self._plot_curves(plot, ax)

    def plot_residuals(self, ax: Any = None, target_index: int = 0) -> Any:
        """Draw the residuals of 1,000 sampled rows as a `PredictionErrorDisplay`."""
        if self.sample is None:
            raise FoldwiseError("A plot of residuals needs a regressor.")
        true, predicted = (values[:, target_index] for values in self.sample)
        display = metrics.PredictionErrorDisplay(y_true=true, y_pred=predicted)
        return display.plot(ax, scatter_kwargs={"alpha": 0.3, "s": 12})

    def to_html(self) -> str:
        """Return a self-contained page with the table and every plot that applies."""
        return _PAGE.format(**self._render_parts())

    def _repr_html_(self) -> str:
        return '<div class="mathjax_ignore"><p>{summary}</p>{table}{images}</div>'.format(
            **self._render_parts()
        )

    def _summarize(self) -> str:
        positive = "" if self.pos_label is None else f", positive class {self.pos_label!r}"
        return f"Scores on {self.data} ({self.rows:,} rows{positive})"

    def _get_score(self, name: str) -> float | None:
        return None if self.pos_label is None else self.scores["model"].get(name)

    def _plot_curves(self, plot: Callable[..., Any], ax: Any) -> Any:
        if not self.curves:
            raise FoldwiseError(
                "This plot needs a classifier with predict_proba or decision_function, and at most "
                f"{MAX_CURVES} classes."
            )
        with matplotlib.rc_context(_PLOT_SETTINGS):
            axes = pyplot.subplots()[1] if ax is None else ax
            if self.pos_label is not None:
                return plot(
                    self.curves[self.pos_label], axes, True, name="Model", pos_label=self.pos_label
                )
            return [
                plot(curves, axes, index == len(self.curves), name=f"Class {label}")
                for index, (label, curves) in enumerate(self.curves.items(), 1)
            ]

    def _iter_plots(self) -> Iterator[tuple[str, Callable[[Any], Any]]]:
        if self.labels is not None and len(self.labels) <= _MAX_PLOTTED_CLASSES:
            yield "Confusion matrix", self.plot_confusion_matrix
        if self.curves:
            yield "ROC curve", self.plot_roc
            yield "Precision and recall", self.plot_precision_recall
        if any(curves.calibration is not None for curves in self.curves.values()):
            yield "Calibration", self.plot_calibration
        if self.sample is not None:
            yield "Residuals", self.plot_residuals

    def _render_parts(self) -> dict[str, str]:
        rows = ([name, *map("{:.4f}".format, values)] for name, values in self.scores.iterrows())
        return {
            "summary": html.escape(self._summarize()),
            "table": format_html_table(["metric", *self.scores], rows),
            "images": "".join(_render_image(title, plot) for title, plot in self._iter_plots()),
        }


def _render_image(title: str, plot: Callable[[Any], Any]) -> str:
    with matplotlib.rc_context(_PLOT_SETTINGS), io.BytesIO() as file:
        figure = Figure((5.5, 4.6), layout="constrained")  # not through pyplot, which would keep it
        plot(figure.add_subplot(title=title))
        figure.savefig(file, format="png")
        return f'<img alt="{title}" src="data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}">'
