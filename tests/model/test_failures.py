"""What each failure becomes, through the default client and through the SDK's."""

import pytest
from rig import both_transports, rig
from support import of_type

from fanloop import ContextOverflow, ModelUnavailable, RequestRejected, Retry
from fanloop.testing import Failure, Fault, Reply, ScriptedModel

pytestmark = both_transports
anywhere = pytest.mark.parametrize("mid_stream", [False, True], ids=["http", "event"])


async def error_of(failure, kind, transport, mid_stream=False):
    """The error that one attempt ends a run with. It has that attempt's request id."""
    events = []
    step = Reply("Hm", failure) if mid_stream else failure
    retry = Retry(attempts=1) if kind is ModelUnavailable else Retry(fallback_models=["spare"])
    async with rig(step, transport=transport, retry=retry) as (agent, _):
        with pytest.raises(kind) as raised:
            await agent.run("go", on_event=events.append)
    [finished] = of_type(events, "request_finished")
    assert finished.request_id.startswith("req_")
    assert raised.value.request_id == finished.request_id
    assert finished.request_id in str(raised.value)
    return raised.value


@anywhere
@pytest.mark.parametrize(
    "failure",
    [
        Failure(429, message="No.", error_code="enforced_spend_limit_reached"),
        Failure(429, message="No.", error_code="contract_spend_limit_reached", retry_after=1),
        Failure(429, message="You have reached your specified API usage limits."),
        Failure(400, message="The prompt is too long.", error_code="invalid_metadata"),
        Failure(404, message="Gone.", error_code="file_expired"),
        Failure(404, message="File not found: file_011"),
        Failure(403, message="URL sources are off.", error_code="organization_media_urls_disabled"),
    ],
    ids=lambda failure: failure.error_code or str(failure.status),
)
async def test_a_rejection_is_final_and_says_what_the_server_said(failure, mid_stream, transport):
    error = await error_of(failure, RequestRejected, transport, mid_stream)
    assert (error.status, error.error_code) == (failure.status, failure.error_code)
    assert error.api_message == failure.message
    assert "model's name" not in str(error)


@anywhere
@pytest.mark.parametrize(
    "failure",
    [
        Failure(400, message="This model's maximum context length is 9000 tokens"),
        Failure(400, message="Your input exceeds the context window of this model."),
        Failure(400, error_code="document_text_limit_exceeded"),
        Failure(400, error_code="request_json_values_limit_exceeded"),
    ],
    ids=["maximum", "exceeds", "documents", "values"],
)
async def test_too_much_input_is_an_overflow(failure, mid_stream, transport):
    await error_of(failure, ContextOverflow, transport, mid_stream)


@pytest.mark.parametrize(
    "step",
    [
        Failure(429, message="Not your spend limit.", error_code="ramp_limit_exceeded"),
        Failure(400, error_code="request_body_timeout"),
        Reply("Hm", Failure(529)),
        Reply("Hm", Fault.CUT),
    ],
    ids=["ramp", "upload", "event", "cut"],
)
async def test_what_may_pass_ends_as_unavailable(step, transport):
    await error_of(step, ModelUnavailable, transport)


async def fail_with(body, kind, transport):
    """The error of a run in which each response is a 200 with `body`, and its number of attempts."""
    model = ScriptedModel(respond=lambda request: body)
    async with rig(model=model, transport=transport) as (agent, _):
        with pytest.raises(kind, match="Not today") as raised:
            await agent.run("go")
    return raised.value, len(model.requests)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b'data: {"error": {"message": "Not today", "type": "None", "code": "400"}}\n\n', 400),
        (b'data: {"error": "Not today", "status_code": 403}\n\n', 403),
        (b'data: {"error": {"message": "Not today", "code": "insufficient_quota"}}', 402),
        (b'event: error\ndata: {"message": "Not today", "code": 401}\n\n', 401),
        (b'data: {"type": "permission_error", "message": "Not today"}\nevent:error\n\n', 403),
        (b'data: {"type":"error","error":{"type":"guardrail_error","message":"Not today"}}', 400),
        (b'data: {"type": "guardrail_error", "message": "Not today"}\n\n', 400),
        (b'{"type":"error",\n\n"error":{"type":"billing_error","message":"Not today"}}', 402),
        (b'[{"error": {"code": 404, "message": "Not today", "status": "NOT_FOUND"}}]', 404),
    ],
)
async def test_a_permanent_error_in_a_200_fails_at_once(body, status, transport):
    error, attempts = await fail_with(body, RequestRejected, transport)
    assert (error.status, error.api_message, attempts) == (status, "Not today", 1)


@pytest.mark.parametrize(
    "body",
    [
        b"event: error\ndata: Not today\n\n",
        b'event: error\ndata: "Not today \\ud800"\n\n',
        b'event: error\ndata: {"why": "Not today"}\n\n',
        b'event: exception\ndata: {"detail": "Not today"}\n\n',
        b'data: {"type": "error", "error": {"type": "odd", "message": "Not today"}}\n\n',
        b'data: {"error": "Not today"}\n\ndata: [DONE]\n\n',
        b"<!doctype html>\n\n<style>%b</style><h1>Not\n<b>today</b></h1>" % (b"p {}" * 500),
        b'{"choices": [{"message": {"content": "Not today"}}]}',
        b"Not today",
    ],
    ids=lambda body: body[:40],
)
async def test_an_unknown_error_in_a_200_gets_three_attempts(body, transport):
    assert (await fail_with(body, ModelUnavailable, transport))[1] == 3


@pytest.mark.parametrize("fields", [b'"code": 503', b'"type": "api_error"', b'"status": "429"'])
async def test_an_outage_that_is_reported_in_a_200_is_ridden_out(fields, transport):
    body = b'data: {"error": {"message": "Not today", %b}}\n\n' % fields
    async with rig(*[body] * 9, "done", transport=transport) as (agent, _):
        assert (await agent.run("go")).text == "done"


async def test_an_unknown_model_gets_advice(transport):
    error = await error_of(Failure(404, message="model: claud"), RequestRejected, transport)
    assert "Check the model's name" in str(error)


async def test_a_reply_has_its_request_id(transport):
    events = []
    async with rig("done", transport=transport) as (agent, _):
        await agent.run("go", on_event=events.append)
    assert of_type(events, "request_finished")[0].to_dict()["request_id"].startswith("req_")
