"""The keys of LLaMA-Factory 0.9.5 and of transformers' Trainer that are not needed, and those that are refused."""

from typing import Any, NamedTuple

_UNNEEDED = {
    "no code from a model is run": "trust_remote_code use_fast_tokenizer",
    "tokens are made from dataset, and cached": "overwrite_cache preprocessing_batch_size preprocessing_num_workers "
    "tokenized_path data_shared_file_system buffer_size dataloader_num_workers dataloader_pin_memory "
    "dataloader_persistent_workers dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order",
    "HF_HOME says where downloads go": "cache_dir",
    "nothing is padded": "group_by_length length_column_name sortish_sampler",
    "the memory and the kernels are planned": "flash_attn use_unsloth use_unsloth_gc enable_liger_kernel "
    "use_liger_kernel liger_kernel_config use_v1_kernels gradient_checkpointing gradient_checkpointing_kwargs "
    "activation_checkpointing activation_checkpointing_kwargs disable_gradient_checkpointing use_reentrant_gc "
    "low_cpu_mem_usage offload_folder quantization_device_map double_quantization auto_find_batch_size "
    "torch_empty_cache_steps per_device_eval_batch_size eval_accumulation_steps torch_compile_backend "
    "torch_compile_mode fsdp_config use_kv_cache use_cache use_kt kt_weight_path "
    "kt_optimize_rule cpu_infer chunk_size fsdp_min_num_params fsdp_transformer_layer_cls_to_wrap",
    "glmtune chooses each operation's precision": "upcast_layernorm upcast_lmhead_output tf32 bf16_full_eval "
    "fp16_full_eval half_precision_backend fp16_opt_level lora_bf16_mode",
    "every step is in metrics.jsonl and report.html": "plot_loss logging_strategy logging_first_step logging_dir "
    "logging_nan_inf_filter log_level log_level_replica log_on_each_node disable_tqdm include_num_input_tokens_seen "
    "include_tokens_per_second include_effective_tokens_per_second print_param_status skip_memory_metrics",
    "a tracker's run is named after output_dir": "run_name project swanlab_run_name swanlab_logdir",
    "a checkpoint is always whole, in safetensors": "save_only_model save_safetensors save_on_each_node "
    "enable_jit_checkpoint restore_callback_states_from_checkpoint",
    "seed decides the order": "data_seed full_determinism",
    "there is no Trainer": "ddp_timeout ddp_backend ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers "
    "ddp_static_graph local_rank accelerator_config remove_unused_columns label_names prediction_loss_only debug "
    "average_tokens_across_devices eval_on_start eval_delay eval_do_concat_batches eval_use_gather_object "
    "batch_eval_metrics include_for_metrics include_inputs_for_metrics dispatch_batches split_batches "
    "ray_run_name ray_storage_path ray_storage_filesystem resources_per_worker placement_strategy",
    "glmtune generates by itself": "infer_backend vllm_maxlen vllm_gpu_util vllm_enforce_eager vllm_max_lora_rank "
    "vllm_config sglang_maxlen sglang_mem_fraction sglang_tp_size sglang_config sglang_lora_backend",
    "cutoff_len and max_new_tokens are the limits": "max_length generation_max_length reserved_label_len",
    "an export is cut into files by itself": "export_size",
    "only text is read": "media_dir image_max_pixels image_min_pixels image_do_pan_and_scan crop_to_patches "
    "video_max_pixels video_min_pixels video_fps video_maxlen use_audio_in_video audio_sampling_rate "
    "freeze_vision_tower freeze_multi_modal_projector visual_inputs image_dir image_resolution video_resolution",
    "settings of a feature that is off": "init_special_tokens loraplus_lr_embedding pissa_iter "
    "module_dropout oft_rank oft_block_size oft_target ppo_buffer_size ppo_epochs ppo_score_norm ppo_target "
    "ppo_whiten_rewards reward_model reward_model_adapters reward_model_quantization_bit reward_model_type "
    "galore_target galore_rank galore_update_interval galore_scale galore_proj_type galore_layerwise apollo_target "
    "apollo_rank apollo_update_interval apollo_scale apollo_proj apollo_proj_type apollo_scale_type apollo_layerwise "
    "apollo_scale_front badam_mode badam_start_block badam_switch_mode badam_switch_interval badam_update_ratio "
    "badam_mask_mode badam_verbose asft_alpha eaft_alpha hyper_parallel_args kt_expert_checkpoint_path "
    "kt_lora_expert_num kt_lora_expert_intermediate_size export_quantization_dataset export_quantization_nsamples "
    "export_quantization_maxlen fp8_backend profiler_output_dir profiler_wait_steps profiler_warmup_steps "
    "profiler_active_steps profiler_repeat profiler_record_shapes profiler_profile_memory profiler_with_stack "
    "hub_model_id hub_strategy hub_token hub_private_repo hub_always_push hub_revision trackio_space_id "
    "trackio_bucket_id trackio_static_space_id optim_target_modules task_dir lang n_shot save_dir download_mode",
}
UNNEEDED = {key: reason for reason, keys in _UNNEEDED.items() for key in keys.split()}
"""The reason for each key."""


