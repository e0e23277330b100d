import pytest

from tests.prompts.making import SMOLLM, SMOLVLM, prompter_for


@pytest.fixture(scope="session")
def smolvlm():
    return prompter_for(SMOLVLM, processor_kwargs={"do_image_splitting": False})


@pytest.fixture(scope="session")
def smollm():
    return prompter_for(SMOLLM)
