- role: system
  content: Classify each ticket as billing, shipping, account, bug or fraud. Reply with the label only.
- {role: user, content: The total on my receipt is too high.}
- {role: assistant, content: billing}
- {role: user, content: My order has not arrived.}
- {role: assistant, content: shipping}
