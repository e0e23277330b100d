"""A conversation's way to a prompt: open its files, write it out, tokenize and splice."""

from dataclasses import replace

from mlx_weft.checkpoint import Checkpoint
from mlx_weft.conversation import Conversation, RawText, Text
from mlx_weft.errors import ModelError, RequestError
from mlx_weft.prompt import Prompt
from mlx_weft.prompts.adjusting import check_settings
from mlx_weft.prompts.controls import control_tokens, end_tokens
from mlx_weft.prompts.escaping import drop_joints_in, mend
from mlx_weft.prompts.loading import find_chat_template, load_processor
from mlx_weft.prompts.markers import find_markers
from mlx_weft.prompts.opener import Opener
from mlx_weft.prompts.processor import Processor
from mlx_weft.prompts.script import Scribe
from mlx_weft.prompts.splicer import Splicer
from mlx_weft.prompts.template import BARE_TEMPLATE, Template
from mlx_weft.prompts.tokens import Tokens
from mlx_weft.prompts.traits import find_traits
from mlx_weft.settings import ModelSettings


class Prompter:
    """Blocking, and safe to call from several threads."""

    def __init__(self, checkpoint: Checkpoint, settings: ModelSettings) -> None:
        loaded = load_processor(checkpoint, settings.trust_remote_code)
        self._settings = settings
        self._adjustable = loaded if checkpoint.modalities else None
        try:
            check_settings(settings.processor_kwargs, self._adjustable, settings.media)
        except RequestError as error:
            flag = str(error).replace("mm_processor_kwargs", "--mm-processor-kwargs")
            raise ModelError(flag) from None

        self.tokenizer = getattr(loaded, "tokenizer", loaded)
        self._tokens = Tokens(self.tokenizer)
        self.chat_template = find_chat_template(checkpoint.folder, loaded, self.tokenizer)
        template = Template(self.chat_template or BARE_TEMPLATE, self.tokenizer)
        traits = find_traits(template, checkpoint.modalities)
        traits = replace(traits, vouched_calls=settings.tool_parser not in (None, "auto"))
        self.knows_tools = traits.tools
        self.end_tokens = end_tokens(checkpoint, self.tokenizer, template)

        markers = find_markers(checkpoint, loaded, traits.markers)
        controls = control_tokens(checkpoint, self.tokenizer, template, markers.values())
        drop_joints_in(self.tokenizer.backend_tokenizer, controls)
        processor = Processor(loaded, checkpoint.family, self._tokens, settings.tuned_kernels)
        self._opener = Opener(checkpoint, loaded, settings.media)
        self._scribe = Scribe(template, traits, controls, settings.template_kwargs)
        self._splicer = Splicer(self._tokens, processor, markers, checkpoint.context_length)

    def build(self, source: Conversation | RawText, whole: bool = False) -> Prompt:
        """With `whole`, media is processed with the prompt, for a model that cannot take spans."""
        if isinstance(source, RawText):
            return self._raw_prompt(source.content)
        check_settings(source.processor_kwargs, self._adjustable, self._settings.media)
        # Old replies are left out here, because a template may drop their reasoning.
        said = (p for m in source.messages if m.role != "assistant" for p in m.parts)
        self._splicer.check_text("".join(part.text for part in said if isinstance(part, Text)))

        settings = {**self._settings.processor_kwargs, **source.processor_kwargs}
        conversation = self._opener.open(source, settings)
        script = self._scribe.write(conversation)
        if whole and conversation.media:
            return self._splicer.process_whole(script, self._settings.media.max_image_pixels)
        # As in transformers: only a text model's template is trusted to open the prompt.
        with_opening = self._adjustable is not None or self.chat_template is None
        prompt = self._splicer.splice(script, with_opening)
        if not prompt.tokens:
            raise RequestError("The prompt is empty. Send some text.", "messages")
        return prompt

    def check_text(self, text: str) -> None:
        """Refuses a text that is far past the context, before its tokens fill the memory."""
        self._splicer.check_text(text)

    def _raw_prompt(self, content: str | tuple[int, ...]) -> Prompt:
        if not content:
            raise RequestError("The prompt is empty. Send some text.", "prompt")
        if isinstance(content, str):
            self._splicer.check_text(content)
            content = (*self._tokens.opening_for(content), *self._tokens.encode(mend(content))[0])
        elif not 0 <= min(content) <= max(content) < self._tokens.size:
            raise RequestError(f"Token ids must be from 0 to {self._tokens.size - 1}.", "prompt")
        return Prompt(content, history_length=len(content))
