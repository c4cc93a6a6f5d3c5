"""The private API of scikit-learn.

The imports are lazy, so importing one name from this module loads only the subpackage that
defines it. The registry checks `PRIVATE_ATTRIBUTES` whenever it loads a family of operators.
"""

lazy from sklearn._loss import HalfBinomialLoss
lazy from sklearn._loss.link import LogLink
lazy from sklearn.calibration import _CLASSIFIER_RESPONSE_METHODS as CALIBRATION_METHODS
lazy from sklearn.calibration import _CalibratedClassifier as CalibratedClassifier
lazy from sklearn.calibration import _ensure_logits as convert_to_logits
lazy from sklearn.calibration import _SigmoidCalibration as SigmoidCalibration
lazy from sklearn.calibration import _TemperatureScaling as TemperatureScaling
lazy from sklearn.cluster._agglomerative import _hc_cut as cut_tree
lazy from sklearn.cluster._kmeans import _labels_inertia as compute_labels_inertia
lazy from sklearn.cluster._kmeans import _mini_batch_step as run_minibatch_step
lazy from sklearn.decomposition._fastica import _cube as cube
lazy from sklearn.decomposition._fastica import _exp as exp
lazy from sklearn.decomposition._fastica import _logcosh as logcosh
lazy from sklearn.decomposition._pca import _infer_dimension as infer_dimension
lazy from sklearn.ensemble._bagging import _generate_indices as generate_indices
lazy from sklearn.ensemble._bootstrap import _get_n_samples_bootstrap as count_bootstrap_rows
lazy from sklearn.ensemble._gb import _init_raw_predictions as compute_initial_scores
lazy from sklearn.ensemble._hist_gradient_boosting._binning import _map_to_bins as map_to_bins
lazy from sklearn.ensemble._hist_gradient_boosting._gradient_boosting import (
    _update_raw_predictions as add_leaf_values,
)
lazy from sklearn.ensemble._hist_gradient_boosting.binning import (
    _find_binning_thresholds as find_thresholds,
)
lazy from sklearn.ensemble._hist_gradient_boosting.common import HISTOGRAM_DTYPE
lazy from sklearn.ensemble._hist_gradient_boosting.grower import TreeGrower
lazy from sklearn.ensemble._hist_gradient_boosting.histogram import HistogramBuilder
lazy from sklearn.ensemble._hist_gradient_boosting.splitting import Splitter
lazy from sklearn.feature_extraction._hashing_fast import transform as hash_features
lazy from sklearn.feature_selection._base import _get_feature_importances as get_feature_importances
lazy from sklearn.impute._base import _safe_min as safe_min
lazy from sklearn.linear_model._base import make_dataset
lazy from sklearn.linear_model._coordinate_descent import _alpha_grid as compute_alpha_grid
lazy from sklearn.linear_model._stochastic_gradient import _get_plain_sgd_function as get_sgd_loop
lazy from sklearn.metrics._scorer import _Scorer as Scorer
lazy from sklearn.model_selection._split import _CVIterableWrapper as CVIterableWrapper
lazy from sklearn.model_selection._split import _validate_shuffle_split as count_split_rows
lazy from sklearn.model_selection._validation import _enforce_prediction_order as align_classes
lazy from sklearn.model_selection._validation import _score as call_scorer
lazy from sklearn.model_selection._validation import _translate_train_sizes as resolve_train_sizes
lazy from sklearn.model_selection._validation import (
    _warn_or_raise_about_fit_failures as warn_about_fit_failures,
)
lazy from sklearn.neural_network._stochastic_optimizers import AdamOptimizer, SGDOptimizer
lazy from sklearn.tree._classes import CRITERIA_CLF, CRITERIA_REG, DENSE_SPLITTERS, SPARSE_SPLITTERS
lazy from sklearn.tree._tree import NODE_DTYPE, BestFirstTreeBuilder, DepthFirstTreeBuilder, Tree
lazy from sklearn.tree._utils import SPLIT_CATEGORICAL_BITSET, SPLIT_CATEGORICAL_HASH, SPLIT_NUMERIC
lazy from sklearn.tree._utils import _py_mix_uint32 as mix_uint32
lazy from sklearn.utils._metadata_requests import COMPOSITE_METHODS, WARN
lazy from sklearn.utils._param_validation import HasMethods, Interval, StrOptions
lazy from sklearn.utils.extmath import _approximate_mode as approximate_mode
lazy from sklearn.utils.validation import _check_categorical_features as check_categorical_features
lazy from sklearn.utils.validation import _check_feature_names as check_feature_names
lazy from sklearn.utils.validation import _check_feature_names_in as check_feature_names_in
lazy from sklearn.utils.validation import _check_monotonic_cst as check_monotonic_constraints
lazy from sklearn.utils.validation import _check_response_method as check_response_method
lazy from sklearn.utils.validation import _check_sample_weight as check_sample_weight

