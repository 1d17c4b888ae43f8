"""Parts of several documents."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints

from tiletune.autotune.values.fields import MAX_TEXT


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("must be printable text")
    return text


Text = Annotated[str, StringConstraints(max_length=MAX_TEXT), AfterValidator(_printable)]
Shape = Annotated[dict[str, Any], Field(examples=[{"m": 512, "n": 4096, "k": 4096}])]
Config = Annotated[dict[str, Any], Field(examples=[{"block_m": 128, "block_n": 128, "split_k": 1}])]
Next = Annotated[str | None, Field(description="The `cursor` of the next page; null on the last.")]


class Input(BaseModel):
    """A misspelt key is refused rather than dropped."""

    model_config = ConfigDict(extra="forbid")


class Environment(BaseModel):
    triton: str = Field(examples=["3.6.0"])
    torch: str = Field(examples=["2.11.0"])
    runtime: str = Field(description="The CUDA or ROCm version.", examples=["13.0"])
    driver: str


class Error(BaseModel):
    code: str = Field(description="What programs should look at.", examples=["invalid"])
    message: str = Field(examples=["n cannot be negative, got -1"])
    choices: list[str] = Field([], description="The devices to choose from, where one must be named.")


class Refusal(BaseModel):
    error: Error
