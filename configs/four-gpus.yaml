# A 70B base on one machine with four GPUs of 80 GB, each of which holds a shard of every layer.
model: meta-llama/Llama-3.3-70B-Instruct
device: cuda
tensor-parallel-size: 4
max-loras: 32
max-lora-rank: 32
max-model-len: 32768
