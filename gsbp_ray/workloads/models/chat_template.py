"""A conversation's tokens by a chat template, and which of them are its answers."""

from typing import Any

import numpy as np

from gsbp_ray.workloads.data.conversations import Conversation
from gsbp_ray.workloads.models.tokenizers import Tokenizer


def tokenize_conversation(conversation: Conversation, tokenizer: Tokenizer) -> np.ndarray:
    """A token `t` that is not scored is stored as `~t`, which is negative."""
    whole = tokenizer.render(conversation.messages, conversation.tools, False)
    spans = [_span_of(answer, conversation, whole, tokenizer) for answer in conversation.answers]
    texts = [whole, *(whole[:edge] for span in spans for edge in span)]
    tokens, *beginnings = tokenizer.encode_chat(texts)
    # A token that lies across the start of an answer belongs to it, as in TRL.
    edges = [_shared_length(tokens, beginning) for beginning in beginnings]
    marked = ~np.array(tokens, np.int32)
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        marked[max(start, 1) : end] = tokens[max(start, 1) : end]
    return marked


def unmarked(tokens: Any) -> Any:
    """Of an array or a tensor."""
    return tokens ^ (tokens >> 31)


def _span_of(
    answer: int, conversation: Conversation, whole: str, tokenizer: Tokenizer
) -> tuple[int, int]:
    """In `whole`: from where the model would take over, to the end of its turn."""
    messages, tools = conversation.messages, conversation.tools
    prompt = tokenizer.render(messages[:answer], tools, True)
    start = _shared_length(whole, prompt)
    if answer == len(messages) - 1:
        return start, len(whole)
    through = tokenizer.render(messages[: answer + 1], tools, False)
    if whole.startswith(through):
        return start, len(through)
    # Some templates treat the last turn apart, as by keeping only its reasoning.
    said = messages[answer]["content"].rpartition("</think>")[2].strip()
    here, there = whole.find(said, start), through.rfind(said)
    if not said or min(here, there) < 0:
        raise ValueError(f"it rewrites message {answer + 1}, so that answer cannot be found")
    return start, here + _shared_length(whole[here:], through[there:])


def _shared_length(first: Any, second: Any) -> int:
    """Of the beginning of two texts, or of two lists of tokens."""
    if first[: len(second)] == second:
        return len(second)
    pairs = zip(first, second, strict=False)
    return next((place for place, (a, b) in enumerate(pairs) if a != b), len(first))
