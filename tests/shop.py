"""A scripted experiment for the widgets and the report, with text that tries to be markup."""

from scripted import prefer

HOSTILE = '</script><img src=x onerror="document.title=1">Is 1<2? =1+1 $5 or $6 **b** 你好'
ODD_DIMENSION = "<b>礼貌</b> $a$"


def script(call):
    """Answers are curt under "Be curt.", and the judge dislikes that on tone and likes it otherwise."""
    if call.model == "writer":
        style = "curt" if "Be curt." in call.system else "kind"
        return f"{style} reply to {call.user}: {HOSTILE}"
    if call.quoted("answer") is not None:
        return {"reason": "Checked alone.", "pass": "curt" in call.quoted("answer")}
    return prefer(call, lambda answer: ("curt" in answer) != (call.dimension == "tone"))


def keys(server, n=30, **changes):
    cases = [
        {
            "id": f"<i>${i}$",
            "input": f"Question {i}",
            "reference": "Yes",
            "topic": ["returns", "$x$ 账单"][i % 2],
        }
        for i in range(n)
    ]
    return {
        "cases": cases,
        "baseline": {"text": "Help the customer.\n"},
        "candidate": {"text": "Help the customer.\nBe curt.\nSign off.\n"},
        "model": server.model("writer"),
        "judge": server.model("judge"),
        "dimensions": [
            {"id": "tone", "description": "Is kind.", "grader": "pairwise"},
            {"id": ODD_DIMENSION, "description": "Gets to the point.", "grader": "pairwise"},
        ],
    } | changes
