import json
from dataclasses import replace
from html.parser import HTMLParser

import ase.io
import numpy as np
import pytest
from helpers import SEED, with_labels
from samples import off_by, rattled, strained_alloy
from scipy import stats
from uncertainty_toolbox import metrics_calibration, metrics_scoring_rule
from uncertainty_toolbox.metrics_accuracy import prediction_error_metrics

from ase_uq import AseUqWarning, InputError, evaluate, read_dataset
from ase_uq.evaluation import metrics


def test_the_metrics_agree_with_uncertainty_toolbox():
    rng = np.random.default_rng(SEED)
    sigmas = rng.uniform(0.5, 2, 400)
    errors = rng.standard_t(3, 400) * sigmas * 0.9
    peer = np.zeros(400), sigmas, errors
    radii = stats.norm.ppf(0.5 + metrics.LEVELS / 2)
    curve = np.mean(abs(errors) <= radii[:, None] * sigmas, axis=1)
    area = metrics.miscalibration_area(metrics.LEVELS, curve)
    assert area == pytest.approx(metrics_calibration.miscalibration_area(*peer))
    # The interval score is an affine function of the pinball loss of the absolute error.
    score = metrics_scoring_rule.interval_score(*peer, start_p=0.9, end_p=0.9, resolution=1)
    loss = metrics.pinball_loss(abs(errors), stats.norm.ppf(0.95) * sigmas, 0.1)
    assert 20 * (loss + 0.1 * abs(errors).mean()) == pytest.approx(score)


def test_an_evaluation_agrees_with_the_calculators_own_answers(calc, alloy_sets):
    test = alloy_sets[2][:80]
    labels = np.array([atoms.get_potential_energy() for atoms in test])
    energies, bars = np.array(
        [[calc.get_property(name, a) for name in ("energy", "uncertainty")] for a in test]
    ).T
    errors = abs(energies - labels)
    found = evaluate(calc, test).energy
    peer = prediction_error_metrics(energies, labels)
    assert (found.mae, found.rmse) == pytest.approx((peer["mae"], peer["rmse"]))
    assert found.bar.sharpness == pytest.approx(metrics_calibration.sharpness(bars))
    assert found.bar.rank_correlation == pytest.approx(stats.spearmanr(errors, bars).statistic)
    silver = np.array(["Ag" in atoms.symbols for atoms in test])
    assert found.by_element["Ag"].bar.coverage == np.mean((errors <= bars)[silver])
    assert sum(part.bar.count for part in found.by_distance.values()) == 80


def test_the_sampling_interval_counts_structures_and_not_atoms():
    covered = np.arange(50) % 10 > 0
    expected = stats.binomtest(45, 50).proportion_ci(method="wilson")
    for atoms in (1, 20):
        found = metrics.Coverage.of(np.repeat(covered, atoms), np.repeat(np.arange(50), atoms))
        assert (found.low, found.high) == pytest.approx(expected)


def test_the_verdict_on_known_errors_gives_the_factor_that_the_bars_lack(known_errors, alloy_sets):
    calc = known_errors([0.01] * 40)
    test = alloy_sets[2][:40]
    assert evaluate(calc, off_by(test, 0.009)).verdict.startswith("The bars hold on these data")
    verdict = evaluate(calc, off_by(test, 0.03)).verdict
    assert verdict.startswith("Do not trust the energy and force bars")
    assert "would have to be 3 and 3 times as wide" in verdict


def test_the_verdict_names_small_unfamiliar_and_used_test_sets(calc, alloy_sets):
    assert evaluate(calc, alloy_sets[2][:3]).verdict.startswith("Too few structures")
    hot = evaluate(
        calc.calibrate(alloy_sets[1], scale="constant"), rattled(strained_alloy, 40, 7, 0.4)
    )
    assert hot.verdict.startswith("Do not trust the energy and force bars")
    assert "out of distribution" in hot.verdict
    with pytest.warns(AseUqWarning, match="20 of the 20 test structures were used for calibration"):
        evaluate(calc, alloy_sets[1][:20])


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


def test_the_page_needs_nothing_else_and_keeps_names_as_text(calc, alloy_sets, tmp_path):
    evaluation = evaluate(calc, alloy_sets[2][:40])
    title = '</title><script>"a" & $x^$</script>'
    evaluation.save(tmp_path / "report.html", title)
    page = Page(tmp_path / "report.html")
    assert title in page.text
    assert evaluation.verdict in page.text
    assert not {"script", "link", "a"} & {tag for tag, _ in page.tags}
    assert [own["src"][:14] for _, own in page.tags if "src" in own] == ["data:image/png"] * 4
    with pytest.raises(InputError, match="must end in"):
        evaluation.save(tmp_path / "report.pdf")


