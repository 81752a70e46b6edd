"""`IBUQPotential` beside `GMPPotential`: accuracy, coverage, and finding fluorine in QM9.

Its network is the GMP network of the same seed, so the bottleneck is added to the cached one.
Drift is in conservation.py, and times are in speed.py.
"""

import sys
from functools import partial

import numpy as np
from common import DATA, force_errors, load, report, shuffled, trained
from models import bottleneck, network
from sklearn.metrics import roc_auc_score
from splits import Study

from ase_uq import IBUQPotential, UncertainCalculator, read_dataset


def bars(name: str, seed: int) -> dict[str, float]:
    training, test = load(name)
    potential = bottleneck(name, seed)
    plain = network(name, seed=seed)
    errors = [abs(force_errors(own, test)).mean() for own in (potential, plain)]
    figures = {"force MAE over GMP's (target 1.25)": errors[0] / errors[1]}
    # Of silicon's 25 test frames, 19 give a quantile whose expected coverage is exactly 90%.
    size, splits = (19, 2000) if name == "silicon" else (200, 100)
    study = Study(UncertainCalculator(potential), training, test)
    own, constant = (study.means(method, size, splits) for method in ("deviation", "constant"))
    for kind, values in own.items():
        figures[f"{kind} coverage (target 90 ± 2)"] = values["coverage"]
        figures[f"{kind} rank correlation"] = values["rank"]
        figures[f"{kind} pinball over constant"] = values["pinball"] / constant[kind]["pinball"]
    if name == "acetylacetone":
        hot = read_dataset(DATA / "molecules/acac_test_600K.extxyz.gz")
        shifted = Study(study.calculator, None, test, hot).means("deviation", size)
        figures |= {f"{kind} coverage at 600 K": own["coverage"] for kind, own in shifted.items()}
    return figures


def fluorine(seed: int) -> dict[str, float]:
    molecules = shuffled("qm9")
    without = [atoms for atoms in molecules if 9 not in atoms.numbers]
    tests = without[-1000:], [atoms for atoms in molecules if 9 in atoms.numbers][:900]
    potential = IBUQPotential(seed=seed)
    potential = trained("qm9-no-fluorine-ibuq", potential, without[:20_000], max_steps=6000)[0]
    # The raw deviation knows nothing of which elements were trained on but their densities.
    found = [(potential.deviations(atoms), len(atoms)) for part in tests for atoms in part]
    truth = np.repeat([0, 1], list(map(len, tests)))
    return {
        "AUROC, deviation per atom (target 0.95)": roc_auc_score(
            truth, [own.energy[0] / size for own, size in found]
        ),
        "AUROC, lowest confidence": roc_auc_score(truth, [-d.confidence.min() for d, _ in found]),
    }


if __name__ == "__main__":
    for part in sys.argv[1:] or ("acetylacetone", "silicon", "qm9"):
        print(part)
        measure = fluorine if part == "qm9" else partial(bars, part)
        report(f"ibuq-potential-{part}", measure, centre=np.median)
