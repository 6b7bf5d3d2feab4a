from tetherlm.report.history import same_prompts  # noqa: F401
