"""Tokenizers, chat templates and tool-call syntaxes."""
