"""Which column of a cases file is the input, the reference and so on."""

import re
from collections.abc import Collection, Iterator, Mapping

from promptlab.cases.cells import Frame, column_key, filled
from promptlab.cases.chats import EXTRAS
from promptlab.cases.tables import find_column, place
from promptlab.errors import PromptlabError, did_you_mean, listing

# After the role's own name, each group is tried in turn. Two matches within a group are ambiguous.
_NAMES = {
    "id": ["case_id test_id sample_id example_id", "编号"],
    "input": [
        "question user_input query messages inputs",
        "prompt instruction user_message message text",
        "问题",
    ],
    "reference": [
        "expected_output expected_answer expected_response expected reference_answer reference_output "
        "ground_truth ideal ideal_answer target golden_answer gold_answer correct_answer",
        "标准答案 参考答案",
    ],
    "references": ["ground_truths accepted_answers"],
    "context": [
        "retrieval_context retrieved_contexts retrieved_context contexts",
        "reference_contexts",
        "上下文",
    ],
}
# These keep their own column. One that is merely called "group" is more often a topic.
_BESIDE = {
    "history": "history chat_history conversation_history message_history input_chat_history input_history",
    "choices": "choices options input_choices",
    "tools": "tools functions",
    "group": "conversation_id session_id thread_id chat_id dialogue_id",
}
# Some tools keep the reference under these names, and others the answer under test.
_AMBIGUOUS = ["answer", "answers", "output", "答案", "回答", "输出"]
_LABELS = ["label", "gold_label", "true_label", "expected_label"]
_LANGSMITH = re.compile(r"(input|output)s?[\s_.]+(?!tokens?$)(.+)", re.IGNORECASE)

ROLES = tuple(_NAMES)
USUAL_NAMES = [
    *_NAMES,
    *(name for groups in _NAMES.values() for group in groups for name in group.split()),
    *_AMBIGUOUS,
    *("vars", "outputs", "input_question", "output_text", "output_answer", "actual_output", "response"),
    *("conversations", "conversation", "turns", "request", "body", "tools", "choices", "history"),
]


def assign_roles(
    table: Frame, columns: Mapping[str, str | None], answers: Collection[str], placed: Collection[str]
) -> dict[str, str]:
    """Map each role to its column, by the user's `columns` first and then by the usual names."""
    source = table.provenance.source
    roles = _chosen(table, columns)
    # A column with a role's exact name has that role to whoever reads the frame, so it cannot opt out.
    under_test = {find_column(table, name) for name in answers} - set(_NAMES)
    in_prompt = {find_column(table, name) for name in placed} - {None}
    used = [name for name in table.columns if name in in_prompt or any(map(filled, table[name]))]
    free = [name for name in used if name not in under_test and name not in roles.values()]
    for role in _NAMES:
        if role in columns:
            continue
        # What the model is shown, such as a {{target}} language, is not what it is expected to say.
        usable = [name for name in free if role != "reference" or name == role or name not in in_prompt]
        found = by_name(role, usable) or _by_peer_layout(role, usable, list(table.columns))
        if len(found) > 1 and not (role == "input" and in_prompt.issuperset(found)):
            raise PromptlabError(
                f"{source}: the {role} could be any of the columns {listing(found)}. "
                f"Choose one with `columns: {{{role}: {found[0]}}}`."
            )
        if len(found) == 1:
            roles[role] = found[0]
            free.remove(found[0])
    if "input" not in roles and not in_prompt:
        raise PromptlabError(
            f"{source}: no input column among {listing(used)}. Name it with "
            "`columns: {input: NAME}`, or place columns in the prompt as {{NAME}}."
        )
    unplaced = [name for name in free if name not in in_prompt]
    if not {"reference", "references"} & {*roles, *columns}:
        if unsure := _matching(_AMBIGUOUS, unplaced):
            raise PromptlabError(
                f'{source}: "{unsure[0]}" could be the reference or an answer under test. If it is the '
                f'reference, set `columns: {{reference: {unsure[0]}}}`; if not, `columns: {{reference: ""}}`.'
            )
        # Beside any other reference, or where the model is shown it, a label is only a tag.
        if labels := _matching(_LABELS, unplaced):
            roles["reference"] = labels[0]
    for role, names in _BESIDE.items():
        # What a prompt places is that prompt's to send, or to leave out.
        found = _matching(names.split(), free if role == "group" else unplaced)
        if role not in columns and (found := [name for name in found if any(_fit(role, table, name))]):
            roles[role] = found[0]
        if role in roles and not all(_fit(role, table, roles[role])):
            raise PromptlabError(
                f'{source}: some cells of "{roles[role]}" cannot be read as the {role}. Write each as a JSON '
                f'list, or set `columns: {{{role}: ""}}`.'
            )
    return {role: roles[role] for role in [*_NAMES, *_BESIDE] if role in roles}


def _fit(role: str, table: Frame, column: str) -> Iterator[object]:
    """For each cell that is filled, whether it can be read as that role."""
    for index, cell in table[column].items():
        if filled(cell):
            yield role not in EXTRAS or EXTRAS[role](cell, place(table, index))


def roles_text(roles: Mapping[str, str]) -> str:
    return ", ".join(f"{role} from “{column}”" for role, column in roles.items())


def named_like(role: str, column: str) -> bool:
    return bool(_matching(_BESIDE[role].split(), [column]) if role in _BESIDE else by_name(role, [column]))


def _chosen(table: Frame, columns: Mapping[str, str | None]) -> dict[str, str]:
    roles = {}
    for role, name in columns.items():
        if role not in (known := [*_NAMES, *_BESIDE]):
            raise PromptlabError(
                f'columns: "{role}" is not a role; the form is `role: column`. {did_you_mean(role, known)}'
            )
        if not name:
            continue
        found = find_column(table, name)
        if found is None:
            raise PromptlabError(
                f'{table.provenance.source}: no "{name}" column, which `columns:` names as the {role}. '
                f"{did_you_mean(name, table.columns)}"
            )
        roles[role] = found
    return roles


def _matching(names: list[str], columns: list[str]) -> list[str]:
    keys = set(map(column_key, names))
    return [column for column in columns if column_key(column) in keys]


def by_name(role: str, columns: list[str]) -> list[str]:
    if role in columns:
        return [role]
    groups = (_matching(group.split(), columns) for group in [role, *_NAMES[role]])
    return next(filter(None, groups), [])


def _by_peer_layout(role: str, free: list[str], columns: list[str]) -> list[str]:
    """The columns that LangSmith's prefixes or promptfoo's underscores point to."""
    inputs, outputs = _prefixed("input", free), _prefixed("output", free)
    if role == "reference":
        # With no input_ column, names such as output_a and output_b are not LangSmith's.
        return list(outputs.values()) if _prefixed("input", columns) else []
    if named := by_name(role, list(inputs)):
        return [inputs[key] for key in named]
    if role != "input":
        return []
    variables = [name for name in free if not name.startswith("__") and name not in ("assert", "vars")]
    if len(variables) == 1 and len(free) > 1:
        return variables
    return list(inputs.values())


def _prefixed(prefix: str, columns: list[str]) -> dict[str, str]:
    matches = filter(None, map(_LANGSMITH.fullmatch, columns))
    return {match[2]: match[0] for match in matches if match[1].lower() == prefix}
