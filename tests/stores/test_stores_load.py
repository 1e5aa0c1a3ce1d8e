"""A large journal is no burden to the other conversations of its store."""

import threading

import anyio
import pytest
from services import store_maker
from support import scripted

from fanloop import Conversation
from fanloop.stores import ConversationBusy

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_a_long_replay_holds_up_no_append_read_or_renewal(kind, tmp_path, monkeypatch):
    agent, _ = scripted("Noted.", "Hello.")
    large = (await agent.run("x" * 400_000)).conversation
    replaying = threading.Event()
    may_finish = threading.Event()
    from_entries = Conversation.from_entries

    def replay_slowly(entries, **options):
        """The real replay, made to last for as long as the test needs."""
        conversation = from_entries(entries, **options)
        if conversation.entries == large.entries:
            replaying.set()
            assert may_finish.wait(30)
        return conversation

    with store_maker(kind, tmp_path) as new_store:
        async with new_store(lease=1) as store, new_store(lease=1) as rival:
            await store.add("large", large)
            monkeypatch.setattr(Conversation, "from_entries", replay_slowly)
            async with store.open("small") as small, anyio.create_task_group() as tasks:
                tasks.start_soon(store.read, "large")
                await anyio.to_thread.run_sync(replaying.wait, 30)
                await agent.run("Hi.", conversation=small)
                assert (await store.read("small")).entries == small.entries
                with pytest.raises(ConversationBusy):  # so the lease was seen to be renewed
                    await rival.open("small").__aenter__()
                may_finish.set()
