"""Rewrite a model's reasoning delimiters as <think> and </think>, the only pair that the grader knows."""

import re

DELIMITER = re.compile(r"(?i)[<\[].*(think|thought|reason|channel).*[>\]]")
CLOSING = re.compile(r"(?i)/|end|^<\w+\|>$")  # [/THINK], <|END_THINKING|>, <channel|>
CHANNEL_TOKENS = {"<|start|>", "<|channel|>", "<|message|>", "<|end|>"}  # OpenAI's harmony format
CHANNEL_MESSAGE = re.compile(r"(?s)<\|channel\|>(\w*).*?(?:<\|message\|>|\Z)(.*?)(?=<\|end\|>|<\|start\|>|\Z)")


class ReasoningFormat:
    """The delimiters are found among the tokenizer's added tokens, by their spelling."""

    def __init__(self, added_tokens: set[str]):
        self.has_channels = added_tokens >= CHANNEL_TOKENS
        candidates = sorted(filter(DELIMITER.fullmatch, added_tokens))
        replacements = {token: "</think>" if CLOSING.search(token) else "<think>" for token in candidates}
        self.replacements = replacements if len(set(replacements.values())) == 2 else {}
        self.delimiters = CHANNEL_TOKENS if self.has_channels else set(self.replacements)

    def normalize_text(self, text: str) -> str:
        if self.has_channels and "<|channel|>" in text:
            reasoning = ""
            for channel, content in CHANNEL_MESSAGE.findall(text):
                if channel == "final":
                    return f"<think>{reasoning}</think>{content}"
                reasoning += content
            return f"<think>{reasoning}"
        for token, replacement in self.replacements.items():
            text = text.replace(token, replacement)
        return text

    def find_open_prefix(self, generation_prompt: str) -> str:
        """The end of a generation prompt that has already opened the reasoning. A response continues it."""
        normalized = self.normalize_text(generation_prompt)
        if normalized.rfind("<think>") <= normalized.rfind("</think>"):
            return ""
        return generation_prompt[generation_prompt.rindex("<|channel|>") :] if self.has_channels else "<think>"
