"""`artisan mcp`, called by the MCP SDK's client over stdio."""

import asyncio
import json
import os

import pytest
from mcp import Client, StdioServerParameters
from sample_store import TABLE
from server_process import ARTISAN

BAND = {"name": "length_band", "version": "1"}


async def call_every_tool(project):
    arguments = [
        *ARTISAN[1:],
        "mcp",
        "--store",
        str(project.store),
        "--folder",
        str(project.corpus.parent),
    ]
    server = StdioServerParameters(command=ARTISAN[0], args=arguments, env=dict(os.environ))
    called = set()
    async with Client(server) as client:

        async def call_tool(tool, expect_error=False, **tool_arguments):
            called.add(name := f"dataworks_{tool}")
            result = await client.call_tool(name, tool_arguments)
            assert result.is_error == expect_error, result.content
            text = result.content[0].text
            return (
                json.loads(text[text.index("{") :]) if expect_error else result.structured_content
            )

        response = await call_tool("list_operators", provider="plugin:misbehaving-ops")
        assert [item["name"] for item in response["operators"]] == [
            "misbehaving",
            "versioned",
            "versioned",
            "nonfinite",
        ]
        assert (await call_tool("get_operator", **BAND))["manifest"]["kind"] == "filter"
        assert (await call_tool("list_operator_versions", name="versioned"))["current"] == "2"
        assert (await call_tool("list_inputs", kind="file"))["inputs"][0][
            "label"
        ] == "data/corpus.jsonl"
        response = await call_tool("validate_operator_params", **BAND, params={"min_length": "x"})
        assert response["errors"][0]["pointer"] == "/min_length"
        assert (
            await call_tool("validate_recipe", recipe={"steps": ["versioned@1"]}, columns=["a"])
        )["valid"]
        response = await call_tool("plan_recipe_upgrade", recipe={"steps": ["versioned@1"]})
        assert response["steps"][0]["to"] == "2"
        assert (await call_tool("get_allowlist"))["history"][0]["reason"] == "For the tests."

        request = {"input": TABLE, "params": {"min_length": 6}}
        started = await call_tool("preview_operator", **BAND, **request, wait_seconds=0)
        response = await call_tool(
            "get_operator_preview", preview_id=started["preview_id"], wait_seconds=60
        )
        assert [item["excerpt"] for item in response["examples"]["dropped"]] == [
            "twice",
            "twice",
            "0 end",
        ]
        response = await call_tool("preview_threshold", **BAND, **request, wait_seconds=60)
        assert sum(item["value"] < 6 for item in response["thresholds"][0]["values"]) == 3

        response = await call_tool(
            "preview_threshold", **BAND, **request, values=False, wait_seconds=60
        )
        low = response["thresholds"][0]
        assert (low["values"], low["dropped"], low["percentiles"]["0"]) == ([], 3, 5)

        # The operator prints to stdout, which must not corrupt the protocol stream.
        misbehaving = {"name": "misbehaving", "version": "1", "input": TABLE, "wait_seconds": 60}
        response = await call_tool("preview_operator", **misbehaving, params={"action": "crash"})
        assert response["status"] == "failed"
        response = await call_tool(
            "preview_operator", True, **BAND, input={"source_id": str(project.secret)}
        )
        assert response["code"] == "path_forbidden"
        response = await call_tool("get_operator", True, name="absent", version="1")
        assert response["code"] == "operator_not_found"
        # A misspelt argument must not fall back to a preview with default params.
        response = await call_tool(
            "preview_operator", True, **BAND, input=TABLE, param={"min_length": 6}
        )
        assert (
            response["code"] == "request_invalid" and "Did you mean 'params'" in response["message"]
        )
        assert (await call_tool("get_allowlist", True, allow="all"))["code"] == "request_invalid"
        response = await call_tool("preview_operator", True, **BAND, input=TABLE, sample_size=9999)
        assert response["details"]["errors"][0]["pointer"] == "/sample_size"
        response = await call_tool("get_operator", True, name="length_band")
        assert (response["code"], response["message"]) == (
            "request_invalid",
            "/version: Field required.",
        )
        return called, (await client.list_tools()).tools


@pytest.mark.slow
def test_a_client_calls_every_tool_and_none_changes_the_allowlist(project):
    log = project.store / "operators" / "allowlist.jsonl"
    before = log.read_bytes()
    called, tools = asyncio.run(call_every_tool(project))
    assert {tool.name for tool in tools} == called
    assert all(tool.description and tool.output_schema for tool in tools)
    assert {tool.input_schema["additionalProperties"] for tool in tools} == {False}
    assert log.read_bytes() == before
