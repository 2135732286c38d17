"""The LLM loop: a model that calls tools, with skills, memory and sessions."""

from agentkit_loop._agent import LoopAgent, Step
from agentkit_loop._errors import AnswerCutOff, NoProgress, SkillError, StepLimitReached
from agentkit_loop._memory import Fact, Memory
from agentkit_loop._prompt import build_system_prompt, render_memory_index, render_skill_index
from agentkit_loop._sessions import SessionInfo, Sessions
from agentkit_loop._skill import Skill, SkillRegistry
from agentkit_loop._skill_format import load_skills, parse_skill

__all__ = [
    "AnswerCutOff",
    "Fact",
    "LoopAgent",
    "Memory",
    "NoProgress",
    "SessionInfo",
    "Sessions",
    "Skill",
    "SkillError",
    "SkillRegistry",
    "Step",
    "StepLimitReached",
    "build_system_prompt",
    "load_skills",
    "parse_skill",
    "render_memory_index",
    "render_skill_index",
]
