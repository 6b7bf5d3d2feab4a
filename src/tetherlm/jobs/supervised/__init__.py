"""What `sft` and `dpo` share: both train on given examples."""
