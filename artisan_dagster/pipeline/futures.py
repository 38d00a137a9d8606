"""`StepFuture`: the handle of a step that runs in the background."""

from concurrent.futures import Future

from artisan_dagster.execution.step_result import StepResult
from artisan_dagster.planning.step import OutputReference, Step


class StepFuture:
    """A submitted step. Its outputs can be wired before it finishes."""

    def __init__(self, step: Step) -> None:
        self.step, self.step_number, self.step_name = step, step.number, step.name
        self.completion: Future[StepResult] = Future()
        """The recorded result. An InputError raised while the step ran is recorded as a failure."""
        self.input_error: BaseException | None = None
        self.observed = False
        """Whether the caller has retrieved the result or the final status."""

    @property
    def done(self) -> bool:
        return self.completion.done()

    @property
    def status(self) -> str:
        """`running`, `completed` or `failed`."""
        if not self.done:
            return "running"
        self.observed = True
        return (
            "completed"
            if not self.completion.exception() and self.completion.result().success
            else "failed"
        )

    def output(self, role: str) -> OutputReference:
        """Return a reference to the output `role`, without waiting for it."""
        return self.step.output(role)

    def result(self, timeout: float | None = None) -> StepResult:
        """Wait for the step's result. Raise what `run` would have raised, or TimeoutError."""
        self.completion.exception(timeout)  # Waits, and raises only TimeoutError.
        self.observed = True
        result = self.completion.result()
        if self.input_error:
            raise self.input_error
        return result
