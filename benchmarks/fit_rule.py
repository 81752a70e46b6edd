"""Fit the rule for bars outside the calibration data, and judge it on families that it never saw.

``python fit_rule.py`` prints the figures of each family under a rule that was fitted on the other
five. With ``--write``, it also fits on all six and writes ase_uq/uncertainty/rule.json. From an
empty cache it takes about an hour. Delete ``cache/signals-*`` after changing a signal.
"""

import json
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import DOCS
from corpus import FAMILY, SYSTEMS, models
from corpus.dynamics import TOLERANCE
from corpus.fitting import fitted_guard, fitted_terms, guarded
from corpus.judging import Judged, figures
from corpus.measuring import INSIDE, Measured, Rows, Watched, measured
from matplotlib.figure import Figure

from ase_uq.evaluation.metrics import pinball_loss
from ase_uq.uncertainty.rule import OUTPUTS, SIZES, Formula

RULE = Path(__file__).parents[1] / "ase_uq" / "uncertainty" / "rule.json"
ENERGY_ERROR, FORCE_ERROR, MEAN, FORCE = SIZES
FAR = (0.98, "root")
NEAR = (0.8, "root")
STEEP = (0.98, "square")
"""A near edge only widens a few atoms' force bars. It would widen too many energy bars."""
NEW_SIZE = [("larger_cell", MEAN), ("other_molecule", MEAN)]


def form(needs: list[str], signals: dict, **terms: list[tuple[str, str]]) -> Formula:
    """Return a formula whose weights are yet to be fitted."""
    signals |= {name: STEEP for name, _ in NEW_SIZE}
    unfitted = {output: [(*term, 1.0) for term in terms[output] + NEW_SIZE] for output in OUTPUTS}
    return Formula(needs, signals, unfitted)


OLD_FORCES = [("mahalanobis", FORCE_ERROR), ("atom_mahalanobis", FORCE), ("atom_nearest", MEAN)]
OLD_SIGNALS = {"mahalanobis": FAR, "atom_mahalanobis": FAR, "atom_nearest": NEAR}
FORMS = {
    "format 3": form(
        ["surroundings", "bonds", "shells"],
        dict.fromkeys(("surroundings", "shell_change", "all_surroundings", "drift"), FAR)
        | dict.fromkeys(("mahalanobis", "atom_mahalanobis"), FAR)
        | dict.fromkeys(("nearby_surroundings", "nearby_nearest"), NEAR)
        | {"bond_change": STEEP},
        forces=[
            ("nearby_surroundings", MEAN),
            ("nearby_nearest", MEAN),
            ("mahalanobis", FORCE_ERROR),
            ("bond_change", FORCE),
        ],
        energies=[
            ("all_surroundings", MEAN),
            ("drift", ENERGY_ERROR),
            ("mahalanobis", ENERGY_ERROR),
            ("bond_change", MEAN),
            ("shell_change", ENERGY_ERROR),
        ],
        virials=[
            ("all_surroundings", FORCE_ERROR),
            ("drift", FORCE),
            ("mahalanobis", ENERGY_ERROR),
            ("bond_change", FORCE),
        ],
        shares=[
            ("surroundings", MEAN),
            ("drift", MEAN),
            ("atom_mahalanobis", FORCE_ERROR),
            ("bond_change", FORCE),
            ("shell_change", ENERGY_ERROR),
        ],
        worst=[
            ("surroundings", MEAN),
            ("nearby_nearest", MEAN),
            ("mahalanobis", MEAN),
        ],
    ),
    "format 2": form(
        ["surroundings"],
        OLD_SIGNALS | {"surroundings": FAR, "drift": FAR},
        forces=[("surroundings", MEAN), *OLD_FORCES],
        energies=[("surroundings", MEAN), ("drift", FORCE_ERROR), ("mahalanobis", FORCE_ERROR)],
        virials=[("surroundings", MEAN), ("drift", FORCE), ("mahalanobis", FORCE_ERROR)],
        shares=[("surroundings", MEAN), ("drift", FORCE_ERROR), ("atom_mahalanobis", FORCE_ERROR)],
        worst=[("surroundings", MEAN), ("mahalanobis", MEAN), ("atom_mahalanobis", MEAN)],
    ),
    "format 1": form(
        [],
        dict(OLD_SIGNALS),
        forces=OLD_FORCES,
        energies=[("mahalanobis", FORCE_ERROR), ("atom_mahalanobis", MEAN)],
        virials=[("mahalanobis", MEAN), ("atom_mahalanobis", MEAN)],
        shares=[("mahalanobis", FORCE_ERROR), ("atom_mahalanobis", MEAN)],
        worst=[("mahalanobis", MEAN), ("atom_mahalanobis", MEAN)],
    ),
}
LEVELS = {"forces": 0.955, "energies": 0.95, "virials": 0.96, "shares": 0.95}
"""Of the pinball loss. The errors of one set go together, so it takes more than 90% of all errors
to cover most of the errors in most of the sets."""
CAUTION = {"format 3": (0.0, 1.0), "format 2": (0.015, 0.3), "format 1": (0.025, 0.0)}
"""What is added to those levels, and the cost of widening bars in distribution. A file with fewer
signals is held to the same coverage, and pays for it in width."""
Models = dict[tuple[str, str], Measured]


