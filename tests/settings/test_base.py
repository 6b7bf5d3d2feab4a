import re

import pytest

from tetherlm.errors import InputError
from tetherlm.settings import EvalSettings, GenerateSettings, GrpoSettings, PretrainSettings, SftSettings

REQUIRED = {"model": "m", "prompts": "p", "examples": "e", "corpus": "c", "output_dir": "o"}


def parse(kind, **values):
    return kind.parse({name: value for name, value in REQUIRED.items() if name in kind.model_fields} | values)


@pytest.mark.parametrize(
    "kind", [GrpoSettings, SftSettings, PretrainSettings, EvalSettings, GenerateSettings]
)
def test_no_number_takes_a_truth_value(kind):
    numbers = [
        name
        for name, field in kind.model_fields.items()
        if re.search("int|float\\b", str(field.annotation))
        and "Literal" not in str(field.annotation)
        and "Constr" not in str(field.annotation)
    ]
    assert len(numbers) > 5
    for name in numbers:
        with pytest.raises(InputError, match=f"^{name} .* is True: give a"):
            parse(kind, **{name: True})


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (GrpoSettings, "epsilon", 1e300),
        (GrpoSettings, "num_train_epochs", 1e308),
        (GrpoSettings, "temperature", 1e-45),
        (GrpoSettings, "seed", 10**5000),
        (EvalSettings, "temperature", 1e-45),
        (GenerateSettings, "temperature", 1e-45),
        (SftSettings, "learning_rate", 1e300),
        (PretrainSettings, "num_train_epochs", 1e308),
    ],
    ids=lambda value: "" if isinstance(value, int) else None,
)
def test_a_number_that_would_overflow_is_named(kind, name, value):
    with pytest.raises(InputError, match=f"^{name} "):
        parse(kind, **{name: value})


def test_a_pasted_trl_recipe_gets_an_answer_for_every_name_at_once():
    recipe = {
        "per_device_train_batch_size": "Use 'prompts_per_step'",
        "max_prompt_length": "Use 'on_long_prompt'. Nothing is ever cut",
        "use_vllm": "Drop it. Generation needs no server",
        "logging_steps": "Drop it. Every step is logged",
        "bf16": "Use 'dtype'",
        "lerning_rate": "Did you mean 'learning_rate'",
    }
    with pytest.raises(InputError) as refusal:
        parse(GrpoSettings, **dict.fromkeys(recipe, 1))
    assert all(f"'{name}'. {answer}" in str(refusal.value) for name, answer in recipe.items())
    with pytest.raises(InputError, match="Use 'batch_size'"):
        parse(SftSettings, gradient_accumulation_steps=4)


def test_every_missing_keyword_is_named_at_once():
    with pytest.raises(InputError) as refusal:
        SftSettings.parse({})
    assert set(re.findall(r"^(\w+) .* is required", str(refusal.value), re.M)) == {
        "model",
        "examples",
        "output_dir",
    }
