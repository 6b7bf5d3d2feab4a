"""What to use instead of each TRL setting that tetherlm does not have."""

import re

# For each pattern of TRL's names: our options for the same purpose, and a note.
_RENAMED = {
    "train_dataset|dataset_name": ("prompts examples corpus", ""),
    "eval_dataset": ("eval_prompts eval_examples", ""),
    "reward_funcs": ("reward", ""),
    "model_name_or_path": ("model", ""),
    "ref_model|teacher_model(_name_or_path)?": ("teacher reference", ""),
    "per_device_train_batch_size|gradient_accumulation_steps|generation_batch_size|auto_find_batch_size": (
        "prompts_per_step batch_size",
        "It counts a whole step, over all processes; micro-batches are planned for you.",
    ),
    "steps_per_generation": ("num_iterations", "Each step trains on a whole rollout."),
    "max_new_tokens": ("max_completion_length", ""),
    "max_seq_length": ("max_length", ""),
    "max_prompt_length|truncation_mode": (
        "on_long_prompt",
        "Nothing is ever cut: a long prompt stops the run, or is skipped.",
    ),
    "peft_config|use_peft": ("lora_r", ""),
    "bf16|fp16|tf32|torch_dtype|model_init_kwargs": ("dtype", ""),
    "lr": ("learning_rate", ""),
    "use_cpu|no_cuda": ("device", ""),
    "fsdp.*|deepspeed|ds3_.*": ("shard", ""),
    "quantization_config|bnb_.*": ("load_in_4bit", ""),
    "dataset_text_field": ("prompt_template", "With no answer column, all of it is learned."),
    "eval(uation)?_strategy|eval_on_start|load_best_model_at_end|metric_for_best_model": (
        "eval_steps",
        "It also keeps the best model.",
    ),
    "save_strategy": ("save_steps", ""),
    "log_completions|num_completions_to_print": ("log_samples", ""),
    "overwrite_output_dir": ("overwrite", ""),
    "use_bias_correction_kl": ("kl", "True is 'k3-ratio-loss', and False is 'k3-loss'."),
    "formatting_func": ("prompt_template", ""),
}
_DROPPED = {
    "top_p|top_k": "It would make samples off-policy, so only generate and eval have it.",
    "min_p|repetition_penalty|generation_kwargs": "Samples come from the policy's plain softmax.",
    "use_vllm|vllm_.*|use_transformers_paged|cache_implementation": (
        "Generation needs no server. To use one, grpo needs only vllm_server_base_url."
    ),
    "(gradient|activation)_checkpointing.*|per_device_eval_batch_size": "That is planned, within `memory`.",
    "use_liger.*|torch_compile.*|attn_implementation": "Kernels and compiling are chosen for you.",
    "packing|padding_free|group_by_length": "There is never any padding to save.",
    "assistant_only_loss|completion_only_loss": "Only assistant turns and answers are ever learned.",
    "optim": "The optimizer is always AdamW.",
    "logging_.*|log_on_each_node|log_level|disable_tqdm": "Every step is logged.",
    "resume_from_checkpoint": "The same command resumes.",
    "run_name": "A run is named by its output_dir.",
    "lora_dropout|disable_dropout": "Dropout is always off.",
    "sync_ref_model|ref_model_.*": "The reference never moves. For a new anchor, start a second run.",
    "remove_unused_columns|dataloader_.*|dataset_num_proc|shuffle_dataset": "Data streams, shuffled.",
    "processing_class": "A model's own tokenizer is used. With a loaded model, pass tokenizer=.",
    "args": "Pass each setting as a keyword of its own.",
    "callbacks": "Pass callback=, one function of a step's metrics.",
    "lora_task_type|ddp_.*|local_rank": "That is set for you.",
    "delta|sapo_.*|vespo_.*|top_entropy_quantile|entropy_coef|off_policy_mask_threshold|rollout_func|"
    "num_generations_eval|multi_objective_aggregation": "Only TRL has it: see the drop-in, tetherlm.trl.",
    "push_to_hub|hub_.*": "Upload the run's model/ with `hf upload`.",
}


def advice_on(name: str, settings: set[str]) -> str | None:
    """What to tell a user who gave `name` to a command with these `settings`, if TRL has that name."""
    if "teacher" in settings and re.fullmatch("reward.*|beta", name):
        return "distill lowers only the reverse KL. For a reward and a teacher, use `grpo --reference`."
    if "rejected_column" in settings and re.fullmatch("reference|ref_model", name):
        return "Drop it. In dpo the reference is the starting model."
    for pattern, (ours, note) in _RENAMED.items():
        counterpart = next((one for one in ours.split() if one in settings), None)
        if counterpart and re.fullmatch(pattern, name):
            return f"Use {counterpart!r}. {note}".strip()
    return next((f"Drop it. {note}" for names, note in _DROPPED.items() if re.fullmatch(names, name)), None)