def sets_of(corpus: Models, output: str, families: Sequence[str]) -> list[tuple[str, str, Rows]]:
    """Return the family, the name and the rows of each set that has errors of this kind."""
    return [
        (FAMILY[name], label, rows)
        for (name, _), model in corpus.items()
        for (label, kind), rows in model.sets.items()
        if kind == output and FAMILY[name] in families
    ]


def runs_in(corpus: Models, families: Sequence[str]) -> list[tuple[str, Watched]]:
    chosen = [(FAMILY[name], model) for (name, _), model in corpus.items()]
    return [(family, run) for family, model in chosen if family in families for run in model.runs]


def fitted(kind: str, corpus: Models, families: Sequence[str]) -> Formula:
    formula = FORMS[kind]
    (caution, narrow) = CAUTION[kind]
    terms = {
        output: fitted_terms(
            formula, output, sets_of(corpus, output, families), level + caution, narrow
        )
        for output, level in LEVELS.items()
    }
    sets = sets_of(corpus, "forces", families)
    runs = runs_in(corpus, families)
    return replace(formula, terms=terms | {"worst": fitted_guard(formula, runs, sets)})


def judged(formula: Formula, output: str, rows: Rows) -> Judged:
    estimates = np.tensordot(rows.terms, formula.weights[OUTPUTS.index(output)], 2)
    return Judged(rows.errors, np.maximum(rows.conformal, estimates))


def rise(rows: Rows, with_rule: Judged) -> tuple[float, float]:
    """Return what the rule adds to the conformal bars' coverage in %, and to their pinball loss."""
    both = rows.conformal, with_rule.bars
    before, after = (np.mean(rows.errors <= bars) for bars in both)
    losses = [pinball_loss(rows.errors, bars, 0.1) for bars in both]
    return 100 * (after - before), losses[1] / losses[0]


def judge(kind: str, corpus: Models) -> dict[str, np.ndarray]:
    """Print the figures of each family that was left out. Return the true errors at its stops."""
    rules = {f: fitted(kind, corpus, [own for own in SYSTEMS if own != f]) for f in SYSTEMS}
    print(f"\n{kind}: sets with 80% covered (85%; 70% in a family), over 5 bars (1%), width (5)")
    for output in LEVELS:
        sets = [
            (family, judged(rules[family], output, rows))
            for family, label, rows in sets_of(corpus, output, list(SYSTEMS))
            if label != INSIDE
        ]
        print(f"  {output}: {figures([own for _, own in sets])}")
        for name in dict.fromkeys(family for family, _ in sets) if output in OUTPUTS[:2] else ():
            print(f"    {name}: {figures([own for family, own in sets if family == name])}")
    for output in OUTPUTS[:2]:
        inside = [own for own in sets_of(corpus, output, list(SYSTEMS)) if own[1] == INSIDE]
        rises = [rise(rows, judged(rules[family], output, rows)) for family, _, rows in inside]
        points, ratio = np.mean(rises, axis=0)
        print(f"  {output} in distribution: {points:+.1f} points, {ratio:.2f} of the pinball loss")
    reached = {}
    finished = {}
    for family, rule in rules.items():
        if runs := [run for _, run in runs_in(corpus, [family])]:
            reached[family], finished[family] = guarded(rule, runs)
    for name in (*reached, None):
        errors, ends = (
            own[name] if name else np.concatenate([*own.values()]) for own in (reached, finished)
        )
        print(
            f"  guard, {name or 'all'}: {np.sum(errors <= TOLERANCE)} of {len(errors)} heated runs "
            f"stop in time (90%), the median at {np.median(errors):.2f} eV/Å; {ends.sum()} of "
            f"{len(ends)} good runs finish (90%)"
        )
    return reached


def draw(reached: dict[str, np.ndarray]) -> None:
    figure = Figure(figsize=(7, 2.8), layout="constrained")
    panel = figure.subplots()
    rng = np.random.default_rng(0)
    for row, errors in enumerate(reached.values()):
        panel.plot(errors, row + rng.uniform(-0.2, 0.2, len(errors)), "o", color="C0", alpha=0.6)
    panel.axvline(TOLERANCE, color="C3", ls="--", lw=1)
    panel.set_yticks(range(len(reached)), list(reached))
    panel.set(xlabel="largest true force error before the stop (eV/Å)", xlim=(0, None))
    panel.text(
        TOLERANCE, 1.02, "tolerance", color="C3", ha="center", transform=panel.get_xaxis_transform()
    )
    figure.savefig(DOCS / "guard-trade-off.png", dpi=110)


def main(write: bool) -> None:
    everything = {model: measured(*model, list(FORMS.values())) for model in models()}
    formulas = []
    for index, kind in enumerate(FORMS):
        corpus = {model: kinds[index] for model, kinds in everything.items()}
        reached = judge(kind, corpus)
        formulas.append(fitted(kind, corpus, list(SYSTEMS)).todict())
        if write and not index:
            draw(reached)
    if write:
        text = json.dumps(formulas, indent=2)
        text = re.sub(r"\[[^][{}]+\]", lambda row: json.dumps(json.loads(row[0])), text)  # one line
        RULE.write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(write=sys.argv[1:] == ["--write"])
