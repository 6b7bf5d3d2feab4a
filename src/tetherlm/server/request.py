"""The body of a chat request, and the errors that a client gets."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tetherlm.settings.types import Temperature

# The values that each of these may have. Any other would change what the model samples.
_CHANGES_SAMPLING: dict[str, tuple[object, ...]] = {
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "logit_bias": ({},),
}
_NOT_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "functions": ([],),
    "modalities": (["text"],),
}

_Text = Annotated[str, Field(min_length=1)]


class ApiError(Exception):
    """A refusal, which the client gets in OpenAI's shape."""

    def __init__(
        self, message: str, code: str | None = None, status: int = 400, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    """Fields that cannot change a reply, such as `model` and `user`, are accepted with any value."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    stop: _Text | list[_Text] | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: Annotated[Temperature, Field(ge=0)] | None = None
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    seed: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate_json(body)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            name = ".".join(map(str, error["loc"]))
            raise ApiError(f"{name or 'The body'}: {error['msg']}.", param=name or None) from None
        for name, allowed in (_CHANGES_SAMPLING | _NOT_IMPLEMENTED).items():
            if getattr(request, name, None) not in (None, *allowed):
                why = (
                    "would change what the model samples"
                    if name in _CHANGES_SAMPLING
                    else "is not implemented"
                )
                raise ApiError(f"This {name} {why}. Leave it out.", "unsupported_value", param=name)
        return request

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens
