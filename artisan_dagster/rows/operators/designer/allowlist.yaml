# The supported Data Designer columns. `python scripts/build_catalogue.py designer` reads this.
#
# A column's params are its required fields and those listed here. Each has the library's schema,
# overridden by the keywords here. Increment `revision` when a manifest changes.
revision: 1
operators:
  - name: dd_expression
    class: Expression
    config: ExpressionColumnConfig
    description: Adds a column that a Jinja template computes from each row.
    params:
      expr:
        title: Expression
        description: A Jinja template over the row's columns, such as {{ text | length }}.
        x-widget: textarea
      dtype:
        title: Type
        description: What the rendered text is read as.

  - name: dd_llm_text
    class: LlmText
    config: LLMTextColumnConfig
    description: Adds a column with a model's reply to a prompt that is made from each row.
    endpoint_role: generation
    params:
      prompt:
        description: "A Jinja template over the row's columns, such as Summarise: {{ text }}."
        x-widget: textarea
      system_prompt:
        title: System prompt
        description: A template for the system message.
        x-widget: textarea
      temperature:
        description: By default, the server's.
      top_p:
        title: Top p
        description: By default, the server's.
        x-advanced: true
      max_tokens:
        title: Max tokens
        description: The longest reply. By default, the server's.
        x-unit: tokens

  - name: dd_llm_judge
    config: LLMJudgeColumnConfig
  - name: dd_llm_structured
    config: LLMStructuredColumnConfig
  - name: dd_validation
    config: ValidationColumnConfig
