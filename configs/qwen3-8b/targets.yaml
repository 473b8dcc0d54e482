# `vllm` is vLLM 0.26 by the same method, in the better of its two LoRA modes.
H100:
  engine, batch 1, no LoRA, step ms: {vllm: 6.58, at_most: 6.90}
  engine, batch 8, no LoRA, step ms: {vllm: 6.77, at_most: 7.10}
  engine, batch 32, no LoRA, step ms: {vllm: 7.25, at_most: 7.61}
  engine, batch 128, no LoRA, step ms: {vllm: 9.44, at_most: 9.91}
  engine, batch 1, adapters 1, tokens/s: {vllm: 121, at_least: 133.1}
  engine, batch 8, adapters 8, tokens/s: {vllm: 703, at_least: 949.1}
  engine, batch 32, adapters 32, tokens/s: {vllm: 1474, at_least: 2948}
  engine, batch 128, adapters 32, tokens/s: {vllm: 3971, at_least: 6751}
  engine, batch 1, adapters 1, added ms: {vllm: 1.52, at_most: 0.3}
  engine, batch 32, adapters 1, added ms: {vllm: 1.76, at_most: 0.3}
  engine, batch 8, adapters 8, added ms: {vllm: 3.68, at_most: 0.5}
  engine, batch 32, adapters 32, added ms: {vllm: 11.87, at_most: 1.4}
  engine, batch 128, adapters 32, added ms: {vllm: 12.11, at_most: 1.7}
  engine, rank 64, added ms: {at_most: 4.4}
  engine, prefill, % over no LoRA: {at_most: 9}
  engine, batch 1, base, % over no LoRA: {at_most: 1}
  engine, batch 32, base, % over no LoRA: {at_most: 1}
  engine, rank 8, % more under 128 than 8: {at_least: -2, at_most: 2}
  engine, first token, base, ms: {vllm: 13.6}
  engine, first token, resident, ms: {vllm: 19, at_most: 18}
  engine, first token, host cache over resident, ms: {at_most: 3}
  engine, first token, store, ms: {vllm: 65, at_most: 35}
  engine, Zipf, store, % of all resident: {at_least: 90}
  engine, Zipf, store, % longer p99 step: {at_most: 10}
  engine, Zipf, host cache, % of all resident: {at_least: 90}
  engine, Zipf, host cache, % longer p99 step: {at_most: 10}
  push, until the first token, s: {at_most: 1}
  pool, all different, added over their floor: {at_most: 1.25}
  pool, Zipf, % of five: {at_least: 95}
  pool, uniform, % of five: {at_least: 88}
  drafts, verifying over plain: {at_most: 1.15}
  drafts, failing, % more: {at_most: 2}
  tasks, classify, % of prefill: {at_least: 90}
  kernels, KV cache, batch 1, % of bandwidth: {at_least: 70}
  kernels, KV cache, batch 8, % of bandwidth: {at_least: 70}
  kernels, KV cache, batch 32, % of bandwidth: {at_least: 70}
  http, stages 1, greedy, % of the engine's greedy: {at_least: 90}
  http, stages 1, top-p, % of the engine's greedy: {at_least: 90}
  http, stages 1, first token over the engine's, ms: {at_most: 8}
  http, stages 1, ready, s: {at_most: 60} # with warm compile caches
  soak, kernels compiled after ready: {at_most: 0}
  soak, host memory, % grown: {at_most: 2}
  soak, GPU memory, % grown: {at_most: 1}
  eager, first token, % more without the flag: {at_most: 2}
  eager, a token, % more without the flag: {at_most: 2}
  # No workload may be slower than in release 0.1.0. Each must also reach a multiple of vLLM's speed:
  # 0.97 on the base, 2.3 for "32 on 32", 1.45 for "documents", and 1.15 for the rest.
  race, 1 request, s: {vllm: 1.086, at_most: 0.833}
  race, 32 on 32, s: {vllm: 2.888, at_most: 1.255}
  race, 256 on the base, s: {vllm: 3.553, at_most: 3.274}
  race, 256 on 32, s: {vllm: 6.268, at_most: 3.827}
  race, 256 on 1, s: {vllm: 5.096, at_most: 3.577}
  race, chat, s: {vllm: 26.74, at_most: 15.58}
  race, rollouts, s: {vllm: 5.251, at_most: 3.823}
  race, penalties, s: {vllm: 4.286, at_most: 2.619}
  race, 8k on the base, s: {vllm: 0.246, at_most: 0.253}
  race, 8k, s: {vllm: 0.337, at_most: 0.285}
  race, 30k on the base, s: {vllm: 1.207, at_most: 1.244}
  race, 30k, s: {vllm: 1.478, at_most: 1.285}
  race, documents, s: {vllm: 6.076, at_most: 4.19}
