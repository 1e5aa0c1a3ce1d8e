"""The commands of a chat: how one is told from a prompt, and the words of `/help` and `/cost`."""

import os
import re

from fanloop import Conversation

from ._summaries import cost

COMMANDS = {
    "/help": "Show this.",
    "/cost": "Show what the conversation has used and cost.",
    "/compact": "Replace the older part of the conversation with a summary.",
    "/undo": "Take back the last turn, and its changes to files.",
}
_KEYS = {
    "Enter": "Send a prompt, or steer while the agent works. Alone, resume a stopped turn.",
    "Alt-Enter": "Begin another line.",
    "Up, Down": "Bring back earlier lines.",
    "Ctrl-C": "Clear the line, or stop the turn.",
    "Ctrl-D": "Leave.",
}
HELP = "\n".join(f"  {name:<11}{effect}" for name, effect in (COMMANDS | _KEYS).items())

_COMMAND = re.compile(r"/[\w?-]*(?!\S)")


def command_in(line: str) -> str | None:
    """The command that a line begins with, known or not. A path, such as `/etc`, is none."""
    match = _COMMAND.match(line)
    if match is None:
        return None
    word = match[0]
    is_path = word not in COMMANDS and line.strip() != "/" and os.path.lexists(word)
    return None if is_path else word


def describe_cost(conversation: Conversation) -> str:
    """All that was spent, on the turns that were taken back too."""
    usage = conversation.usage
    prices = [charge.usd for charge in conversation.charges() if charge.usage.total_tokens]
    known = [price for price in prices if price is not None]
    total = f"{cost(sum(known))} at list prices"
    if len(known) < len(prices):
        total = f"over {total}" if known else "unknown"
        total += " (a price needs the prices extra, and a model that it knows)"
    rows = {
        "Cost": total,
        "Requests": f"{usage.requests:,}",
        "Input": f"{usage.input_tokens:,} tokens",
        "Cache": (
            f"{usage.cache_read_input_tokens:,} tokens read, "
            f"{usage.cache_creation_input_tokens:,} written"
        ),
        "Output": f"{usage.output_tokens:,} tokens",
    }
    return "\n".join(f"  {name:<11}{value}" for name, value in rows.items())
