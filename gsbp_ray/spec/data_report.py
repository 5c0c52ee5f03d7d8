"""What a job reads of its data, and what it leaves out. `gsbp inspect` prints it."""

from pydantic import BaseModel

DATA_REPORT_FORMAT = 1


class SplitReport(BaseModel):
    samples: int
    # The images of each class, or for detection its objects. Null where that is not known.
    per_class: dict[str, int] | None = None
    tokens: int | None = None
    # So many of its images were decoded as a trial.
    decoded: int | None = None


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
    warnings: list[str]
    # One chat or instruction example, as the model reads it.
    example: list[Passage] = []

    def covers(self, other: "DataReport") -> bool:
        """Whether it says all that the other does."""
        same = self.description == other.description and self.left_out == other.left_out
        return same and set(self.warnings) >= set(other.warnings)
