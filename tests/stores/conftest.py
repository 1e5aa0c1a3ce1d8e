"""The empty databases that the tests of stores run on."""

import pytest
from services import empty_schema, store_maker


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def new_store(request, tmp_path):
    with store_maker(request.param, tmp_path) as make:
        yield make


@pytest.fixture
async def store(new_store):
    async with new_store() as store:
        yield store


@pytest.fixture
def dsn():
    with empty_schema() as dsn:
        yield dsn
