"""The real MACE and UMA packages, with small random models. `.ci/presets` installs them."""

from importlib import metadata

import numpy as np
import pytest
import torch
from ase.build import bulk
from networks import assert_batches_match, assert_it_tunes, mixed_structures

from ase_uq import (
    CalculatorPotential,
    InputError,
    ModelFileError,
    UncertainCalculator,
    check_potential,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def mace(folder, seed, **options):
    pytest.importorskip("mace")
    from e3nn import o3
    from mace import modules
    from mace.calculators import MACECalculator

    torch.manual_seed(seed)
    block = modules.RealAgnosticResidualInteractionBlock
    sizes = {"r_max": 4.0, "num_bessel": 4, "num_polynomial_cutoff": 5, "max_ell": 1}
    sizes |= {"num_interactions": 2, "num_elements": 2, "correlation": 2, "avg_num_neighbors": 8}
    model = modules.ScaleShiftMACE(
        **sizes,
        **options,
        atomic_inter_scale=1.0,
        atomic_inter_shift=0.0,
        interaction_cls=block,
        interaction_cls_first=block,
        hidden_irreps=o3.Irreps("8x0e + 8x1o"),
        MLP_irreps=o3.Irreps("4x0e"),
        atomic_energies=np.zeros(2),
        atomic_numbers=[29, 47],
        gate=torch.nn.functional.silu,
    )
    return MACECalculator(models=[model], device="cpu", default_dtype="float64")


def uma(folder, seed):
    pytest.importorskip("fairchem")
    if metadata.version("fairchem-core") < "2":
        pytest.skip("UMA needs fairchem-core 2")
    import hydra
    from fairchem.core import FAIRChemCalculator
    from fairchem.core.units.mlip_unit import load_predict_unit
    from fairchem.core.units.mlip_unit.api.inference import (
        InferenceSettings,
        MLIPInferenceCheckpoint,
    )
    from omegaconf import OmegaConf

    models = "fairchem.core.models"
    units = "fairchem.core.units.mlip_unit.mlip_unit"
    backbone = {"model": f"{models}.uma.escn_moe.eSCNMDMoeBackbone", "num_experts": 2}
    backbone |= dict.fromkeys(
        ("sphere_channels", "edge_channels", "hidden_channels", "num_distance_basis"), 8
    )
    backbone |= {"cutoff": 4.0, "otf_graph": True, "direct_forces": False, "regress_stress": True}
    backbone |= {"dataset_list": ["omat"], "ff_type": "spectral", "use_composition_embedding": True}
    head = {"module": f"{models}.uma.escn_moe.DatasetSpecificSingleHeadWrapper"}
    head |= {"head_cls": f"{models}.uma.escn_md.MLP_EFS_Head", "dataset_names": ["omat"]}
    head["head_kwargs"] = {"wrap_property": False}
    config = {"_target_": f"{models}.base.HydraModel", "backbone": backbone, "heads": {"efs": head}}
    config |= {"pass_through_head_outputs": True, "model_id": "small"}
    tasks = [
        {
            "_target_": f"{units}.Task",
            "name": f"omat_{name}",
            "level": level,
            "property": name,
            "out_spec": {"_target_": f"{units}.OutputSpec", "dim": dim, "dtype": "float32"},
            "normalizer": {
                "_target_": "fairchem.core.modules.normalization.normalizer.Normalizer",
                "mean": 0.0,
                "rmsd": 1.0,
            },
            "datasets": ["omat"],
        }
        for name, level, dim in (
            ("energy", "system", [1]),
            ("forces", "atom", [3]),
            ("stress", "system", [1, 9]),
        )
    ]
    torch.manual_seed(seed)
    model = hydra.utils.instantiate(config)
    weights = model.state_dict(), torch.optim.swa_utils.AveragedModel(model).state_dict()
    torch.save(
        MLIPInferenceCheckpoint(OmegaConf.create(config), *weights, OmegaConf.create(tasks)),
        folder / "uma.pt",
    )
    # Merging the experts makes it swap its network at the second composition.
    settings = InferenceSettings(merge_mole=True, compile=False, activation_checkpointing=False)
    return FAIRChemCalculator(load_predict_unit(folder / "uma.pt", settings, device="cpu"), "omat")


@pytest.mark.parametrize("build", [mace, uma])
def test_it_needs_no_layer_and_knows_its_weights(build, alloy_sets, tmp_path):
    potential = CalculatorPotential(build(tmp_path, 0))
    atoms = bulk("Cu", cubic=True)
    atoms.rattle(0.1)
    assert potential.predict(atoms).latents.shape == (4, 8)
    calc = UncertainCalculator(potential).calibrate(alloy_sets[1][:10], alloy_sets[0][:8])
    assert check_potential(potential, atoms, tolerance=0.01) == []
    assert calc.calibrated
    assert potential.conservative
    calc.save(path := tmp_path / "model.uq")
    again = UncertainCalculator.load(path, calculator=build(tmp_path, 0))
    bars = [own.get_property("force_uncertainty", atoms) for own in (calc, again)]
    np.testing.assert_allclose(*bars, rtol=1e-2)
    with pytest.raises(ModelFileError, match="other weights"):
        UncertainCalculator.load(path, calculator=build(tmp_path, 1))


@pytest.mark.parametrize("build", [mace, uma])
def test_without_a_charge_input_it_ignores_a_singlet_and_refuses_an_ion(build, tmp_path):
    calculator = build(tmp_path, 0)
    atoms = bulk("Cu", cubic=True)
    atoms.rattle(0.1)
    expected = calculator.get_potential_energy(atoms.copy())
    potential = CalculatorPotential(calculator)
    atoms.info = {"charge": 0, "multiplicity": 1}
    assert potential.predict(atoms).energy == pytest.approx(expected, abs=1e-6)
    atoms.info = {"charge": 1}
    for predict in (potential.predict, lambda ion: potential.predict_all([ion])):
        with pytest.raises(InputError, match="no input for a charge"):
            predict(atoms)


def test_a_mace_with_a_charge_input_gets_the_charge(tmp_path):
    charge = {"type": "categorical", "per": "graph", "emb_dim": 4, "num_classes": 3, "offset": 1}
    calculator = mace(tmp_path, 0, embedding_specs={"total_charge": charge})
    neutral, ion, spelled = (bulk("Cu", cubic=True) for _ in range(3))
    ion.info["charge"] = spelled.info["total_charge"] = 1
    expected = calculator.get_potential_energy(ion)
    potential = CalculatorPotential(calculator)
    assert potential.predict(spelled).energy == pytest.approx(expected, abs=1e-9)
    assert abs(potential.predict(neutral).energy - expected) > 1e-6


def test_mace_runs_in_batches(tmp_path):
    assert_batches_match(CalculatorPotential(mace(tmp_path, 0)), mixed_structures())


def test_mace_is_tuned(alloy_sets, tmp_path):
    base = CalculatorPotential(mace(tmp_path, 0))
    loading = {"calculator": mace(tmp_path, 0)}
    assert_it_tunes(base, alloy_sets[0][:12], alloy_sets[2][:6], tmp_path, 150, **loading)
