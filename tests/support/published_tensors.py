"""The tensors in published checkpoints' own files, which transformers' models often name otherwise.

Each list has a line for each pattern of names, with their shape. Braces are as in a shell, and a
line that ends in a dot starts the names on the indented lines below it.
"""

import itertools
import json
import math
import re

from support.published_configs import PUBLISHED


def expand(listing):
    """Returns the shape of each tensor in a list, by name."""
    shapes, start = {}, ""
    for line in filter(str.strip, listing.splitlines()):
        pattern, *shape = line.split()
        if pattern.endswith("."):
            start = pattern
            continue
        parts = re.split(r"[{}]", start * line.startswith(" ") + pattern)
        choices = [_choices(part) if i % 2 else [part] for i, part in enumerate(parts)]
        shapes |= dict.fromkeys(map("".join, itertools.product(*choices)), tuple(map(int, shape)))
    return shapes


def _choices(braced):
    first, dots, last = braced.partition("..")
    return map(str, range(int(first), int(last) + 1)) if dots else braced.split(",")


def write_hollow(path, shapes):
    """Writes a safetensors file of these shapes whose data are a hole, which takes no disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        offsets = [end, end := end + 2 * math.prod(shape)]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def _where(kinds, kind):
    return "{" + ",".join(str(i) for i, own in enumerate(kinds) if own == kind) + "}"


def _mlp(hidden, inner, at="mlp."):
    return f"""
  {at}{{gate,up}}_proj.weight {inner} {hidden}
  {at}down_proj.weight {hidden} {inner}"""


def _attention(hidden, queries, keys, at="self_attn.", gated=False, values=True):
    return f"""
  {at}q_proj.weight {queries * (1 + gated)} {hidden}
  {at}{{{"k,v" if values else "k"}}}_proj.weight {keys} {hidden}
  {at}o_proj.weight {hidden} {queries}"""


def _llama(layers, hidden, inner, keys, vocab):
    return f"""
model.embed_tokens.weight {vocab} {hidden}
model.norm.weight {hidden}
model.layers.{{0..{layers - 1}}}.
  {{input,post_attention}}_layernorm.weight {hidden}
  {_attention(hidden, hidden, keys)}{_mlp(hidden, inner)}"""


def _qwen3_5(name, feed_forward, drafter):
    text = PUBLISHED[name][2]["text_config"]
    hidden, heads, kinds = text["hidden_size"], text["linear_num_value_heads"], text["layer_types"]
    queries, keys = 256 * text["num_attention_heads"], 256 * text["num_key_value_heads"]
    norms = f"\n  {{input,post_attention}}_layernorm.weight {hidden}"
    attention = (
        _attention(hidden, queries, keys, gated=True) + "\n  self_attn.{q,k}_norm.weight 256"
    )
    return f"""
{{lm_head,model.language_model.embed_tokens}}.weight 248320 {hidden}
model.language_model.norm.weight {hidden}
model.language_model.layers.{{0..{len(kinds) - 1}}}.{norms}{feed_forward}
model.language_model.layers.{_where(kinds, "full_attention")}.{attention}
model.language_model.layers.{_where(kinds, "linear_attention")}.linear_attn.
  {{A_log,dt_bias}} {heads}
  conv1d.weight {4096 + 128 * heads} 1 4
  in_proj_qkv.weight {4096 + 128 * heads} {hidden}
  in_proj_z.weight {128 * heads} {hidden}
  in_proj_{{a,b}}.weight {heads} {hidden}
  norm.weight 128
  out_proj.weight {hidden} {128 * heads}
model.visual.blocks.{{0..26}}.
  {{norm1.weight,norm2.weight,norm1.bias,norm2.bias,attn.proj.bias,mlp.linear_fc2.bias}} 1152
  attn.proj.weight 1152 1152
  attn.qkv.weight 3456 1152
  attn.qkv.bias 3456
  mlp.linear_fc1.weight 4304 1152
  mlp.linear_fc1.bias 4304
  mlp.linear_fc2.weight 1152 4304
model.visual.
  {{merger.norm.weight,merger.norm.bias,patch_embed.proj.bias}} 1152
  merger.linear_fc1.weight 4608 4608
  merger.linear_fc1.bias 4608
  merger.linear_fc2.weight {hidden} 4608
  merger.linear_fc2.bias {hidden}
  patch_embed.proj.weight 1152 3 2 16 16
  pos_embed.weight 2304 1152
