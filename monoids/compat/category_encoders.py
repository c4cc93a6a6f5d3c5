"""The private API of category_encoders."""

from category_encoders.utils import BaseEncoder, build_min_group_map, convert_input

from foldwise.monoids.compat import check_attributes

__all__ = ["build_min_group_map", "convert_input", "join_composite"]

check_attributes(
    {
        "category_encoders.utils:BaseEncoder": (
            "_apply_composite_cols _apply_min_group_lumping _check_transform_inputs "
            "_determine_fit_columns _fit_min_group_lumping _join_composite "
            "_min_group_hooks_enabled _validate_min_group_params"
        ),
        "category_encoders:CatBoostEncoder": "_fit_column_map _mean",
        "category_encoders:CountEncoder": "_fit_count_encode",
        "category_encoders:JamesSteinEncoder": (
            "_train_beta _train_independent _train_log_odds_ratio _train_pooled"
        ),
        "category_encoders:LeaveOneOutEncoder": "_fit_column_map _mean",
        "category_encoders:MEstimateEncoder": "_train",
        "category_encoders:OrdinalEncoder": "_transform",
        "category_encoders:TargetEncoder": "_generate_inverted_hierarchy fit_target_encoding",
        "category_encoders:WOEEncoder": "_train",
    }
)

join_composite = BaseEncoder._join_composite
