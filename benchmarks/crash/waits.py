"""Compare the journals of the turns that waited with the ledger."""

import json
import sys
from collections import Counter, defaultdict

from fanloop import Conversation

from .ledger import read_ledger
from .stops import of_type
from .waiting_agent import ANSWERED, EXPIRING, FINISHED, OUTAGE, RESTED
from .waiting_users import all_calls

COLUMNS = {"waiting turns": "turns that wait", "waits unknown": "told unknown"}
COUNTS = {
    "queued": "queued prompts",
    "slept": "sleeps",
    "answers": "answers",
    "early": "early answers",
    "edits": "edited approvals",
    "expired": "deadlines",
    "nested": "calls in sub-agents",
}
FAULTS = {
    "answers lost": "lost answers",
    "waits repeated": "repeated effects",
    "missed": "missed deadlines",
    "wrong results": "wrong results",
    "stuck": "turns stuck or lost",
}

LATENESS = 8  # seconds: two stalls in a row, and then a lease
# A crash leaves the outcome of these unknown, while their function runs.
MAY_BE_UNKNOWN = ("job", "nap", "ask_once", "ask_once_in_vain", "pay", OUTAGE)


class Check:
    """Owns what the ledger says of the waits of one trial."""

    def __init__(self, trial):
        self.trial = trial
        self.offered = self._lines("offered")
        self.accepted = self._lines("accepted")
        self.paid = self._lines("paid")
        self.acted = self._lines("effect")

    def _lines(self, kind):
        """The ledger's lines by their first field: a decision's task, or an effect's call id."""
        lines = defaultdict(list)
        for key, *fields in read_ledger(self.trial.ledger, kind):
            lines[key].append(fields)
        return lines

    def visit(self, visit):
        conversation = Conversation.from_entries(visit.entries)
        transcript = conversation.transcript()
        journals = {visit.id: [json.loads(entry) for entry in visit.entries]}
        calls = list(all_calls(transcript))
        tally = self._turns(visit, transcript, calls)
        tally["queued"] = len(of_type(journals, "queued"))
        tally["slept"] = len(of_type(journals, "slept"))
        for call in calls:
            tally += self._result(call) + self._answers(call, visit)
            if call.name in EXPIRING and not was_cut_short(call):
                tally += check_deadline(call, journals)
        if any(tally[key] for key in FAULTS):
            faults = [key for key in FAULTS if tally[key]]
            print(f"{visit.id} is {conversation.status}, with {faults}:", file=sys.stderr)
            print(b"\n".join(visit.entries).decode(), file=sys.stderr)
        return tally

    def _turns(self, visit, transcript, calls):
        """Each prompt must have had its turn once, in order, with all its calls and an answer."""
        prompts = [item.id for item in transcript if item.type == "user"]
        tasks = [plan.task for plan in visit.plans]
        if self.trial.standby and visit.id not in self.trial.kept_ids:
            prompts.sort()  # a prompt that the failover lost was sent again, after the next one
        answers = sum(item.type == "reply" and item.text == FINISHED for item in transcript)
        planned = Counter(name for plan in visit.plans for name in plan.tools)
        made = Counter(call.name for call in calls if call.name != "clerk")
        is_whole = prompts == tasks and answers == len(tasks) and made == planned
        return Counter({"waiting turns": len(tasks), "stuck": int(not is_whole)})

    def _result(self, call):
        tally = Counter(nested=len(list(all_calls(call.subagent))))
        tokens = [token for [token] in self.offered[call.input["task"]]]
        if was_cut_short(call):
            tally["waits unknown"] = 1
            is_right = call.name in MAY_BE_UNKNOWN and not self.trial.disruption.spares_workers
        elif call.name in ANSWERED:
            is_right = call.state == "ok" and call.content in tokens
        elif call.name.endswith("_in_vain"):
            is_right = call.state != "ok" and "in time" in str(call.content)
        else:
            right = {"nap": RESTED, "clerk": FINISHED, OUTAGE: "unplugged"}[call.name]
            is_right = call.state == "ok" and call.content == right
        if call.state == "ok" and call.name in MAY_BE_UNKNOWN:
            is_right = is_right and bool(self.acted[call.id])
        is_approved = all(payee in tokens for [payee] in self.paid[call.id])
        tally["wrong results"] = int(not (is_right and is_approved))
        return tally

    def _answers(self, call, visit):
        """An answer that was accepted must be the call's result."""
        tally = Counter()
        for token, is_early in self.accepted[call.input["task"]]:
            tally["edits" if call.name == "pay" else "answers"] += 1
            tally["early"] += is_early
            if was_cut_short(call) and call.name != "job":  # the tool had yet to use it
                is_kept = token.encode() in b"".join(visit.entries)
            else:
                is_kept = call.content == token
            if not is_kept:
                is_excused = token in self.trial.forgotten_answers
                tally["waits forgotten" if is_excused else "answers lost"] += 1
        return tally


def was_cut_short(call):
    return call.state == "unknown" and str(call.content).startswith("Interrupted")


def check_deadline(call, journals):
    """A wait must end no sooner than its first deadline, and soon after."""
    waits = [entry for entry in of_type(journals, "waiting") if entry["id"] == call.id]
    endings = of_type(journals, "answered") + of_type(journals, "result")
    times = [each["at"] for each in endings if each["id"] == call.id and each.get("expired")]
    is_kept = waits and times and 0 <= times[0] - waits[0]["expires_at"] <= LATENESS
    return Counter(expired=1, missed=int(not is_kept))


def check_waits(trial, visits):
    """Counts what happened to the turns that waited, and what must not."""
    return sum(map(Check(trial).visit, visits), Counter())
