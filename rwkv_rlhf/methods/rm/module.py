"""Chooses whether a reward model is trained on preferences, ratings or step labels."""

from typing import Any

from rwkv_rlhf import console
from rwkv_rlhf.data.files.sources import find_sources
from rwkv_rlhf.data.schemas.feedback import detect_attributes, detect_feedback
from rwkv_rlhf.data.schemas.kinds import PREFERENCE, STEPWISE
from rwkv_rlhf.methods.rm.base import RewardModuleBase
from rwkv_rlhf.methods.rm.options import RewardRunOptions
from rwkv_rlhf.methods.rm.preferences import PreferenceModule
from rwkv_rlhf.methods.rm.ratings import RatingModule
from rwkv_rlhf.methods.rm.steps import StepModule
from rwkv_rlhf.training.module import TrainingModule

_OBJECTIVES: dict[str, tuple[type[RewardModuleBase], str]] = {
    "preferences": (PreferenceModule, "comparisons of responses"),
    "ratings": (RatingModule, "regression"),
    "steps": (StepModule, "a process reward model"),
}


class RewardModelingModule(RewardModuleBase):
    """The entry point of the `rm` method, which is never instantiated.

    Its `specialize` returns the module class for `rm.objective`, or for the objective that the data
    suggests.
    """

    dataset_kind = PREFERENCE

    @classmethod
    def specialize(cls, options: RewardRunOptions) -> tuple[type[TrainingModule], dict[str, Any]]:
        rm, data = options.rm, options.data
        if not data.train:
            return PreferenceModule, {}  # loading will report the missing data
        attributes = rm.attributes
        objective: str = rm.objective or ("ratings" if attributes else "")
        if not objective:
            kind = detect_feedback(find_sources(data.train), data)
            objective = {PREFERENCE: "preferences", STEPWISE: "steps"}.get(kind, "ratings")
            console.info(
                f"Objective: {objective} ({_OBJECTIVES[objective][1]}), as the data suggests. "
                "--rm.objective chooses another."
            )
        weights = rm.attribute_weights
        if objective == "ratings" and not attributes:
            attributes = list(detect_attributes(find_sources(data.train), data))
            if len(attributes) > 1 and not weights:  # some, like verbosity, are not quality
                weights = {attributes[0]: 1.0}
        chosen = {"objective": objective, "attributes": attributes, "attribute_weights": weights}
        return _OBJECTIVES[objective][0], {f"rm.{name}": value for name, value in chosen.items()}
