from tetherlm.report.formatting import conversation, number, percent, steps  # noqa: F401