__all__ = [
    "CALIBRATION_METHODS",
    "COMPOSITE_METHODS",
    "CRITERIA_CLF",
    "CRITERIA_REG",
    "DENSE_SPLITTERS",
    "HISTOGRAM_DTYPE",
    "NODE_DTYPE",
    "SPARSE_SPLITTERS",
    "SPLIT_CATEGORICAL_BITSET",
    "SPLIT_CATEGORICAL_HASH",
    "SPLIT_NUMERIC",
    "WARN",
    "AdamOptimizer",
    "BestFirstTreeBuilder",
    "CVIterableWrapper",
    "CalibratedClassifier",
    "DepthFirstTreeBuilder",
    "HalfBinomialLoss",
    "HasMethods",
    "HistogramBuilder",
    "Interval",
    "LogLink",
    "SGDOptimizer",
    "Scorer",
    "SigmoidCalibration",
    "Splitter",
    "StrOptions",
    "TemperatureScaling",
    "Tree",
    "TreeGrower",
    "add_leaf_values",
    "align_classes",
    "approximate_mode",
    "call_scorer",
    "check_categorical_features",
    "check_feature_names",
    "check_feature_names_in",
    "check_monotonic_constraints",
    "check_response_method",
    "check_sample_weight",
    "compute_alpha_grid",
    "compute_initial_scores",
    "compute_labels_inertia",
    "convert_to_logits",
    "count_bootstrap_rows",
    "count_split_rows",
    "cube",
    "cut_tree",
    "exp",
    "find_thresholds",
    "generate_indices",
    "get_feature_importances",
    "get_sgd_loop",
    "hash_features",
    "infer_dimension",
    "logcosh",
    "make_dataset",
    "map_to_bins",
    "mix_uint32",
    "resolve_train_sizes",
    "run_minibatch_step",
    "safe_min",
    "warn_about_fit_failures",
]

PRIVATE_ATTRIBUTES = {
    "sklearn.base:BaseEstimator": "_validate_params",
    "sklearn.calibration:CalibratedClassifierCV": "_get_estimator",
    "sklearn.compose:TransformedTargetRegressor": "_get_regressor _training_dim",
    "sklearn.ensemble:StackingClassifier": (
        "_concatenate_predictions _validate_estimators _validate_final_estimator"
    ),
    "sklearn.feature_selection:SelectFromModel": "_check_max_features",
    "sklearn.linear_model:LogisticRegressionCV": "_C_ _Cs_ _get_scorer",
    "sklearn.model_selection:GridSearchCV": "_check_refit_for_multimetric _get_scorers _select_best_index",
    "sklearn.model_selection:TunedThresholdClassifierCV": (
        "_curve_scorer _get_curve_scorer _get_response_method"
    ),
    "sklearn.preprocessing:PowerTransformer": "_scaler",
    "sklearn.cluster:FeatureAgglomeration": "_n_features_out",
    "sklearn.cluster:KMeans": "_n_init _tol",
    "sklearn.cluster:MiniBatchKMeans": (
        "_batch_size _counts _ewa_inertia _mini_batch_convergence _random_reassign"
    ),
    "sklearn.compose:ColumnTransformer": (
        "_remainder _transformer_to_input_indices _validate_transformers"
    ),
    "sklearn.decomposition:FastICA": "_unmixing",
    "sklearn.discriminant_analysis:LinearDiscriminantAnalysis": "_max_components",
    "sklearn.feature_extraction.text:TfidfVectorizer": "_tfidf",
    "sklearn.impute:SimpleImputer": "_fill_dtype",
    "sklearn.linear_model:SGDRegressor": (
        "_average_coef _average_intercept _get_l1_ratio _get_learning_rate_type _get_loss_function "
        "_get_penalty_type _more_validate_params _standard_coef _standard_intercept"
    ),
    "sklearn.linear_model:TweedieRegressor": "_base_loss",
    "sklearn.metrics._scorer:_Scorer": (
        "_accept_sample_weight _get_pos_label _kwargs _response_method _score_func _sign"
    ),
    "sklearn.naive_bayes:MultinomialNB": (
        "_check_alpha _update_class_log_prior _update_feature_log_prob"
    ),
    "sklearn.neural_network:MLPClassifier": (
        "_backprop _initialize _label_binarizer _optimizer _random_state"
    ),
    "sklearn.pipeline:FeatureUnion": "_validate_transformers",
    "sklearn.pipeline:Pipeline": "_parameter_constraints _validate_steps",
    "sklearn.preprocessing:FunctionTransformer": "_sklearn_output_config",
    "sklearn.preprocessing:OneHotEncoder": (
        "_check_X _fit _fit_infrequent_category_mapping _infrequent_enabled _infrequent_indices "
        "_map_infrequent_categories _n_features_outs _transform"
    ),
    "sklearn.preprocessing:PolynomialFeatures": "_combinations _max_degree _min_degree",
    "sklearn.preprocessing:KBinsDiscretizer": "_encoder",
    "sklearn.preprocessing:QuantileTransformer": "_transform_col",
    "sklearn.ensemble:BaggingRegressor": "_max_features _max_samples _n_samples _seeds",
    "sklearn.ensemble:GradientBoostingRegressor": "_loss",
    "sklearn.ensemble:HistGradientBoostingRegressor": (
        "_baseline_prediction _bin_mapper _check_early_stopping_scorer _check_interaction_cst "
        "_feature_subsample_rng _get_loss _get_small_trainset _in_fit _is_categorical_remapped "
        "_loss _predict_iterations _predictors _preprocessor _random_seed _scorer _should_stop "
        "_use_validation_data"
    ),
    "sklearn.ensemble:RandomForestRegressor": "_n_samples _n_samples_bootstrap _sample_weight",
    "sklearn.tree:DecisionTreeRegressor": "_prune_tree",
}
