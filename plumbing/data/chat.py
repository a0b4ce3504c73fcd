"""The chat format: prompts from the model's template, its stop tokens, and the text of a response."""

import math
import re
from collections.abc import Sequence
from datetime import datetime
from itertools import batched, chain, islice
from typing import Any

import jinja2
import transformers

from plumbing.data.reasoning import ReasoningFormat
from plumbing.errors import InputError
from stock import get_stop_tokens

Messages = list[dict[str, str]]
# For a model with no chat template. A few-shot example ends with EOS, or the model would not learn to stop.
PLAIN_TEMPLATE = (
    r"{% for m in messages %}{{ m.content }}{{ m.role == 'assistant' and eos_token or '\n\n' }}{% endfor %}"
)
FIXED_DATE = datetime(2024, 7, 26)  # for templates that print the date, so that prompts are reproducible
SEPARATOR = "\U0010ffff"  # a Unicode noncharacter; the text on each side of it is tokenized separately
QUESTION, ANSWER, FOLLOW_UP = "7319", "8264", "9153"  # the contents of the messages that probe a template


def escape_control_tokens(content: str, control_pattern: re.Pattern[str]) -> str:
    """Split any text that spells a control token. A spreadsheet's no-break spaces become ordinary spaces."""
    return control_pattern.sub(lambda match: match[0][0] + SEPARATOR + match[0][1:], content).replace("\xa0", " ")


