"""A scripted stand-in for Claude. It looks up the orders that are named, and refunds them if asked.

A message with the word "collect" books a pickup. One with "busy" meets an overloaded API at first,
and one with "fail" a refusal of its request, so that the page can be seen in those states.
"""

import re

from fanloop.testing import Failure, Reply, ScriptedModel, call

from .shop import ORDERS

_LOOKUPS = ["find_order", "track_parcel"]
_ACTIONS = ["refund", "book_pickup"]

# How the runtime's words to the model begin, and what the model would make of them.
_PARAPHRASES = {
    "Denied by the user": "I have not refunded it.",
    "Interrupted:": "I cannot tell whether that went through. Please check.",
    "The call was interrupted": "I cannot tell whether that went through. Please check.",
}
_NOTES = ("You were interrupted.", "[A ")  # how the runtime's own text in a user's message begins

_troubled: set[str] = set()  # the messages that have met their one failure


def client():
    return ScriptedModel(respond=_respond, record=False).client()


def _respond(request):
    words, blocks = _last_turn(request["messages"])
    if failure := _trouble(words[-1]):
        return failure
    prompt = " ".join(words)
    orders = list(dict.fromkeys(re.findall(r"A-\d+", prompt.upper())))[:5] or list(ORDERS)
    results = _results(blocks)

    lookups = [
        call(name, order_id=order)
        for order in orders
        for name in _LOOKUPS
        if (name, order) not in results
    ]
    if lookups:
        return _paced("I will look up the orders and their parcels.", *lookups)

    refunds = [
        call("refund", order_id=order, euros=ORDERS[order]["euros"])
        for order in orders
        if order in ORDERS and ("refund", order) not in results
    ]
    if "refund" in prompt.lower() and refunds:
        return _paced("A refund needs your approval.", *refunds)

    pickups = [
        call("book_pickup", order_id=order)
        for order in orders
        if order in ORDERS and ("book_pickup", order) not in results
    ]
    if "collect" in prompt.lower() and pickups:
        return _paced("I will book a pickup.", *pickups)

    lines = ["Here is what I have."]
    for order in orders:
        names = [name for name in _ACTIONS if (name, order) in results] or _LOOKUPS
        lines += [f"{order}: {_paraphrase(results[name, order])}" for name in names]
    return _paced("\n".join(lines))


def _last_turn(messages):
    """The user's last prompt with the words that steer it, and the blocks since that prompt."""
    words = []
    since = []
    for message in messages:
        blocks = message["content"]
        texts = [block["text"] for block in blocks if block["type"] == "text"]
        said = [text for text in texts if not text.startswith(_NOTES)]
        if message["role"] == "assistant" or not said:
            since += blocks
        elif _is_steering(blocks):
            words += said
            since += blocks
        else:
            words = said
            since = []
    return words or [""], since


def _is_steering(blocks):
    """Steering comes with a round's results, while a new prompt closes open calls with errors."""
    results = [block for block in blocks if block["type"] == "tool_result"]
    return bool(results) and not any(result.get("is_error") for result in results)


def _results(blocks):
    """The result of each call that was run or denied, by its tool and its order."""
    calls = {block["id"]: block for block in blocks if block["type"] == "tool_use"}
    results = {}
    for block in blocks:
        if block["type"] == "tool_result" and not block["content"].startswith("Not run:"):
            made = calls[block["tool_use_id"]]
            results[made["name"], made["input"]["order_id"]] = block["content"]
    return results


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
