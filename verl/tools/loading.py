"""From a run's settings to its tools."""

import dis
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import ValidationError

from retrieval.client import SearchClient
from verl.config import Config
from verl.config.spellings import MULTI_TURN
from verl.config.tool_files import SEARCH_TOOL, Entry, read_tools
from verl.episodes.turn import FIND, OPEN
from verl.errors import UserError
from verl.plugins.user_code import describe_failure, import_file, load_named
from verl.tools.base_tool import BaseTool
from verl.tools.function_tool import FunctionTool, is_decorated
from verl.tools.mcp_base_tool import MCPBaseTool
from verl.tools.mcp_tool import mcp_tools
from verl.tools.reading_tools import ReadingTool
from verl.tools.schemas import OpenAIFunctionToolSchema
from verl.tools.search_tool import SearchTool

_Tool = TypeVar("_Tool", bound=BaseTool)


def load_tools(config: Config, client: SearchClient | None) -> list[BaseTool]:
    """Load the tools file's tools, or else search alone; and then the functions in `function_tool_path`."""
    settings, tools = config.multi_turn, list[BaseTool]()
    reading = [ReadingTool(name, client) for name in (OPEN, FIND) if client and config.agent.reading_tools]
    searching = {"topk": config.retriever.topk, "require_names": config.retriever.require_names}
    if not settings.tool_config_path and client:
        tools.append(SearchTool(searching, client=client))
    for entry in read_tools(settings.tool_config_path) if settings.tool_config_path else ():
        if entry.class_name == SEARCH_TOOL and client:  # the first is the run's retriever
            tools.append(SearchTool(entry.config | searching, _schema(entry), client=client))
            client = None
        else:
            tools += _build(entry)
    if settings.function_tool_path:
        module = import_file(settings.function_tool_path, f"{MULTI_TURN}.function_tool_path")
        functions = list(dict.fromkeys(filter(_is_function, vars(module).values())))
        own = [each for each in functions if each.__module__ == module.__name__ and not each.__name__.startswith("_")]
        if not (public := list(filter(is_decorated, functions)) or own):
            raise UserError(f"{settings.function_tool_path} defines no public function: see docs/tools.md")
        tools += [_constructed(settings.function_tool_path, FunctionTool, function, {}) for function in public]
    return [*tools, *reading]


def _build(entry: Entry) -> list[BaseTool]:
    if entry.config.get("type") == "mcp":
        return _build_mcp(entry)
    found = load_named(entry)
    if _is_function(found):
        return [_constructed(entry.where, FunctionTool, found, entry.config, _schema(entry))]
    if not (isinstance(found, type) and issubclass(found, BaseTool)):
        raise UserError(f"{entry.where}: {entry.class_name} is not a function or a BaseTool; see docs/tools.md")
    if issubclass(found, MCPBaseTool):
        raise UserError(f"{entry.where}: {entry.class_name} is an MCP tool: write type: mcp in its config")
    _check_methods(found, entry.where)
    return [_of_class(entry, found, _schema(entry))]


def _build_mcp(entry: Entry) -> list[BaseTool]:
    mcp = entry.fields.get("mcp")
    if not isinstance(mcp, dict) or "mcp_servers_config_path" not in mcp:
        raise UserError(f"{entry.where} is an MCP tool: give it mcp.mcp_servers_config_path")
    is_own = entry.class_name and not entry.class_name.startswith("verl.tools.mcp")
    kind = load_named(entry) if is_own else MCPBaseTool
    if not (isinstance(kind, type) and issubclass(kind, MCPBaseTool)):
        raise UserError(f"{entry.where}: {entry.class_name} is not an MCPBaseTool: subclass it, or remove class_name")
    _check_methods(kind, entry.where)
    selected = mcp.get("tool_selected_list") or []
    if not isinstance(selected, list) or not all(isinstance(name, str) for name in selected):
        raise UserError(f"{entry.where}: write mcp.tool_selected_list as a list of names, like [fetch]")
    tools: list[BaseTool] = []
    for server, schema in mcp_tools(entry.locate(mcp["mcp_servers_config_path"]), selected):
        tools.append(tool := _of_class(entry, kind, schema))
        tool._server = server
    return tools


def _check_methods(kind: type[BaseTool], where: str) -> None:
    """What verl would do with this class, and we would not, is said by name."""
    if kind.execute is SearchTool.execute and hasattr(kind, "execute_search"):
        raise UserError(f"{where}: {kind.__name__}.execute_search would never be called: override execute instead")
    if _needs_agent_data(kind.execute):
        raise UserError(
            f"{where}: {kind.__name__}.execute gets no agent_data, which is verl's own state of an episode: "
            "remove its use, and pass what the tool needs in the row's tools_kwargs"
        )


def _needs_agent_data(execute: Callable[..., Any]) -> bool:
    """A tool that reads it would act otherwise than under verl. One that only accepts it is fine."""
    wanted = inspect.signature(execute).parameters.get("agent_data")
    if wanted and wanted.default is wanted.empty:
        return True
    code = getattr(inspect.unwrap(execute), "__code__", None)
    operands = [each.argval for each in dis.get_instructions(code)] if code else []
    return any(each == "agent_data" or (isinstance(each, tuple) and "agent_data" in each) for each in operands)


def _of_class(entry: Entry, kind: type[_Tool], schema: OpenAIFunctionToolSchema | None) -> _Tool:
    """verl passes both by keyword."""
    if {"config", "tool_schema"} <= inspect.signature(kind).parameters.keys():
        return _constructed(entry.where, kind, config=entry.config, tool_schema=schema)
    return _constructed(entry.where, kind, entry.config, schema)


def _constructed(where: str, kind: type[_Tool], *arguments: Any, **keywords: Any) -> _Tool:
    try:
        return kind(*arguments, **keywords)
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
    except Exception as error:
        raise UserError(f"{where}: making the tool {describe_failure(error)}") from None


def _schema(entry: Entry) -> OpenAIFunctionToolSchema | None:
    try:
        given = entry.fields.get("tool_schema")
        return OpenAIFunctionToolSchema.model_validate(given) if given else None
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{entry.where}: tool_schema.{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None


def _is_function(value: Any) -> bool:
    return inspect.isfunction(value) or inspect.isfunction(getattr(value, "__wrapped__", None))
