"""Every option, declared once. Each is a flag, a Python keyword and a key in a config file."""

# ruff: noqa: F401
from tetherlm.settings.base import Settings, flag
from tetherlm.settings.grpo import (
    K3_REWARD_WARNING,
    GrpoSettings,
    KlChoice,
    in_reward,
    refuse_scaled_kl_reward,
)
from tetherlm.settings.inference import (
    EvalSettings,
    GenerateSettings,
    OutputOptions,
    SampleSettings,
    ServeSettings,
)
from tetherlm.settings.on_policy import DistillSettings, OnPolicyOptions
from tetherlm.settings.shared import (
    ChatOptions,
    ColumnOptions,
    EpisodeOptions,
    ModelOptions,
    PairColumnOptions,
    TaskOptions,
)
from tetherlm.settings.supervised import DpoSettings, ExampleOptions, PretrainSettings, SftSettings
from tetherlm.settings.training import RunOptions, TrainerSettings, TrainingOptions
from tetherlm.settings.utilities import IngestSettings, InspectSettings, MergeSettings, ReportSettings