mtp.fc.weight {hidden} {2 * hidden}
mtp.{{norm,pre_fc_norm_embedding,pre_fc_norm_hidden}}.weight {hidden}
mtp.layers.0.{norms}{attention}{drafter}"""


_GEMMA_NORMS = "{input,post_attention,pre_feedforward,post_feedforward}_layernorm.weight"


def _gemma4_text(name):
    """Even the layers that share another's KV cache have weights for keys and values."""
    text = PUBLISHED[name][2]["text_config"]
    hidden, heads, kinds = text["hidden_size"], text["num_attention_heads"], text["layer_types"]
    kv_heads, values = text["num_key_value_heads"], not text.get("attention_k_eq_v")
    global_keys = 512 * (text["num_global_key_value_heads"] or kv_heads)
    return f"""
model.language_model.embed_tokens.weight 262144 {hidden}
model.language_model.norm.weight {hidden}
model.language_model.layers.{{0..{len(kinds) - 1}}}.{_mlp(hidden, text["intermediate_size"])}
  {_GEMMA_NORMS} {hidden}
  layer_scalar 1
model.language_model.layers.{_where(kinds, "sliding_attention")}.
  self_attn.{{q,k}}_norm.weight 256{_attention(hidden, 256 * heads, 256 * kv_heads)}
model.language_model.layers.{_where(kinds, "full_attention")}.
  self_attn.{{q,k}}_norm.weight 512{_attention(hidden, 512 * heads, global_keys, values=values)}"""


_E2B = f"""
model.language_model.
  embed_tokens_per_layer.weight 262144 8960
  per_layer_model_projection.weight 8960 1536
  per_layer_projection_norm.weight 256
  layers.{{0..34}}.per_layer_input_gate.weight 256 1536
  layers.{{0..34}}.per_layer_projection.weight 1536 256
  layers.{{0..34}}.post_per_layer_input_norm.weight 1536{_mlp(1536, 12288, "layers.{15..34}.mlp.")}
model.embed_vision.embedding_projection.weight 1536 768
model.vision_tower.patch_embedder.input_proj.weight 768 768
model.vision_tower.patch_embedder.position_embedding_table 2 10240 768
model.vision_tower.encoder.layers.{{0..15}}.
  {_GEMMA_NORMS} 768
  self_attn.{{q,k}}_norm.weight 64
  self_attn.{{q,k,v,o}}_proj.linear.weight 768 768
  self_attn.{{q,k,v,o}}_proj.{{input,output}}_{{min,max}}
  mlp.{{gate,up}}_proj.linear.weight 3072 768
  mlp.down_proj.linear.weight 768 3072
  mlp.{{gate,up,down}}_proj.{{input,output}}_{{min,max}}
model.embed_audio.embedding_projection.weight 1536 1536
model.audio_tower.layers.{{0..11}}.self_attn.{{q,k,v}}_proj.linear.weight 1024 1024
model.audio_tower.layers.{{0..11}}.self_attn.{{q,k,v}}_proj.{{input,output}}_{{min,max}}
"""  # of the audio tower's 751 tensors, none of which is read, these are a sample

_UNIFIED = """
model.vision_embedder.
  patch_ln1.{weight,bias} 6912
  patch_dense.weight 3840 6912
  {patch_dense.bias,patch_ln2.weight,patch_ln2.bias,pos_norm.weight,pos_norm.bias} 3840
  pos_embedding 1120 2 3840
model.embed_vision.embedding_projection.weight 3840 3840
model.embed_audio.embedding_projection.weight 3840 640
"""

_GEMMA3 = f"""
language_model.model.embed_tokens.weight 262208 5376
language_model.model.norm.weight 5376
language_model.model.layers.{{0..61}}.{_attention(5376, 4096, 2048)}{_mlp(5376, 21504)}
  {_GEMMA_NORMS} 5376
  self_attn.{{q,k}}_norm.weight 128
multi_modal_projector.mm_input_projection_weight 1152 5376
multi_modal_projector.mm_soft_emb_norm.weight 1152
vision_tower.vision_model.
  embeddings.patch_embedding.weight 1152 3 14 14
  embeddings.position_embedding.weight 4096 1152
  {{embeddings.patch_embedding.bias,post_layernorm.weight,post_layernorm.bias}} 1152
vision_tower.vision_model.encoder.layers.{{0..26}}.
  layer_norm{{1,2}}.{{weight,bias}} 1152
  self_attn.{{q,k,v,out}}_proj.weight 1152 1152
  self_attn.{{q,k,v,out}}_proj.bias 1152
  mlp.fc1.weight 4304 1152
  mlp.fc1.bias 4304
  mlp.fc2.weight 1152 4304
  mlp.fc2.bias 1152
"""