class Refusal(NamedTuple):
    cause: str
    remedy: str = "Leave it out."
    harmless: tuple[Any, ...] = (False, "", [], {})
    """The values that ask for nothing, beside null."""


_ADAMW = "Leave it out. To save memory, use finetuning_type: lora, or optim: adamw_8bit."
_ALWAYS = {
    "add_tokens add_special_tokens new_special_tokens_config new_special_tokens": Refusal(
        "glmtune adds no tokens", "Save the model and tokenizer with them first. Their rows are then trained."
    ),
    "rope_scaling": Refusal("glmtune does not change a model's positions", "Set it in a copy of config.json."),
    "mixture_of_depths": Refusal("there is no mixture of depths"),
    "train_from_scratch": Refusal("glmtune starts from weights", "Save a model with random ones, and name that."),
    "tool_format": Refusal("tools are written as the chat template writes them"),
    "preserve_thinking": Refusal(
        "the chat template decides whether earlier reasoning is kept", "Leave it out: each reply's is still trained."
    ),
    "skip_special_tokens": Refusal("replies are shown without special tokens", harmless=(True,)),
    "generation_config": Refusal("no file of decoding settings is read", "Give temperature, top_p and so on as keys."),
    "hf_hub_token": Refusal("the printed command would show it", "Set HF_TOKEN instead."),
    "ms_hub_token": Refusal("the printed command would show it", "Set MODELSCOPE_API_TOKEN instead."),
    "om_hub_token": Refusal("the Modelers hub is not read", "Download the model, and name its folder."),
    "task": Refusal("glmtune has no MMLU, C-Eval or CMMLU", "Export the model, and use lm-evaluation-harness."),
}
_IN_TRAINING = {
    "freeze_extra_modules": Refusal("only layers are chosen", "--freeze-layers N also trains the last norm and head."),
    "pissa_init pissa_convert": Refusal("there is no PiSSA", "Leave it out, for plain LoRA."),
    "use_llama_pro": Refusal("there is no LLaMA Pro", "Use finetuning_type: lora or freeze."),
    "shift_attn": Refusal("attention is always exact", "Leave it out: memory grows only linearly with the length."),
    "use_galore use_apollo use_badam use_adam_mini use_muon optim_args": Refusal("the optimizer is AdamW", _ADAMW),
    "use_dft_loss use_asft_loss use_eaft_loss": Refusal("supervised training uses the cross-entropy"),
    "neftune_noise_alpha": Refusal(
        "there is no NEFTune",
        "Leave it out. Against overfitting, use lora_dropout or val_size with early_stopping_steps.",
    ),
    "pref_ftx": Refusal("no supervised term is added to a preference loss", "Leave it out, or use pref_loss: orpo."),
    "pref_bco_weight dpo_label_smoothing ld_alpha": Refusal("glmtune has only the plain DPO loss"),
    "ignore_pad_token_for_loss": Refusal("there is no padding to learn", harmless=(True,)),
    "dataloader_drop_last": Refusal("an epoch's last, short batch is trained on"),
    "ignore_data_skip": Refusal("a resumed run goes on where it stopped"),
    "freeze_language_model train_mm_proj_only": Refusal("only the language model is trained"),
    "use_mca use_hyper_parallel parallelism_config kt_use_lora_experts": Refusal(
        "glmtune has its own engines", "Leave it out, and see --engine, --tensor-parallel and --lora-experts."
    ),
    "ray_num_workers": Refusal("there is no Ray", "Give --nproc, or start it with torchrun.", harmless=(1,)),
    "ray_init_kwargs master_addr master_port": Refusal("there is no Ray", "Give --nproc, or start it with torchrun."),
    "fp8 fp8_enable_fsdp_float8_all_gather": Refusal("nothing is trained in FP8", "Use bf16: true."),
    "enable_torch_profiler profile_modules": Refusal("there is no profiler", "metrics.jsonl has each step's time."),
    "compute_accuracy": Refusal("tokens are scored by their loss", "glmtune eval --generate scores the replies."),
    "eval_on_each_dataset": Refusal(
        "evaluation gives one loss", "Afterwards, run eval with eval_dataset=NAME for each."
    ),
    "greater_is_better": Refusal("the best has the lowest loss"),
    "push_to_hub": Refusal("glmtune uploads nothing", "Upload the result with hf upload."),
    "swanlab_api_key": Refusal("the printed command would show it", "Set SWANLAB_API_KEY instead."),
    "swanlab_lark_webhook_url swanlab_lark_secret": Refusal("glmtune sends no notices", "Use a callback from Python."),
}
_IN_EXPORT = {
    "export_quantization_bit": Refusal("there is no GPTQ", "Use --format gguf --gguf-type q8_0 or q4_0."),
    "export_legacy_format": Refusal("weights are written as safetensors"),
    "export_hub_model_id": Refusal("glmtune uploads nothing", "Upload the folder with hf upload."),
}
REFUSED_ALWAYS, REFUSED_IN_TRAINING, REFUSED_IN_EXPORT = (
    {key: refusal for keys, refusal in table.items() for key in keys.split()}
    for table in (_ALWAYS, _IN_TRAINING, _IN_EXPORT)
)
REFUSED = REFUSED_ALWAYS | REFUSED_IN_TRAINING | REFUSED_IN_EXPORT
