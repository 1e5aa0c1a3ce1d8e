"""JSON schemas in the forms that the API takes. Pure functions, which never change their input.

- `dialect` turns a schema of any draft into draft 2020-12.
- `tool_input` adds the rules for the top level of a tool's schema.
- `strict` narrows a schema to what structured outputs and strict tools can hold the model to.

Each raises `ValueError` with the cause, and the caller adds the name of the tool or the type.
"""
