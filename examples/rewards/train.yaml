# Paths are relative to the folder that glmtune is run in: here, the repository's root.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: grpo
data: examples/rewards/train.jsonl
reward:
  - exact_match
  - examples/rewards/rewards.py:names_the_city
reward_weights: [0.5, 0.5]
max_new_tokens: 6
batch_size: 4
learning_rate: 7e-4
output: out/rewards
