# `vllm` is as published for vLLM 0.16, in its pull request 34984.
H200:
  modules, graphs, all, no flag, first token, ms: {vllm: 92.1, at_most: 74}
  modules, graphs, all, no flag, ms a token: {vllm: 23.3, at_most: 20.2}
  modules, graphs, o_proj, % later first token: {vllm: 24.3, at_most: 2}
  modules, graphs, o_proj, % slower tokens: {vllm: 15.8, at_most: 2}
  modules, eager, o_proj, % later first token: {at_most: 2}
  modules, eager, o_proj, % slower tokens: {at_most: 2}
  modules, graphs, o_proj, alone, % later first token: {at_most: 2}
  modules, graphs, o_proj, alone, % slower tokens: {at_most: 2}
  modules, eager, o_proj, alone, % later first token: {at_most: 2}
  modules, eager, o_proj, alone, % slower tokens: {at_most: 2}
