"""A scripted stand-in for Claude. It looks up the orders that are named, and refunds them if asked.

A message with the word "busy" meets an overloaded API at first, and one with "fail" a refusal of
its request, so that the page can be seen in those states.
"""

import re

from fanloop.testing import Failure, Reply, ScriptedModel, call

from .shop import ORDERS

# How the runtime's words to the model begin, and what the model would make of them.
_PARAPHRASES = {
    "Denied by the user": "I have not refunded it.",
    "Interrupted:": "I cannot tell whether that went through. Please check.",
    "The call was interrupted": "I cannot tell whether that went through. Please check.",
}

_troubled: set[str] = set()  # the messages that have met their one failure


def client():
    return ScriptedModel(respond=_respond, record=False).client()


def _respond(request):
    prompt, blocks = _last_turn(request["messages"])
    calls = {block["id"]: block for block in blocks if block["type"] == "tool_use"}
    orders = list(dict.fromkeys(re.findall(r"A-\d+", prompt.upper())))[:5] or list(ORDERS)
    if failure := _trouble(prompt):
        return failure
    if not calls:
        lookups = [
            call(name, order_id=order)
            for order in orders
            for name in ("find_order", "track_parcel")
        ]
        return _paced("I will look up the orders and their parcels.", *lookups)

    refunds = [
        call("refund", order_id=order, euros=ORDERS[order]["euros"])
        for order in orders
        if order in ORDERS
    ]
    has_asked = any(each["name"] == "refund" for each in calls.values())
    if "refund" in prompt.lower() and refunds and not has_asked:
        return _paced("A refund needs your approval.", *refunds)

    lines = ["Here is what I have."]
    for result in request["messages"][-1]["content"]:
        if result["type"] == "tool_result":
            order = calls[result["tool_use_id"]]["input"]["order_id"]
            lines.append(f"{order}: {_paraphrase(result['content'])}")
    return _paced("\n".join(lines))


def _last_turn(messages):
    """The user's last words, and the blocks since."""
    prompt = ""
    since = []
    for message in messages:
        for block in message["content"]:
            since.append(block)
            if message["role"] == "user" and block["type"] == "text":
                prompt = block["text"]
                since = []
    return prompt, since


def _trouble(prompt):
    if prompt in _troubled or not re.search(r"\b(busy|fail)\b", prompt):
        return None
    _troubled.add(prompt)
    return Failure(529, retry_after=2) if "busy" in prompt else Failure(403)


def _paraphrase(result):
    fitting = (ours for theirs, ours in _PARAPHRASES.items() if result.startswith(theirs))
    return next(fitting, result)


def _paced(*parts):
    return Reply(*parts, first_token=0.25, delta_delay=0.03, delta_size=8)
