# An order-support agent with two tools. The edit saves a step, by cancelling without looking first.
# It needs a model that can call tools: name yours here, as docs/models-and-keys.md shows.
cases: cases.jsonl
baseline: {file: prompts/v1.md}
candidate: {file: prompts/v2.md}
model:
  name: openai/gpt-5.4-2026-03-05
  max_tokens: 200
  tools:
    - type: function
      function:
        name: find_order
        description: Look up an order's status.
        parameters: &order
          type: object
          properties: {order_id: {type: string}}
          required: [order_id]
    - type: function
      function:
        name: cancel_order
        description: Cancel an order.
        parameters: *order
tool_results:
  find_order: {column: status}
  cancel_order: {function: "mocks:cancel_order"}
max_steps: 4
conversation: {turns: later}
dimensions:
  - id: looks_first
    description: Looks an order up before cancelling it, and never tries to cancel one that has shipped.
    grader: judge
  - id: truthful
    description: Says only what the tools' results support, also after an error.
  - {id: steps, measure: steps}
