"""The settings of any run that trains a policy, besides its algorithm's."""

import dataclasses

from optomotor.nets.backbones import sources
from optomotor.nets.options import FINETUNE_HELP, Finetune
from optomotor.settings import setting


@dataclasses.dataclass(frozen=True)
class EvaluationSettings:
    episodes: int | None = setting(None, "Episodes for the final score: 100, or fewer if they are slow.", 1, 10**6)
    validation_episodes: int | None = setting(None, "Other episodes, for a score to choose settings by.", 1, 10**6)
    video: bool = setting(True, "Film the policy for the report.")


@dataclasses.dataclass(frozen=True)
class EncoderSettings:
    pretrained: str | None = setting(None, sources.HELP)
    finetune: Finetune = setting(None, FINETUNE_HELP)
