"""PEFT writes the adapters that tests use, and says what they must compute."""

import inspect
import json
import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners import tuners_utils
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

# PEFT refuses Mamba's out_proj, which fused training kernels go round. Other trainers adapt it.
tuners_utils._check_lora_target_modules_mamba = lambda *target: None

TOLERANCE = 2e-3
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def load_base(folder, dtype=torch.float32, vocab=None, task_type="CAUSAL_LM", labels=3):
    sees = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    kind, options = {
        "CAUSAL_LM": (AutoModelForImageTextToText if sees else AutoModelForCausalLM, {}),
        "SEQ_CLS": (AutoModelForSequenceClassification, {"num_labels": labels}),
        "FEATURE_EXTRACTION": (AutoModel, {}),
    }[task_type]
    model = kind.from_pretrained(folder, dtype=dtype, **options)
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    return model.eval()


def train(base, seed=0, strength=0.05, vocab=None, change_base=None, labels=3, **options):
    """A PEFT model whose every trainable tensor has been moved, as training would move it."""
    torch.manual_seed(seed)
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]}
    options = defaults | {"task_type": "CAUSAL_LM"} | options
    model = load_base(base, vocab=vocab, task_type=options["task_type"], labels=labels)
    if change_base:
        change_base(model)
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(model, LoraConfig(**options))
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) * strength / (4 if "embedding" in name else 1)
    return model.eval()


def save_adapter(base, folder, save_embedding_layers="auto", **options):
    with warnings.catch_warnings(action="ignore"):
        resized = bool(options.get("vocab"))
        train(base, **options).save_pretrained(
            folder, save_embedding_layers=resized or save_embedding_layers
        )
    return folder


def load_oracle(base, adapter=None, dtype=torch.float32, vocab=None, **task):
    model = load_base(base, dtype, vocab, **task)
    if adapter is None:
        return model
    # Without it PEFT only warns of keys that do not match. Older versions lack the option, and
    # for a resized vocabulary PEFT saves second copies that its own check then objects to.
    strict = {"strict_adapter_check": "error"}
    if vocab or "strict_adapter_check" not in inspect.getsource(PeftModel.from_pretrained):
        strict = {}
    with warnings.catch_warnings(action="ignore"):
        return PeftModel.from_pretrained(model, adapter, **strict).eval()


@torch.no_grad()
def logprobs(model, tokens, **pictures):
    """[len(tokens), vocabulary]: row i is the distribution of the token after token i."""
    ids = torch.tensor([tokens], device=next(model.parameters()).device)
    pictures = {name: value.to(ids.device) for name, value in pictures.items()}
    if "image_grid_thw" in pictures or "image_position_ids" in pictures:
        pictures["mm_token_type_ids"] = (ids == model.config.image_token_id).int()
    elif pictures and model.config.model_type == "gemma3":
        pictures["token_type_ids"] = (ids == model.config.image_token_id).int()
    elif hasattr(model.config, "vision_config"):  # Qwen remembers the last picture's positions
        pictures["position_ids"] = torch.arange(len(tokens), device=ids.device)[None]
    return model(input_ids=ids, **pictures).logits[0].float().log_softmax(-1).cpu()


@torch.no_grad()
def pooled(model, tokens, pool_from=-1):
    """A classifier's logits, or the sum of an embedder's final hidden states from a position on."""
    output = model(input_ids=torch.tensor([tokens], device=next(model.parameters()).device))
    if "logits" in output:
        return output.logits[0].float().cpu()
    return output.last_hidden_state[0, pool_from:].float().sum(0).cpu()


def mixed(base, weights):
    """PEFT's own sum of the adapters in these folders."""
    (first, *others), names = weights, [str(i) for i in range(len(weights))]
    model = PeftModel.from_pretrained(load_base(base), first, adapter_name="0")
    for name, folder in zip(names[1:], others, strict=True):
        model.load_adapter(folder, name)
    model.add_weighted_adapter(names, [*weights.values()], "mix", combination_type="cat")
    model.set_adapter("mix")
    return model.eval()


def scores(model, tokens, **pictures):
    """The log-probability of each token but the first."""
    return logprobs(model, tokens, **pictures)[:-1].gather(1, torch.tensor(tokens[1:])[:, None])[
        :, 0
    ]


def assert_equals_oracle(model, prompt, generated, found, **pictures):
    """`found` has the log-probabilities of prompt[1:] and of the greedy tokens after it."""
    tokens = prompt + generated
    expected = logprobs(model, tokens, **pictures)[:-1]
    own = expected.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
    assert len(found) == len(own)
    error = (torch.tensor(found) - own).abs().max().item()
    assert error <= TOLERANCE
    if pictures:  # that token was barred
        expected[:, model.config.image_token_id] = -torch.inf
    assert generated == expected[len(prompt) - 1 :].argmax(1).tolist()
    return error


def assert_has_effect(model, base_model, tokens, **pictures):
    """Without this, equality with the oracle would prove nothing."""
    own, base = (logprobs(each, tokens, **pictures) for each in (model, base_model))
    width = min(own.shape[1], base.shape[1])
    chosen = torch.tensor(tokens[1:])[:, None]
    assert (own[:-1, :width] - base[:-1, :width]).gather(1, chosen).abs().max() > 5 * TOLERANCE


def edit_tensors(folder, change):
    path = folder / "adapter_model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    changed = change(tensors)
    save_file(changed if isinstance(changed, dict) else tensors, path)
    return folder


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder
