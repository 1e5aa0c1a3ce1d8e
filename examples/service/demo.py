"""A scripted stand-in for Claude: it looks up the orders that are named, and refunds them if asked to."""

import re

from fanloop.testing import Reply, ScriptedModel, call

from .shop import ORDERS


def client():
    return ScriptedModel(respond=_respond, record=False).client()


def _respond(request):
    blocks = [
        (message["role"], block) for message in request["messages"] for block in message["content"]
    ]
    asked = max(
        at for at, (role, block) in enumerate(blocks) if role == "user" and block["type"] == "text"
    )
    prompt, since = blocks[asked][1]["text"], [block for _, block in blocks[asked:]]
    orders = list(dict.fromkeys(re.findall(r"A-\d+", prompt.upper())))[:5] or list(ORDERS)
    calls = {block["id"]: block for block in since if block["type"] == "tool_use"}
    if not calls:
        lookups = [
            call(name, order_id=order)
            for order in orders
            for name in ("find_order", "track_parcel")
        ]
        return _paced("I will look up the orders and their parcels.", *lookups)
    if "refund" in prompt.lower() and all(each["name"] != "refund" for each in calls.values()):
        return _paced(
            "A refund needs your approval.", *(call("refund", order_id=order) for order in orders)
        )
    results = request["messages"][-1]["content"]
    lines = [
        f"{calls[each['tool_use_id']]['input']['order_id']}: {each['content']}" for each in results
    ]
    return _paced("\n".join(["Here is what I have.", *lines]))


def _paced(*parts):
    return Reply(*parts, first_token=0.25, delta_delay=0.03, delta_size=8)
