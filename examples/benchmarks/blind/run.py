"""Run nnrnn's checker on every case, and count its verdicts by form."""

import argparse
from collections import Counter, defaultdict

import torch
from cases import CASES, FORMS

import nnrnn

OUTCOMES = "caught", "missed", "passed", "false alarms", "inconclusive", "crashed"
SCORES = {
    (True, "fail"): "caught",
    (True, "pass"): "missed",
    (True, "inconclusive"): "inconclusive",
    (False, "fail"): "false alarms",
    (False, "pass"): "passed",
    (False, "inconclusive"): "inconclusive",
}


def check(form, subject, seed):
    target, inputs, parameters = subject
    nnrnn.testing.numerics.problem.SEED = seed
    if form == "gradient":
        return nnrnn.check_gradient(target, *inputs)
    if form == "object":
        return nnrnn.check_object(target, *inputs, parameters=parameters)
    if form == "backward":
        return nnrnn.check_backward(*target, *inputs, cache=True)
    return nnrnn.gradcheck(target, *inputs)


def outcome_of(case, seed):
    """The outcome, and for a crash the first line of its error."""
    subject = case.build()
    try:
        try:
            report = check(case.form, subject, seed)
        except nnrnn.CheckError as error:
            report = error.report
        return SCORES[case.bug, report.verdict], ""
    except Exception as error:
        return "crashed", f"  {type(error).__name__}: {error}".splitlines()[0][:120]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="run on seeds 0 to SEEDS - 1")
    parser.add_argument("--form", choices=FORMS, action="append", help="only this form")
    options = parser.parse_args()
    torch.set_num_threads(1)
    forms = [form for form in FORMS if form in (options.form or FORMS)]
    counts, names = defaultdict(Counter), defaultdict(Counter)
    for case in (case for case in CASES if case.form in forms):
        for seed in range(options.seeds):
            outcome, detail = outcome_of(case, seed)
            counts[case.form][outcome] += 1
            counts["all"][outcome] += 1
            names[outcome][f"{case.name} ({case.form}){detail}"] += 1

    print(f"{'form':10}" + "".join(f"{outcome:>14}" for outcome in OUTCOMES))
    for form in (*forms, "all"):
        print(f"{form:10}" + "".join(f"{counts[form][outcome]:14}" for outcome in OUTCOMES))
    for outcome in ("missed", "false alarms", "inconclusive", "crashed"):
        if names[outcome]:
            print(f"\n{outcome.capitalize()}:")
        for name, count in names[outcome].items():
            print(f"  {count} of {options.seeds} seeds  {name}")


if __name__ == "__main__":
    main()
