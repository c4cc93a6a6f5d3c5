"""The arguments of `foldwise recommend` and `foldwise study`."""

from argparse import ArgumentParser, BooleanOptionalAction

from foldwise.flows.deployment.descriptions import DESCRIPTIONS

COMMANDS = ("recommend", "study")
_CLASSIFIER_HELP = (
    "RandomForestClassifier, LogisticRegression, KNeighborsClassifier, Perceptron, SVC, "
    "GaussianNB, or any other as my.py:NAME."
)
_SEED_HELP = "Seed for sampling and for the steps (0)."


def add_recommend(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="+", help=DESCRIPTIONS["data"])
    add("--target", required=True, metavar="COLUMN", help="Column of class labels.")
    add("--classifier", required=True, metavar="NAME", help=_CLASSIFIER_HELP)
    add("--budget", type=float, metavar="SECONDS", help="Time for trials (20); 0 skips them.")
    add("--study", dest="studies", action="append", metavar="DIRECTORY", help="Also use a study.")
    add("--shipped", action=BooleanOptionalAction, help="Use the study that foldwise includes.")
    add("--random-state", type=int, metavar="SEED", help=_SEED_HELP)
    add("--output", help="Train the recommended pipeline and save it to this file.")


def add_study(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIRECTORY", help="Contains one file or subdirectory per data set.")
    add("--target", metavar="COLUMN", help="Column of class labels (target).")
    add("--output", default="study", help="Directory for the tables and the report (study).")
    add("--rows", type=int, metavar="N", help="Rows to sample from each data set (1500).")
    add("--pipeline-seconds", type=float, metavar="SECONDS", help="CPU time per pipeline (10).")
    add("--pipeline-memory", metavar="SIZE", help="Memory limit per pipeline (1GB).")
    add("--random-state", type=int, metavar="SEED", help=_SEED_HELP)
