from tetherlm.rewards.calling import Worker, in_background

__all__ = ["Worker", "in_background"]
