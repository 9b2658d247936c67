"""Convert a record of a ShareGPT, LLaVA or Alpaca chat file to OpenAI's form: a list of {"role": ..., "content": ...}.

A record's keys tell its form, so one file may mix them.
"""

from typing import Any

FORM_KEYS = ("messages", "conversations", "instruction")  # OpenAI; ShareGPT and LLaVA; Alpaca
ROLES = {"human": "user", "gpt": "assistant", "developer": "system"}  # other names for the three roles


def messages_of(record: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a record's messages, with its system prompt first if it has one."""
    # A table that was saved as JSON has every key in every record, with null for those that the record lacks.
    if isinstance(record.get("messages"), list):
        messages = [renamed(message) for message in record["messages"]]
    elif isinstance(record.get("conversations"), list) and record["conversations"]:
        messages = [renamed(message) for message in record["conversations"]]
    elif record.get("instruction") is not None:
        messages = alpaca_messages(record)
    else:
        keys = ", ".join(record)
        raise ValueError(f'it has no "instruction" or list of "messages" or "conversations", but the keys {keys:.100}')

    system = record.get("system")
    if not system:
        return messages
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if messages[0]["content"] != system:
        raise ValueError('its "system" differs from its first message, which is a system prompt too. Keep one.')
    return messages


def renamed(message: Any) -> dict[str, Any]:
    """Return a message with OpenAI's keys and role. ShareGPT's keys are "from" and "value"."""
    if not isinstance(message, dict):
        raise ValueError(f'a message is {message!r:.60}, but must be an object with a "role" and a "content"')
    role = str(message.get("role") or message.get("from")).strip().lower()
    content = message.get("content")
    if content is None:
        content = message.get("value")
    return {"role": ROLES.get(role, role), "content": content, "weight": message.get("weight")}


def alpaca_messages(record: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the pairs of "history", then "instruction" with "input" on a new line, and "output" as its answer."""
    extra_input = record.get("input")
    if extra_input is None:
        extra_input = ""
    texts = {"instruction": record["instruction"], "input": extra_input, "output": record.get("output")}
    for key, text in texts.items():
        if not isinstance(text, str):
            raise ValueError(f'its "{key}" must be text, not {text!r:.60}')
    history = record.get("history") or []
    if not isinstance(history, list) or not all(is_pair_of_texts(pair) for pair in history):
        raise ValueError(f'its "history" must be a list of [question, answer] pairs, not {history!r:.60}')

    question_lines = [text for text in (texts["instruction"], texts["input"]) if text]
    last_turn = ["\n".join(question_lines), texts["output"]]
    messages = []
    for question, answer in [*history, last_turn]:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer})
    return messages


def is_pair_of_texts(pair: Any) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and all(isinstance(text, str) for text in pair)
