"""All that lies between a request's options and its events, whatever the protocol.

`Planner` checks the options and makes the samplers. On the way back, each token passes
`Vocabulary`, `ReasoningReader`, `CallReader` and `StopStrings` inside a `Choice`, and a `Reply`
hands the events to the caller.
"""

from mlx_weft.replies.planner import Plan, Planner, check_settings
from mlx_weft.replies.reply import Reply
from mlx_weft.replies.vocabulary import Vocabulary

__all__ = ["Plan", "Planner", "Reply", "Vocabulary", "check_settings"]
