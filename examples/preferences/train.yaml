# Paths are relative to the folder that glmtune is run in: here, the repository's root.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: dpo
data: examples/preferences/train.jsonl
system: Answer with one SQL query.
learning_rate: 5e-4
output: out/preferences
