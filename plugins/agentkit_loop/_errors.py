"""How a turn ends without an answer, and a skill that cannot be used."""

from agentkit import AgentkitError, UsageError


class _Unfinished(AgentkitError):
    @property
    def safe_message(self) -> str:
        return str(self)


class StepLimitReached(_Unfinished):
    """The model still wanted tools after `max_steps` calls."""


class NoProgress(_Unfinished):
    """The model kept making calls that it had made before, and getting the same results."""


class AnswerCutOff(_Unfinished):
    """The provider ended the answer early, at a token limit or by a content filter."""


class SkillError(UsageError):
    """A skill cannot be read, or lacks what every skill needs."""
