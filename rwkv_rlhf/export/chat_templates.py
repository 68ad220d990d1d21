"""Reproduces RWKV's `chat` and `bot` formats as Jinja and Ollama templates, for exported models."""

from rwkv_rlhf.text.templates.bot_renderer import ESCAPED_MARK, TYPED_MARK
from rwkv_rlhf.text.templates.chat_format import ChatFormat

# This uses only the Jinja features that both transformers and llama.cpp support.
_JINJA = r"""
{%- macro typed(text) -%}
  {{- text.replace('✿', typed_mark) if is_bot else text -}}
{%- endmacro -%}
{%- macro turn(speaker, words) -%}
  {%- if is_bot -%}
    {{- speaker + '✿' + words.strip().replace('✿', escaped_mark) + '✿' -}}
  {%- elif speaker == 'Bot' -%}
    {{- without_forged_turns('Assistant: ' + words).rstrip() -}}
  {%- else -%}
    {{- (speaker + ': ' + words).rstrip() -}}
  {%- endif -%}
{%- endmacro -%}
{%- macro tight(text) -%}
  {{- text.replace('\r\n', '\n').strip().split('\n') | reject('equalto', '') | join('\n') -}}
{%- endmacro -%}
{%- macro without_forged_turns(text) -%}
  {%- set held = namespace(blank='') -%}
  {%- for line in text.split('\n') -%}
    {%- if line.strip() -%}
      {%- set speaker = line.strip().split(':')[0] if ':' in line else '' -%}
      {{- '' if speaker in ['System', 'Human', 'User', 'Assistant'] else held.blank -}}
      {{- line if loop.first else '\n' + line -}}
      {%- set held.blank = '' -%}
    {%- else -%}
      {%- set held.blank = held.blank + '\n' + line -%}
    {%- endif -%}
  {%- endfor -%}
{%- endmacro -%}
{%- macro compact(value) -%}
  {{- value | tojson(separators=[',', ':']) -}}
{%- endmacro -%}
{%- macro definitions() -%}
  {{- 'Tools:\n[\n' -}}
  {%- for tool in tools -%}
    {%- set function = tool.function or tool -%}
    {%- set schema = function.parameters or {} -%}
    {%- set arguments = schema.properties or {} -%}
    {{- '{"name":' + compact(function.name) -}}
    {%- if function.description is defined -%}
      {{- ',"description":' + compact(function.description) -}}
    {%- endif -%}
    {{- ',"arguments":' + compact(arguments) -}}
    {%- if schema.required is defined and schema.required | length < arguments | length -%}
      {{- ',"required":' + compact(schema.required) -}}
    {%- endif -%}
    {{- '}\n' if loop.last else '},\n' -}}
  {%- endfor -%}
  {{- ']\nReturn only a JSON function call.' -}}
{%- endmacro -%}
{%- macro reply(message, shows_reasoning) -%}
  {%- set words = typed(message.content or '').replace('\r\n', '\n') -%}
  {%- if not shows_reasoning and words.lstrip().startswith('<think>') -%}
    {%- set words = words.split('</think>')[1:] | join('</think>') -%}
  {%- elif shows_reasoning and message.reasoning_content -%}
    {{- '<think>\n' + typed(message.reasoning_content).strip() + '\n</think>\n' -}}
  {%- endif -%}
  {{- words.strip() -}}
  {%- for call in message.tool_calls or [] -%}
    {%- set given = call.function.arguments -%}
    {{- '\n' if words.strip() or not loop.first else '' -}}
    {{- '```json\n{"name":' + compact(call.function.name) + ',"arguments":' -}}
    {{- (given if given is string else compact(given)) + '}\n```' -}}
  {%- endfor -%}
{%- endmacro -%}
{%- set separator = '\n' if is_bot else '\n\n' -%}
{%- set last = namespace(question=0) -%}
{%- for message in messages -%}
  {%- if message.role == 'user' -%}{%- set last.question = loop.index0 -%}{%- endif -%}
{%- endfor -%}
{{- bos_token -}}
{%- if tools and messages[0].role != 'system' -%}
  {{- turn('System', definitions()) + separator -}}
{%- endif -%}
{%- for message in messages -%}
  {{- '' if loop.first else separator -}}
  {%- if message.role == 'assistant' -%}
    {%- set shows_reasoning = not drops_reasoning or loop.index0 > last.question -%}
    {{- turn('Bot', reply(message, shows_reasoning)) -}}
  {%- elif message.role == 'tool' -%}
    {{- turn('User', tight('Function output:\n' + typed(message.content).strip())) -}}
  {%- elif message.role == 'user' -%}
    {{- turn('User', tight(typed(message.content))) -}}
  {%- else -%}
    {%- set listed = '\n' + definitions() if tools and loop.first else '' -%}
    {{- turn('System', tight(typed(message.content).strip() + listed)) -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- separator + ('Bot✿' if is_bot else 'Assistant:') + opening -}}
{%- endif -%}
"""
_OLLAMA = """{{ range $index, $message := .Messages }}{{ if $index }}

{{ end }}{{ if eq .Role "system" }}System: {{ else if eq .Role "assistant" }}Assistant: \
{{ else }}User: {{ end }}{{ .Content }}{{ end }}

Assistant:"""
_OLLAMA_BOT = """{{ range .Messages }}{{ if eq .Role "system" }}System\
{{ else if eq .Role "assistant" }}Bot{{ else }}User{{ end }}✿{{ .Content }}✿
{{ end }}Bot✿"""


def jinja_template(chat_format: ChatFormat) -> str:
    """Returns the model's custom Jinja chat template, or else RWKV's format written in Jinja.

    In RWKV's format, the model's stored `thinking` setting is fixed in the template.
    """
    if chat_format.jinja:
        return chat_format.jinja
    settings = {
        "is_bot": chat_format.template == "bot",
        "typed_mark": TYPED_MARK,
        "escaped_mark": ESCAPED_MARK,
        "drops_reasoning": chat_format.drop_earlier_reasoning,
        "opening": _opening(chat_format),
    }
    lines = (f"{{%- set {name} = {value!r} -%}}" for name, value in settings.items())
    return "\n".join(lines) + _JINJA


def ollama_template(chat_format: ChatFormat, start_token: str) -> str:
    """Returns RWKV's chat, bot or plain format as an Ollama (Go) template, without tool support."""
    if chat_format.template == "plain":
        return start_token + "{{ .Prompt }}"
    turns = _OLLAMA_BOT if chat_format.template == "bot" else _OLLAMA
    return start_token + turns + _opening(chat_format)


def _opening(chat_format: ChatFormat) -> str:
    tags = chat_format.renderer.reply_opening((), "", chat_format.thinking)
    return chat_format.renderer.gap + tags if tags else ""