def get_context_length(text_config: Any) -> float:
    rope = getattr(text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # beyond this length its frequencies change, which invalidates cached keys
        return rope["original_max_position_embeddings"]
    return getattr(text_config, "max_position_embeddings", None) or math.inf


def load_generation_config(name: str, lm_config: Any) -> Any:
    try:
        return transformers.GenerationConfig.from_pretrained(name)
    except OSError:
        return transformers.GenerationConfig.from_model_config(lm_config)


class Chat:
    """`preamble` holds the messages before each question: the system message and any few-shot examples."""

    def __init__(self, name: str, lm_config: Any, preamble: Messages, thinking: str = ""):
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if not tokenizer.encode("1", add_special_tokens=False):
            raise InputError(f"{name} has no tokenizer files; save the tokenizer in the model's directory")
        self.tokenizer, self.preamble, text_config = tokenizer, preamble, lm_config.get_text_config()
        self.vocab_size = min(len(tokenizer), text_config.vocab_size)
        self.context_length = get_context_length(text_config)
        added = tokenizer.added_tokens_decoder
        self.added_tokens = {i: token.content for i, token in added.items()}
        self.control_tokens = {
            i: token.content
            for i, token in added.items()
            if token.special and token.content not in ("<think>", "</think>")
        }
        self.reasoning = ReasoningFormat(set(self.added_tokens.values()))
        self.hidden_tokens = {i for i, text in self.control_tokens.items() if text not in self.reasoning.delimiters}
        self.configure_template(name, thinking)

        prompt = self.probe_template(user=QUESTION)
        self.takes_system = bool(self.probe_template(system="1", user=QUESTION))
        self.response_prefix = self.reasoning.find_open_prefix(prompt.partition(QUESTION)[2])
        self.stop_tokens = get_stop_tokens(tokenizer, text_config, load_generation_config(name, lm_config))
        self.add_turn_boundaries()

    def configure_template(self, name: str, thinking: str) -> None:
        template = self.tokenizer.get_chat_template() if self.tokenizer.chat_template else PLAIN_TEMPLATE
        template = re.sub(r"""strftime_now\(\s*(['"].*?['"])\s*\)""", lambda m: FIXED_DATE.strftime(m[1]), template)
        self.template_options: dict[str, Any] = {"chat_template": template, "tokenize": False}
        if thinking and "enable_thinking" not in template:
            raise InputError(f"the chat template of {name} has no switch for thinking; remove --thinking")
        if thinking:
            self.template_options["enable_thinking"] = thinking == "on"
        elif any(message["role"] == "assistant" for message in self.preamble):
            self.template_options["enable_thinking"] = False  # the few-shot examples answer without thinking

        # A vision model's template may read only [{"type": "text", "text": ...}], and silently drop a string.
        for self.uses_content_parts in (False, True):
            if QUESTION in self.probe_template(user=QUESTION):
                return
        self.uses_content_parts = False
        self.render_prompts([[{"role": "user", "content": QUESTION}]])  # report the template's own error, if any
        raise InputError(f"the chat template of {name} leaves the question out of the prompt; use another --model")

    def add_turn_boundaries(self) -> None:
        """Also stop where the template ends the assistant's turn or begins the user's. No config may name those."""
        turn_end = self.probe_template(user=QUESTION, assistant=ANSWER).partition(ANSWER)[2].strip()
        self.stop_tokens |= self.find_leading_tokens(turn_end)
        three_turns = self.probe_template(user=QUESTION, assistant=ANSWER, next_user=FOLLOW_UP)
        between_turns = three_turns.partition(ANSWER)[2].partition(FOLLOW_UP)[0].strip()
        header = between_turns.removeprefix(turn_end).strip()
        self.user_header = header if header.startswith(("<", "[")) else ""  # "Question:" also occurs within answers
        if not self.reasoning.has_channels:  # there, the same token also starts the assistant's final message
            self.stop_tokens |= self.find_leading_tokens(self.user_header)

    def find_leading_tokens(self, text: str) -> set[int]:
        return {i for i, content in self.added_tokens.items() if text.startswith(content)}

    def apply_template(self, conversations: list[Messages]) -> list[str]:
        chats: Any = conversations
        if self.uses_content_parts:
            chats = [[{**m, "content": [{"type": "text", "text": m["content"]}]} for m in chat] for chat in chats]
        is_prompt = conversations[0][-1]["role"] == "user"
        return self.tokenizer.apply_chat_template(chats, add_generation_prompt=is_prompt, **self.template_options)

    def probe_template(self, **contents: str) -> str:
        """Render one message for each role in `contents`. Return "" if the template rejects them."""
        messages = [{"role": role.removeprefix("next_"), "content": text} for role, text in contents.items()]
        try:
            return self.apply_template([messages])[0]
        except (jinja2.TemplateError, TypeError):
            return ""

    def render_prompts(self, conversations: list[Messages]) -> list[str]:
        try:
            return self.apply_template(conversations)
        except jinja2.TemplateError as error:
            raise InputError(f"the model's chat template fails ({error}); use another --model") from None

    def build_conversation(self, question: str | Messages, control_pattern: re.Pattern[str]) -> Messages:
        """The preamble and a question, with their system messages merged into one."""
        messages = [{"role": "user", "content": question}] if isinstance(question, str) else question
        messages = [m | {"content": escape_control_tokens(m["content"], control_pattern)} for m in messages]
        system = [m["content"] for m in (*messages, *self.preamble) if m["role"] == "system"]
        first, *turns = [m for m in (*self.preamble, *messages) if m["role"] != "system"]
        if system and self.takes_system:
            return [{"role": "system", "content": "\n\n".join(system)}, first, *turns]
        return [first | {"content": "\n\n".join([*system, first["content"]])}, *turns]

    def encode(self, questions: Sequence[str | Messages]) -> list[list[int]]:
        """Prompts in the chat template. Each starts with exactly one BOS, if the model uses one."""
        tokenizer, prompts = self.tokenizer, []
        bos = [tokenizer.bos_token_id] if tokenizer.encode("")[:1] == [tokenizer.bos_token_id] else []
        control_pattern = re.compile("|".join(map(re.escape, [*self.control_tokens.values(), SEPARATOR])))
        for batch in batched(questions, 1000):  # an Encoding takes far more memory than its ids
            rendered = self.render_prompts([self.build_conversation(question, control_pattern) for question in batch])
            # JSON can hold an unpaired surrogate, which the tokenizer rejects.
            texts = [text.encode(errors="replace").decode().split(SEPARATOR) for text in rendered]
            pieces = iter(tokenizer([*chain(*texts)], add_special_tokens=False, return_attention_mask=False).input_ids)
            for text in texts:
                ids = [*chain(*islice(pieces, len(text)))]
                prompts.append(ids if ids[:1] == bos else bos + ids)
        return prompts

    def decode(self, tokens: list[int]) -> str:
        visible = [token for token in tokens if token not in self.hidden_tokens]
        return self.tokenizer.decode(visible, clean_up_tokenization_spaces=False)

    def decode_response(self, tokens: list[int]) -> str:
        """The text of the model's own turn, with any reasoning between <think> and </think>."""
        text = self.decode(tokens)
        if self.user_header:  # a header that is not a single stop token
            text = text.partition(self.user_header)[0]
        return self.reasoning.normalize_text(self.response_prefix + text)
