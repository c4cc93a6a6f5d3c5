"""Regression of diamond prices, with quantile and rank steps at which scikit-learn is fast."""

from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.linear_model import Ridge
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OrdinalEncoder, RobustScaler
from sklearn.tree import DecisionTreeClassifier

TARGET, CLASSES = "price", "cut"
NUMBERS = ["carat", "depth", "table", "x", "y", "z"]
TEXT = ["cut", "color", "clarity"]

columns = ColumnTransformer(
    [("numbers", RobustScaler(), NUMBERS), ("text", OrdinalEncoder(), TEXT)]
)
pipeline = Pipeline(
    [("columns", columns), ("select", SelectKBest(f_regression, k=7)), ("model", Ridge())]
)
grid = {"select__k": [3, 6, 9]}
classifier = DecisionTreeClassifier(max_depth=6, random_state=0)
