"""The errors for a turn that ends without an answer, and for a skill that cannot be used."""

from agentkit import AgentkitError, ModelError, UsageError


class _Unfinished(AgentkitError):
    @property
    def safe_message(self) -> str:
        return str(self)


class StepLimitReached(_Unfinished):
    """The model still wanted tools after `max_steps` calls."""


class NoProgress(_Unfinished):
    """The model kept making calls that it had made before, and getting the same results."""


class AnswerCutOff(_Unfinished, ModelError):
    """The provider ended the answer early, at a token limit or by a content filter."""

    # An error that 0.1 stored is rebuilt without these attributes.
    status = None
    transient = False


class SkillError(UsageError):
    """A skill cannot be read, or lacks what every skill needs."""