@pytest.mark.parametrize("case", ["one frame", "no forces", "unseen element"])
def test_odd_test_sets_give_every_kind_of_report(calc, alloy_sets, gold_pool, tmp_path, case):
    frames = {
        "one frame": alloy_sets[2][:1],
        "no forces": [with_labels(a, energy=a.get_potential_energy()) for a in alloy_sets[2][:20]],
        "unseen element": gold_pool[:40:2],
    }[case]
    evaluation = evaluate(calc, frames)
    for suffix in ("html", "json", "txt"):
        evaluation.save(tmp_path / f"report.{suffix}")
    saved = json.loads((tmp_path / "report.json").read_text("utf-8"), parse_constant=pytest.fail)
    assert (saved["forces"] is None) == (case == "no forces")
    assert ("never trained on" in saved["verdict"]) == (case == "unseen element")


def test_errors_per_atom_and_in_gigapascal_agree_with_single_calls(calc, alloy_sets):
    test = alloy_sets[2][:30]
    training = alloy_sets[0][:20]
    found = evaluate(calc, test, training=training).errors
    for name, frames in (("test", test), ("training", training)):
        energies = [
            (calc.get_potential_energy(a) - a.get_potential_energy()) / len(a) for a in frames
        ]
        stresses = [(calc.get_stress(a) - a.get_stress()) * 160.21766 for a in frames]
        assert found[name].energy_per_atom.rmse == pytest.approx(
            np.sqrt(np.mean(np.square(energies)))
        )
        assert found[name].stress_gpa.mae == pytest.approx(np.abs(stresses).mean(), rel=1e-5)


def test_the_report_finds_a_bad_group_and_names_frames(calc, alloy_sets, tmp_path):
    name = "<b>$x^$ hot"
    frames = [with_labels(a, **a.calc.results) for a in [*alloy_sets[2][:60], *alloy_sets[0][:2]]]
    for index, atoms in enumerate(frames):
        atoms.info["config_type"] = name if index < 15 else "bulk"
        atoms.info["labels_accepted"] = True
        atoms.calc.results = {"energy": atoms.get_potential_energy(), "forces": atoms.get_forces()}
        atoms.calc.results["energy"] += (index < 15) * 3.0 + (index == 7) * 30
    ase.io.write(path := tmp_path / "test.traj", [*frames, frames[20]])
    with pytest.warns(AseUqWarning, match=r"3 of the 63 test structures.*are left out"):
        found = evaluate(calc, read_dataset(path))
    assert found.repeats == [f"{path}, frame {index}" for index in (60, 61, 62)]
    assert found.energy == evaluate(calc, frames[:60]).energy
    assert found.worst[0].name == f"{path}, frame 7"
    assert (found.groups[name].errors.structures, found.groups["bulk"].errors.structures) == (
        15,
        45,
    )
    assert f"The energy errors of {name} are" in found.verdict
    assert "meV/atom" in str(found)
    found.save(tmp_path / "report.html")
    assert "b" not in {tag for tag, _ in Page(tmp_path / "report.html").tags}
    with pytest.raises(InputError, match=r"can be split by .*config_type"):
        evaluate(calc, frames, group_by="phase")


@pytest.mark.parametrize(
    ("coverage", "count", "opening"),
    [
        (0.87, 5000, "The energy bars are a little narrow: they cover 87%"),
        (0.83, 30, "The energy bars may be too narrow: they cover 83%"),
        (0.68, 200, "Do not trust the energy bars on data like these: they cover 68%"),
        (0.89, 200, "The bars hold"),
    ],
)
def test_the_verdict_weighs_the_size_of_a_shortfall(calc, alloy_sets, coverage, count, opening):
    real = evaluate(calc, alloy_sets[2][:30])
    bar = replace(
        real.energy.bar, coverage=coverage, count=count, effective_count=count, needed_factor=1.1
    )
    energy = replace(real.energy, bar=bar, by_element={}, by_size={}, by_distance={})
    counts = {"structures": count, "calibration_structures": count}
    found = replace(real, energy_per_atom=energy, forces=None, groups={}, **counts).verdict
    assert found.startswith(opening)
    assert ("constant one" in found) == (coverage == 0.89)


def test_placeholder_energies_are_not_scored(calc, alloy_sets):
    frames = alloy_sets[2][:30]
    placeholder = with_labels(alloy_sets[2][30], energy=1e3)
    placeholder.info["config_energy_weight"] = 0.0
    assert evaluate(calc, [placeholder, *frames]).energy.mae == evaluate(calc, frames).energy.mae
