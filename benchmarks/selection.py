"""Evaluate the preprocessor recommendations.

python benchmarks/selection.py agents          the paper's agents, from the shipped study
python benchmarks/selection.py race CORPUS     recommend, against 5-fold CV of all nine choices
python benchmarks/selection.py large           recommend on 4.9 million rows, as a whole process

CORPUS is the directory from which the shipped study was made.
"""

import argparse
import base64
import json
import subprocess
import sys
import tempfile
import time
import warnings
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import tables
from processes import LAUNCHER
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_limits

import foldwise as fw
from foldwise.flows.runtime.options import Options
from foldwise.selection import candidates, report
from foldwise.selection.agents import (
    AGENTS,
    MEASURE_SIGNS,
    estimate_ratio,
    simulate_agents,
    split_families,
)
from foldwise.selection.candidates import CHOICES, CLASSIFIERS
from foldwise.selection.corpus import list_datasets
from foldwise.selection.study_results import compute_regrets

DOCS = Path(__file__).parents[1] / "docs"


def is_development_family(family):
    """Return whether `family` is in the half on which the selection constants were chosen."""
    return zlib.crc32(family.encode()) % 2 == 0


def iter_subsets(tasks):
    is_development = tasks.family.map(is_development_family)
    for title, part in (
        ("all", tasks),
        ("development", tasks[is_development]),
        ("test", tasks[~is_development]),
    ):
        if len(part):
            print(f"\n{title} families ({part.family.nunique()}), {len(part)} tasks")
            yield part


def print_ratio(label, numerators, denominators, tasks, style=".2%"):
    print(f"  {label:52} {estimate_ratio(numerators, denominators, tasks.family):{style}}")


def report_agents(figures):
    study = fw.Study.load()
    print(
        report.render_overview(study),
        report.render_improvements(study),
        report.render_accuracy_changes(study),
        sep="\n\n",
    )
    for tasks in iter_subsets(simulate_agents(study)):
        for agent in AGENTS:
            print_ratio(f"regret of {agent}", tasks[agent], 1, tasks)
        for agent in ("Oracle", "Metamodel"):
            print_ratio(f"{agent} against Mode", tasks[agent], tasks.Mode, tasks, ".2f")
        for measure in MEASURE_SIGNS:
            correct, majority = tasks[f"{measure} metamodel"], tasks[f"{measure} majority"]
            for label, fraction in (
                ("metamodel", correct),
                ("majority", majority),
                ("lead", correct - majority),
            ):
                print_ratio(f"predictions of {measure}: {label}", fraction, 1, tasks, ".1%")
    for stage, image in report.render_time_figures(study).items() if figures else ():
        svg = base64.b64decode(image.rpartition("base64,")[2].rstrip(")"))
        (DOCS / f"preprocessor-{stage}-time.svg").write_bytes(svg)


def report_recommend(corpus, trials, tuning):
    """Run `recommend` on every task, and the full trial on a seeded sample of `trials` tasks."""
    study = fw.Study.load()
    tasks = simulate_agents(study)
    tasks = tasks if tuning else tasks[~tasks.family.map(is_development_family)]
    tasks = tasks.sample(frac=1, random_state=0).to_dict("records")
    with tempfile.TemporaryDirectory() as store, threadpool_limits(1):
        evaluator = ChoiceEvaluator(study, corpus, store)
        for train_study, test_study in split_families(study):
            for task in tasks:
                if task["family"] in test_study.datasets.family.values:
                    task |= evaluator.recommend(task["dataset"], task["classifier"], train_study)
                    print(json.dumps(task), file=sys.stderr, flush=True)
        for task in tasks[:trials]:
            task |= evaluator.run_full_trial(task["dataset"], task["classifier"])
            print(json.dumps(task), file=sys.stderr, flush=True)
    print_summary(pd.DataFrame(tasks))


