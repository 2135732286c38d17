"""The errors for a turn that ends without an answer, and for a skill that cannot be used."""

from agentkit import AgentkitError, ModelError, UsageError


class _Unfinished(AgentkitError):
    """A turn ended without an answer. The message holds nothing that a model may not see."""

    @property
    def safe_message(self) -> str:
        """The text that a model may be told, which is the whole message."""
        return str(self)


class StepLimitReached(_Unfinished):
    """The model had not answered after `max_steps` replies.

    The session is saved, so another turn in the same session continues from there.
    """


class NoProgress(_Unfinished):
    """For `max_repeats` steps in a row, the model only repeated calls and got the same results.

    Polling counts as progress for as long as its results change.
    """


class AnswerCutOff(_Unfinished, ModelError):
    """The provider ended the answer early, at a token limit or by a content filter.

    The result's `output` is the model's last text.

    Attributes:
        status: Always None, because the request itself succeeded.
        transient: Always False, because the same request would be cut off again.
    """

    # An error that 0.1 stored is rebuilt without these attributes.
    status = None
    transient = False


class SkillError(UsageError):
    """A skill cannot be read, has no name or description, or has the name of another skill."""
