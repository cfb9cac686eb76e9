"""Stand-ins for what Boltz downloads: its trained weights, and the features of a protein."""

from typing import Any

import torch
from boltz.data import const
from torch import Tensor, nn
from torch.nn.functional import one_hot

ATOMS_PER_TOKEN = 8  # As in an average protein.
ATOMS_PER_WINDOW = 32

# What a checkpoint of Boltz-2 holds beside its weights.
ARCHITECTURE: dict[str, Any] = {
    "atom_s": 128,
    "atom_z": 16,
    "token_s": 384,
    "token_z": 128,
    "num_bins": 64,
    "atom_feature_dim": 388,
    "embedder_args": {
        "atom_encoder_depth": 3,
        "atom_encoder_heads": 4,
        "add_method_conditioning": True,
        "add_modified_flag": True,
        "add_cyclic_flag": True,
        "add_mol_type_feat": True,
    },
    "use_templates": True,
    "use_templates_v2": True,
    "template_args": {"template_dim": 64, "template_blocks": 2},
    "score_model_args": {
        "atom_encoder_depth": 3,
        "atom_encoder_heads": 4,
        "token_transformer_depth": 24,
        "token_transformer_heads": 16,
        "atom_decoder_depth": 3,
        "atom_decoder_heads": 4,
        "conditioning_transition_layers": 2,
    },
    "confidence_model_args": {
        "pairformer_args": {"num_blocks": 8, "dropout": 0.25},
        "add_s_to_z_prod": True,
        "add_s_input_to_s": True,
        "add_z_input_to_z": True,
        "confidence_args": {"use_separate_heads": True},
    },
    "alpha_pae": 1.0,
    "fix_sym_check": True,
    "cyclic_pos_enc": True,
    "bond_type_feature": True,
    "predict_bfactor": True,
    "validate_structure": False,
    "training_args": {},
    "validation_args": {},
    "diffusion_loss_args": {},
}


@torch.no_grad()
def randomize(model: nn.Module) -> None:
    """Boltz starts its output layers at zero and its norms at one, which would hide any fault."""
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            weight.normal_(std=0.5 * weight.shape[1] ** -0.5)
        else:
            weight.normal_(mean=float(name.endswith("weight")), std=0.1)


def features(tokens: int, msa_rows: int) -> dict[str, Tensor]:
    """A batch of one random chain, with the types and shapes that Boltz's featurizer gives."""
    parts = [_token_features(tokens), _atom_features(tokens), _msa_features(tokens, msa_rows)]
    parts += [_no_template(tokens), _no_constraints(tokens)]
    return {name: value[None] for part in parts for name, value in part.items()}


def _residues(*shape: int) -> Tensor:
    return torch.randint(const.token_ids["ALA"], const.token_ids["UNK"], shape)


def _token_features(n: int) -> dict[str, Tensor]:
    zeros = ("asym_id", "entity_id", "sym_id", "mol_type", "modified", "method_feature")
    return {name: torch.zeros(n, dtype=torch.long) for name in zeros} | {
        "token_index": torch.arange(n),
        "residue_index": torch.arange(n),
        "res_type": one_hot(_residues(n), const.num_tokens),
        "token_pad_mask": torch.ones(n),
        "token_bonds": torch.zeros(n, n, 1),
        "type_bonds": torch.zeros(n, n, dtype=torch.long),
        "cyclic_period": torch.zeros(n),
    }


def _atom_features(n: int) -> dict[str, Tensor]:
    atoms = -(-n * ATOMS_PER_TOKEN // ATOMS_PER_WINDOW) * ATOMS_PER_WINDOW
    token = torch.arange(atoms) // ATOMS_PER_TOKEN
    first_atom = torch.arange(n) * ATOMS_PER_TOKEN
    return {
        "atom_pad_mask": (token < n).float(),
        "atom_to_token": (token[:, None] == torch.arange(n)).long(),
        "token_to_rep_atom": one_hot(first_atom + 1, atoms),
        "frames_idx": first_atom[:, None] + torch.arange(3),
        "ref_pos": 2 * torch.randn(atoms, 3),
        "ref_charge": torch.zeros(atoms),
        "ref_element": one_hot(torch.randint(6, 9, (atoms,)), const.num_elements),
        "ref_atom_name_chars": one_hot(torch.randint(64, (atoms, 4)), 64),
        "ref_space_uid": token,
    }


def _msa_features(n: int, rows: int) -> dict[str, Tensor]:
    msa = _residues(rows, n)
    deletions = torch.rand(rows, n) * (torch.rand(rows, n) < 0.05)
    return {
        "msa": msa,
        "msa_mask": torch.ones_like(msa),
        "msa_paired": torch.zeros(rows, n),
        "has_deletion": deletions > 0,
        "deletion_value": deletions,
        "deletion_mean": deletions.mean(0),
        "profile": one_hot(msa, const.num_tokens).float().mean(0),
    }


def _no_template(n: int) -> dict[str, Tensor]:
    """Boltz then runs its template module on one that is wholly masked."""
    masks = ("template_mask", "template_mask_cb", "template_mask_frame", "visibility_ids")
    points = ("template_frame_t", "template_cb", "template_ca")
    return {
        **{name: torch.zeros(1, n) for name in masks},
        **{name: torch.zeros(1, n, 3) for name in points},
        "template_frame_rot": torch.zeros(1, n, 3, 3),
        "template_restype": one_hot(torch.zeros(1, n, dtype=torch.long), const.num_tokens),
    }


def _no_constraints(n: int) -> dict[str, Tensor]:
    kinds = const.contact_conditioning_info
    return {
        "contact_conditioning": one_hot(torch.full((n, n), kinds["UNSPECIFIED"]), len(kinds)),
        "contact_threshold": torch.zeros(n, n),
        "contact_pair_index": torch.empty(2, 0, dtype=torch.long),
        "contact_union_index": torch.empty(0, dtype=torch.long),
        "contact_negation_mask": torch.empty(0, dtype=torch.bool),
        "contact_thresholds": torch.empty(0),
    }
