"""What `profile` returns."""

from dataclasses import dataclass

from batchmove._pickles import lasting


def duration(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1e3:.2f} ms"


@lasting("Profile")
@dataclass(frozen=True, repr=False)
class Profile:
    seconds: dict[str, float]
    """For one batch: the mean of "load", the median of "move", and the mean of "step", or 0 if there was none."""
    advice: list[str]
    batches: int
    """How many batches the figures cover."""
    first: float
    """Seconds for the first batch, which include starting the workers and the device."""
    device: str

    def __repr__(self) -> str:
        total = sum(self.seconds.values()) or 1.0
        lines = [
            f"For one batch, from {self.batches} on {self.device}. The first batch took {duration(self.first)}.",
            "",
        ]
        for name, seconds in self.seconds.items():
            row = f"{duration(seconds):>11} {seconds / total:5.0%}  {'#' * round(30 * seconds / total)}"
            lines.append(f"{name:5}{row if seconds or name != 'step' else '  not given'}".rstrip())
        return "\n".join([*lines, "", *(f"- {line}" for line in self.advice)])