_GLM = f"""
{{lm_head,model.embed_tokens}}.weight 154880 2048
model.norm.weight 2048
model.layers.0.{_mlp(2048, 10240)}
model.layers.{{0..47}}.
  {{input,post_attention}}_layernorm.weight 2048
  self_attn.q_a_proj.weight 768 2048
  self_attn.q_a_layernorm.weight 768
  self_attn.q_b_proj.weight 5120 768
  self_attn.kv_a_proj_with_mqa.weight 576 2048
  self_attn.kv_a_layernorm.weight 512
  self_attn.kv_b_proj.weight 8960 512
  self_attn.o_proj.weight 2048 5120
model.layers.{{1..47}}.mlp.{_mlp(2048, 1536, "experts.{0..63}.")}
  {_mlp(2048, 1536, "shared_experts.")}
  gate.weight 64 2048
  gate.e_score_correction_bias 64
model.layers.47.
  eh_proj.weight 2048 4096
  {{embed_tokens,shared_head.head}}.weight 154880 2048
  {{enorm,hnorm,shared_head.norm}}.weight 2048
"""

_GPT_OSS = f"""
{{lm_head,model.embed_tokens}}.weight 201088 2880
model.norm.weight 2880
model.layers.{{0..23}}.{_attention(2880, 4096, 512)}
  {{input,post_attention}}_layernorm.weight 2880
  self_attn.sinks 64
  self_attn.q_proj.bias 4096
  self_attn.{{k,v}}_proj.bias 512
  self_attn.o_proj.bias 2880
  mlp.router.weight 32 2880
  mlp.router.bias 32
  mlp.experts.gate_up_proj 32 2880 5760
  mlp.experts.gate_up_proj_bias 32 5760
  mlp.experts.down_proj 32 2880 2880
  mlp.experts.down_proj_bias 32 2880
"""

_SUPER = "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16"
_PATTERN = PUBLISHED[_SUPER][2]["hybrid_override_pattern"]
_LATENT_EXPERTS = """
  gate.weight 512 4096
  gate.e_score_correction_bias 512
  fc1_latent_proj.weight 1024 4096
  fc2_latent_proj.weight 4096 1024
  experts.{0..511}.up_proj.weight 2688 1024
  experts.{0..511}.down_proj.weight 1024 2688
  shared_experts.up_proj.weight 5376 4096
  shared_experts.down_proj.weight 4096 5376"""
_NEMOTRON = f"""
{{lm_head,backbone.embeddings}}.weight 131072 4096
backbone.norm_f.weight 4096
backbone.layers.{{0..87}}.norm.weight 4096
backbone.layers.{_where(_PATTERN, "*")}.{_attention(4096, 4096, 256, "mixer.")}
backbone.layers.{_where(_PATTERN, "E")}.mixer.{_LATENT_EXPERTS}
backbone.layers.{_where(_PATTERN, "M")}.mixer.
  in_proj.weight 18560 4096
  conv1d.weight 10240 1 4
  conv1d.bias 10240
  {{A_log,D,dt_bias}} 128
  norm.weight 8192
  out_proj.weight 4096 8192
mtp.layers.0.{_attention(4096, 4096, 256, "mixer.")}
  eh_proj.weight 4096 8192
  {{enorm,hnorm,norm}}.weight 4096
mtp.layers.1.{{norm,final_layernorm}}.weight 4096
mtp.layers.1.mixer.{_LATENT_EXPERTS}
"""

_ROUTED = f"""{_mlp(2048, 512, "mlp.shared_expert.")}
  mlp.gate.weight 256 2048
  mlp.shared_expert_gate.weight 1 2048"""
_FUSED = "\n  mlp.experts.gate_up_proj 256 1024 2048\n  mlp.experts.down_proj 256 2048 512"

TENSORS = {
    "ibm-granite/granite-3.3-2b-instruct": _llama(40, 2048, 8192, 512, 49159),
    "HuggingFaceTB/SmolLM3-3B": _llama(36, 2048, 11008, 512, 128256),
    "zai-org/GLM-4.7-Flash": _GLM,
    "Qwen/Qwen3.5-27B": _qwen3_5("Qwen/Qwen3.5-27B", _mlp(5120, 17408), _mlp(5120, 17408)),
    "Qwen/Qwen3.5-35B-A3B": _qwen3_5(
        "Qwen/Qwen3.5-35B-A3B", _ROUTED + _FUSED, _ROUTED + _mlp(2048, 512, "mlp.experts.{0..255}.")
    ),
    "google/gemma-3-27b-it": _GEMMA3,
    "google/gemma-4-E2B-it": _gemma4_text("google/gemma-4-E2B-it") + _E2B,
    "google/gemma-4-12B-it": _gemma4_text("google/gemma-4-12B-it") + _UNIFIED,
    "openai/gpt-oss-20b, in bfloat16": _GPT_OSS,
    _SUPER: _NEMOTRON,
}
