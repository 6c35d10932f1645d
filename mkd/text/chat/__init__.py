"""Conversations: templates and history going in, and reasoning, tool calls and grammars coming out."""
