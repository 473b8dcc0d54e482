"""Twelve adapters of mixed ranks and modules, and the base, asked for at once through HTTP."""

from concurrent.futures import ThreadPoolExecutor

from support import oracle
from support.cluster import BASE
from support.oracle import PROJECTIONS

MIXED = [
    {"r": 1, "target_modules": ["q_proj"]},
    {"r": 4, "target_modules": ["q_proj", "v_proj"]},
    {"r": 8, "target_modules": PROJECTIONS},
    {"r": 12, "target_modules": ["k_proj", "up_proj"], "lora_alpha": 5.5},
    {"r": 16, "target_modules": ["down_proj"], "use_rslora": True},
    {"r": 24, "target_modules": ["gate_proj", "o_proj"], "layers_to_transform": [0, 3]},
    {"r": 64, "target_modules": "all-linear"},
    {"r": 8, "target_modules": ["lm_head"]},
    {"r": 6, "target_modules": ["embed_tokens"]},
    {"r": 4, "target_modules": ["embed_tokens", "lm_head", "v_proj"]},
    {
        "r": 8,
        "target_modules": PROJECTIONS,
        "rank_pattern": {"o_proj": 33},
        "alpha_pattern": {"v_proj": 20},
    },
    {"r": 32, "target_modules": ["o_proj"], "layers_to_transform": 2, "lora_alpha": 128},
]


def save_mixed(base, folder, strength=0.05):
    return {
        f"mixed-{i}": oracle.save_adapter(
            base, folder / str(i), seed=i, strength=strength, **options
        )
        for i, options in enumerate(MIXED)
    }


def assert_mixed_equal_peft(cluster, base, folders, prompts):
    """Returns the largest error of a log-probability."""
    for name, folder in folders.items():
        cluster.add(name, folder)
    asks = list(zip([*folders, BASE], prompts, strict=True))
    with ThreadPoolExecutor(len(asks)) as threads:
        answers = list(threads.map(lambda ask: cluster.score(*ask, 12), asks))
    plain, errors = oracle.load_oracle(base), []
    for (name, prompt), answer in zip(asks, answers, strict=True):
        peft = plain if name == BASE else oracle.load_oracle(base, folders[name])
        if name != BASE:
            oracle.assert_has_effect(peft, plain, prompt)
        errors.append(oracle.assert_equals_oracle(peft, prompt, *answer))
    return max(errors)
