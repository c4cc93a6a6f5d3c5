"""Classification of late flights: the scikit-learn objects that every interface is given."""

from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import RidgeClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

TARGET = CLASSES = "late"
NUMBERS = ["month", "day", "hour", "dep_time", "dep_delay", "distance"]
TEXT = ["carrier", "origin"]

columns = ColumnTransformer(
    [
        ("numbers", make_pipeline(SimpleImputer(), StandardScaler()), NUMBERS),
        ("text", OneHotEncoder(handle_unknown="ignore"), TEXT),
    ],
    sparse_threshold=0,
)
pipeline = Pipeline([("columns", columns), ("model", RidgeClassifier())])
grid = {"model__alpha": [1, 1_000, 1_000_000]}
classifier = GaussianNB()
