"""Monoid summaries, and the operators and metrics that are built from them.

The first paper's terms are defined in `monoid` (monoid, `combine`), `operator` (`to_monoid` or
lift, `from_monoid` or lower, convergent), `fallback` (`partial_fit` and pretrained operators),
`metrics` (metric monoids), `estimators` (BatchedBagging, Project) and `relational` (Table 4).
"""
