"""Write SmolLM2 as a float32 GGUF file, for llama.cpp. Run as a script: MODEL OUTPUT."""

import json
import sys

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

name, output = sys.argv[1:]
model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
config, writer = model.config, gguf.GGUFWriter(output, "llama")
writer.add_file_type(gguf.LlamaFileType.ALL_F32)
writer.add_block_count(config.num_hidden_layers)
writer.add_context_length(config.max_position_embeddings)
writer.add_embedding_length(config.hidden_size)
writer.add_feed_forward_length(config.intermediate_size)
writer.add_head_count(config.num_attention_heads)
writer.add_head_count_kv(config.num_key_value_heads)
writer.add_layer_norm_rms_eps(config.rms_norm_eps)
writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

special, ids = tokenizer.added_tokens_decoder, range(config.vocab_size)
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
writer.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in ids])
writer.add_token_merges([*map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])])
writer.add_eos_token_id(tokenizer.eos_token_id)
writer.add_add_bos_token(False)

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
for key, weight in model.named_parameters():
    if key.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbouring values, not halves.
        weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), weight.detach().numpy())
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
