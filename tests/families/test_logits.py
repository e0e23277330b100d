"""Every named family computes what transformers does, from real messages."""

import numpy as np
import pytest

from mlx_weft.checkpoint import find_checkpoint
from tests.families.conversations import conversations_for
from tests.families.driving import driving, settings_for
from tests.families.oracle import Oracle
from tests.support.tiny import TINY, tiny_checkpoint


@pytest.mark.parametrize("name", [name for name, row in TINY.items() if row.in_transformers])
def test_a_family_gives_the_logits_of_transformers_alone_and_in_a_batch(name):
    folder = tiny_checkpoint(name)
    settings = settings_for(folder, step_tokens=13, self_check=False)
    conversations = conversations_for(find_checkpoint(settings).modalities)
    with driving(settings) as driver:
        assert driver.engine.batching == ("text" if name == "mllama" else "all")
        batched = driver.staggered(conversations)
    with driving(settings_for(folder, step_tokens=1024, self_check=False)) as driver:
        alone = driver.alone(conversations)

    oracle = Oracle(folder, driver.factory.prompter)
    for conversation, answer in zip(conversations * 2, batched + alone, strict=True):
        expected = oracle.logprobs(conversation, answer.prompt, answer.tokens)
        np.testing.assert_allclose(answer.logprobs, expected, atol=1e-3, rtol=0)
