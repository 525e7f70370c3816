// Chat templates for models whose files often have none.
#pragma once

#include <string_view>

namespace tessera {

// For a model that gives only the name "chatml".
inline constexpr std::string_view kChatMlTemplate = R"jinja(
{%- for message in messages -%}
  {{- '<|im_start|>' ~ message.role ~ '\n' ~ message.content ~ '<|im_end|>\n' -}}
{%- endfor -%}
{{- '<|im_start|>assistant\n' if add_generation_prompt -}}
)jinja";

// DeepSeek-V4. System text comes first, bare. Users' messages and tools' results that follow one
// another share a turn. Old reasoning is dropped, unless tools are in play.
inline constexpr std::string_view kDeepSeek4Template = R"jinja(
{%- set reasons = thinking | default(enable_thinking) | default(false) -%}
{%- set has_results = 'tool' in messages | map(attribute='role') | list -%}

{%- macro invocation(function) -%}
  {{- '<｜DSML｜invoke name="' ~ function.name ~ '">\n' -}}
  {%- for key, value in function.arguments | items -%}
    {{- '<｜DSML｜parameter name="' ~ key ~ '" string="' ~ (value is string) | tojson ~ '">' -}}
    {{- (value if value is string else value | tojson) ~ '</｜DSML｜parameter>\n' -}}
  {%- else -%}
    {{- '\n' -}}
  {%- endfor -%}
  {{- '</｜DSML｜invoke>\n' -}}
{%- endmacro -%}

{%- macro calls(functions) -%}
  {{- '<｜DSML｜tool_calls>\n' -}}
  {%- for function in functions %}{{ invocation(function) }}{% endfor -%}
  {{- '</｜DSML｜tool_calls>' -}}
{%- endmacro -%}

{%- set system = messages | selectattr('role', 'eq', 'system') | join('\n\n', 'content') -%}
{{- bos_token ~ system -}}
{%- if tools -%}
  {{- '\n\n' if system -}}
  {{- '## Tools\n\nTo call tools, end your reply with a block of this form, which has one invoke' -}}
  {{- ' element for each call:\n\n' -}}
  {{- calls([{'name': '$TOOL_NAME', 'arguments': {'$TEXT_NAME': '$TEXT', '$OTHER_NAME': [1]}}]) -}}
  {{- '\n\nWrite a string as it is, with `string="true"`. Write any other value as JSON, with' -}}
  {{- ' `string="false"`. Finish your reasoning before you call a tool.\n\n' -}}
  {{- '### Available Tool Schemas\n\n' -}}
  {%- for tool in tools %}{{ tool.function | tojson ~ '\n' }}{% endfor -%}
  {{- '\nUse only these tools, with exactly these names and parameters.\n' -}}
{%- endif -%}

{%- for message in messages if message.role != 'system' -%}
  {%- if message.role == 'assistant' -%}
    {{- '<｜Assistant｜>' -}}
    {%- if reasons and (tools or has_results or loop.last) -%}
      {{- '<think>' ~ message.reasoning_content -}}
    {%- endif -%}
    {{- '</think>' ~ message.content -}}
    {%- if message.tool_calls -%}
      {{- '\n\n' ~ calls(message.tool_calls | map(attribute='function')) -}}
    {%- endif -%}
    {{- '<｜end▁of▁sentence｜>' -}}
  {%- else -%}
    {{- '<｜User｜>' if loop.first or loop.previtem.role == 'assistant' else '\n\n' -}}
    {%- if message.role == 'tool' -%}
      {{- '<tool_result>' ~ message.content ~ '</tool_result>' -}}
    {%- else -%}
      {{- message.content -}}
    {%- endif -%}
  {%- endif -%}
{%- endfor -%}

{%- if add_generation_prompt -%}
  {{- '<｜Assistant｜>' ~ ('<think>' if reasons else '</think>') -}}
{%- endif -%}
)jinja";

}  // namespace tessera
