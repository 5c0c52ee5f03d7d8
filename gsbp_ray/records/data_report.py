"""What a job reads of its data, and what it leaves out. `gsbp inspect` prints it."""

from pydantic import BaseModel, Field

DATA_REPORT_FORMAT = 1


class SplitReport(BaseModel):
    samples: int
    per_class: dict[str, int] | None = Field(
        None, description="Images, or for detection objects. Null if unknown."
    )
    tokens: int | None = None
    decoded: int | None = Field(None, description="The images that were decoded as a trial.")


class LeftOut(BaseModel):
    reason: str
    count: int
    examples: list[str]


class Passage(BaseModel):
    text: str
    scored: bool


class DataReport(BaseModel):
    format: int = DATA_REPORT_FORMAT
    task: str
    description: str
    classes: list[str]
    train: SplitReport
    validation: SplitReport
    left_out: list[LeftOut]
    warnings: list[str] = Field(description="About files that are used, but perhaps not as meant.")
    example: list[Passage] = Field([], description="One chat example, as the model reads it.")

    def covers(self, other: "DataReport") -> bool:
        """Whether it says all that the other does."""
        same = self.description == other.description and self.left_out == other.left_out
        return same and set(self.warnings) >= set(other.warnings)