class ChoiceEvaluator:
    """Choose on the study's training rows, and score the choice by the study's test accuracies."""

    def __init__(self, study, corpus, store):
        self.corpus = {member.name: member for member in list_datasets(corpus, "target")}
        self.sampling = study.settings["rows"], study.settings["random_state"], Options(store=store)
        self.datasets = study.datasets.reset_index().set_index("dataset")
        self.regrets, self.accuracy = (
            compute_regrets(study.accuracy()),
            study.get_measure("test_accuracy"),
        )
        self.training, self.warm = {}, set()

    def recommend(self, dataset, classifier, train_study):
        if dataset not in self.training:
            self.training[dataset] = self.corpus[dataset].sample_and_split(*self.sampling)[0]
        run_recommend = partial(
            fw.recommend,
            candidates.clone_with_seed(CLASSIFIERS[classifier](), 0),
            self.training[dataset],
            target="target",
            studies=[train_study],
            shipped=False,
            orchestrate=False,
        )
        # A process fits each metamodel once, so that is timed apart.
        timings = {}
        if (train_study, classifier) not in self.warm:
            self.warm.add((train_study, classifier))
            cold, warm = (_time_call(run_recommend, budget=0)[1] for _ in range(2))
            timings["metamodel seconds"] = cold - warm
        recommendation, timings["recommend seconds"] = _time_call(run_recommend)
        offset = self.datasets.offset[dataset]
        assert np.isclose(recommendation.metafeatures["offset"], offset, 1e-4), (
            "not the study's split"
        )
        choice = CHOICES.index(recommendation.ranking.index[0])
        regret = self.regrets[self._get_index(dataset, classifier)][choice]
        return {"recommend": regret, "fits": int(recommendation.ranking.rounds.sum()), **timings}

    def run_full_trial(self, dataset, classifier):
        """Cross-validate all choices that finished in the study, without timing the cleaning."""
        _, split = self.corpus[dataset].prepare_split(*self.sampling)
        index = self._get_index(dataset, classifier)
        model = candidates.clone_with_seed(CLASSIFIERS[classifier](), 0)
        started = time.process_time()
        finished = np.flatnonzero(~np.isnan(self.accuracy[index]))
        best = max(finished, key=lambda choice: _score_choice(CHOICES[choice], model, split))
        return {"trial": self.regrets[index][best], "trial seconds": time.process_time() - started}

    def _get_index(self, dataset, classifier):
        return self.datasets["index"][dataset], list(CLASSIFIERS).index(classifier)


def _time_call(run_recommend, **keywords):
    with tempfile.TemporaryDirectory() as empty:
        started = time.process_time()
        return run_recommend(store=empty, **keywords), time.process_time() - started


def _score_choice(choice, classifier, split):
    pipeline = make_pipeline(candidates.make_preprocessor(choice, 0), classifier)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    try:
        return np.nan_to_num(cross_val_score(pipeline, split.X, split.y, cv=folds)).mean()
    except ValueError:  # every fold failed
        return 0


def print_summary(measured):
    for tasks in iter_subsets(measured):
        for agent in ("Mode", "Metamodel", "recommend"):
            print_ratio(f"regret of {agent}", tasks[agent], 1, tasks)
        print_ratio("recommend against Mode", tasks.recommend, tasks.Mode, tasks, ".2f")
        print_ratio("fits in a race", tasks.fits, 1, tasks, ".1f")
        fitting = measured["metamodel seconds"].mean()
        print(f"  {'CPU seconds to fit a metamodel':52} {fitting:.2f}")
        if "trial" not in tasks or not len(tasks := tasks.dropna(subset="trial")):
            continue
        print(f"  on the {len(tasks)} tasks with a full trial:")
        for agent in ("Mode", "recommend", "trial"):
            print_ratio(f"regret of {agent}", tasks[agent], 1, tasks)
        print_ratio("regret of recommend less the trial's", tasks.recommend - tasks.trial, 1, tasks)
        recommend_seconds, trial = tasks["recommend seconds"], tasks["trial seconds"]
        print_ratio("CPU seconds of the trial", trial, 1, tasks, ".2f")
        print_ratio("CPU seconds of recommend", recommend_seconds, 1, tasks, ".2f")
        print_ratio("CPU time against the trial's", recommend_seconds, trial, tasks, ".2f")
        print_ratio(
            "the same if every call fitted the metamodel",
            recommend_seconds + fitting,
            trial,
            tasks,
            ".2f",
        )
        print(f"  {'the same for the median task':52} {(recommend_seconds / trial).median():.2f}")
        for name, part in tasks.groupby("classifier"):
            seconds = part["recommend seconds"], part["trial seconds"]
            print_ratio(f"the same for {name}", *seconds, part, ".2f")


def time_large_table(table, classifier, memory):
    with tempfile.TemporaryDirectory() as store:
        options = f"--target label --classifier {classifier} --memory {memory} --store {store}"
        arguments = ["recommend", tables.get_csv(table), *options.split()]
        command = [sys.executable, "-m", "foldwise", *arguments]
        process = subprocess.run(
            [sys.executable, "-S", "-c", LAUNCHER, *command],
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        )
    *lines, usage = process.stdout.splitlines()
    seconds, peak = json.loads(usage)
    print(*lines, f"\n{seconds:.1f} s, peak {peak / 1e6:.0f} MB", sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    modes = parser.add_subparsers(dest="mode", required=True)
    modes.add_parser("agents").add_argument(
        "--figures", action="store_true", help="redraw the docs'"
    )
    mode = modes.add_parser("race")
    mode.add_argument("corpus")
    mode.add_argument(
        "--trials", type=int, default=10**6, help="tasks that get the full trial (all)"
    )
    mode.add_argument("--tuning", action="store_true", help="include the development families")
    mode = modes.add_parser("large")
    mode.add_argument("--table", default="generated", choices=("generated", "million", "kdd"))
    mode.add_argument("--classifier", default="LogisticRegression")
    mode.add_argument("--memory", default="1GB")
    settings = vars(parser.parse_args())
    warnings.simplefilter("ignore")
    {"agents": report_agents, "race": report_recommend, "large": time_large_table}[
        settings.pop("mode")
    ](**settings)
