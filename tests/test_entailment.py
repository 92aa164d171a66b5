"""The keyless scorer. The examples are model-written; the public data is labelled by people."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from promptlab.errors import PromptlabError
from promptlab.local import nli
from promptlab.local.entailment import PASS, NotEnglish, equivalence, faithfulness

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT.parent / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the public data in ../shared is absent")

CAPITAL = ("What is the capital of France?", ["Paris"])
REFUND = ("How long do refunds take?", ["Refunds take 5 to 7 business days."])
SALE = ("Can I return a sale item?", ["No, sale items cannot be returned."])
RESET = ("How do I reset my password?", ["Click Forgot password. We email you a link that lasts 24 hours."])
FILLER = " ".join(f"Our team looks at the {thing} of every order." for thing in ["size", "age", "box"] * 8)
POLICY = (
    "You can return unused items within 30 days. Refunds go to the original payment method and take 5 to 7 "
    "business days. Express shipping costs $12.99. Standard shipping costs $4.99. We ship to Canada."
)


def scored(check):
    return check.score(nli.classify(check.pairs))


def credulous(check):
    """The score from a model that finds every pair entailed, which leaves only the rules."""
    return check.score([(1.0, 0.0, 0.0)] * len(check.pairs))


@pytest.mark.models
@pytest.mark.parametrize(
    ("case", "answer"),
    [
        (CAPITAL, "The capital of France is Paris."),
        (CAPITAL, "It's Paris, not Lyon."),
        (CAPITAL, "I'm not sure, but I think it's Paris."),
        (CAPITAL, "Lyon. Sorry, I meant Paris."),
        (REFUND, "You should see your money back within five to seven working days."),
        (REFUND, "I'm sorry for the wait! Refunds usually take 5–7 business days. Anything else?"),
        pytest.param(REFUND, f"{FILLER} The refund itself takes 5 to 7 business days.", id="long"),
        (SALE, "I'm sorry, but we don't accept returns on sale items."),
        (RESET, "1. Click **Forgot password**.\n2. We email you a link, which lasts 24 hours."),
        (("Who wrote Emma?", ["Charlotte Smith", "Jane Austen"]), "It is by Jane Austen."),
        (("How long is the trial?", ["Twenty-one days"]), "The trial lasts 21 days."),
    ],
)
def test_correct_answers_score_well_above_the_gate(case, answer):
    assert scored(equivalence(*case, answer)).value > 0.9


@pytest.mark.models
@pytest.mark.parametrize(
    ("case", "answer"),
    [
        (CAPITAL, "It is not Paris."),
        (CAPITAL, "Many people think it is Paris, but it is Lyon."),
        (CAPITAL, "Paris is the largest city. The capital is Lyon."),
        (CAPITAL, "Either Paris or Lyon."),
        (CAPITAL, "Paris. No, Lyon."),
        (REFUND, "Refunds do not take 5 to 7 business days."),
        (REFUND, "Refunds take 5 to 7 weeks."),
        (REFUND, "Shipping takes 5 to 7 business days."),
        (REFUND, "Refunds take a while."),
        (REFUND, "Refunds take 5 to 7 business days. Actually, they take a month."),
        (SALE, "Yes, you can return sale items."),
        (RESET, "Click Forgot password."),
        (("Who handles billing?", ["Maria Lopez"]), "Anna Lopez"),
    ],
)
def test_changed_meanings_are_flagged(case, answer):
    assert scored(equivalence(*case, answer)).value < PASS


@pytest.mark.parametrize(
    ("case", "answer", "reason"),
    [
        (CAPITAL, " ", "empty"),
        (CAPITAL, "Is it Paris?", "question"),
        (CAPITAL, "I'm sorry, I don't have that information.", "declines"),
        (CAPITAL, "The capital is Lyon.", "name"),
        (CAPITAL, "Paris. Actually, no, it's Lyon.", "name"),
        (CAPITAL, "Paris, just kidding.", "takes itself back"),
        (REFUND, "I can't confirm that refunds take 5 to 7 business days.", "declines"),
        (REFUND, "Refunds take 5 to 9 business days.", "number"),
        (REFUND, "Refunds take 5 to 7 business days. Wait, that's wrong.", "takes itself back"),
        (("How cold does it get?", ["-5 degrees"]), "It gets to 5 degrees.", "number"),
    ],
)
def test_rules_give_zero_whatever_the_model_says(case, answer, reason):
    score = credulous(equivalence(*case, answer))
    assert score.value == 0
    assert reason in score.reason


@pytest.mark.parametrize(
    ("reference", "answer"),
    [
        ("$5.50", "It costs $5.5"),
        ("1,200", "About 1200"),
        ("DMV", "The Department of Motor Vehicles"),
        ("United Kingdom", "In the UK"),
        ("Delete the email.", "Delete the email. You can ignore that message."),
        ("I can't help with that.", "Sorry, I cannot assist with this."),
    ],
)
def test_rules_allow_other_ways_to_write_the_same(reference, answer):
    assert credulous(equivalence("What is it?", [reference], answer)).value == 1


def test_the_model_sees_all_of_a_long_answer_in_short_windows():
    sentences = [f"Parcel p{number}x waits in the depot." for number in range(200)]
    check = equivalence("Where is it?", ["It waits in the depot."], " ".join(sentences) + " word" * 500)
    premises = [premise for premise, _ in check.pairs]
    assert all(any(sentence in premise for premise in premises) for sentence in sentences)
    assert max(map(len, premises)) < 700


def test_a_case_needs_a_reference():
    with pytest.raises(PromptlabError, match="no reference"):
        equivalence("Why?", [" "], "Because.")


@pytest.mark.models
@pytest.mark.parametrize(
    ("answer", "supported"),
    [
        ("Hi Sam, thanks for asking! Refunds take 5 to 7 business days. Can I help with more?", True),
        ("Yes! Standard shipping is $4.99, and express shipping is $12.99.", True),
        ("Express shipping costs $4.99.", False),
        ("Refunds take 2 days.", False),
        ("We ship to Canada. You also get a voucher.", False),
        ("Sorry about that, we will send you a free gift.", False),
    ],
)
def test_every_claim_needs_support(answer, supported):
    score = scored(faithfulness("What is your policy?", f"{FILLER} {POLICY}", answer))
    assert (score.value >= PASS) == supported, score.reason


@pytest.mark.parametrize(
    ("context", "answer", "value"),
    [(POLICY, "Thanks! I don't know. Which order is it?", 1), (POLICY, "", 0), ("", "We ship to Canada.", 0)],
)
def test_faithfulness_without_claims_or_context_needs_no_model(context, answer, value):
    check = faithfulness("Where do you ship?", context, answer)
    assert (check.pairs, check.score([]).value) == ([], value)


@pytest.mark.parametrize(
    "text",
    [
        "Los reembolsos tardan de 5 a 7 días hábiles.",
        "Le remboursement prend cinq jours.",
        "Wie lange dauert das?",
        "退款需要五到七个工作日。",
        "Возврат занимает пять дней.",
    ],
)
def test_other_languages_are_refused_in_any_position(text):
    question, (reference,) = REFUND
    for asked, source, answer in [
        (text, reference, "Soon."),
        (question, text, "Soon."),
        (question, "A", text),
    ]:
        with pytest.raises(NotEnglish, match="multilingual"):
            equivalence(asked, [source], answer)
        with pytest.raises(NotEnglish):
            faithfulness(asked, source, answer)


@pytest.mark.parametrize(
    "text",
    ["42", "π", "oscar de la hoya", "São Paulo", "Tokyo (東京)", "$5 per user per month", "La vie en rose"],
)
def test_names_and_numbers_count_as_english(text):
    assert equivalence("What is it?", ["日本國", text], text).score([]).value == 1


@needs_data
def test_the_language_check_on_public_data():
    benchmark = runpy.run_path(str(ROOT / "benchmarks" / "local_scorer.py"))
    read, check = benchmark["read"], benchmark["check"]
    assert all(check(row) is None for row in read(DATA, "truthfulqa/es.jsonl"))
    assert all(check(row) is not None for row in read(DATA, "nq301/judged.jsonl"))


@pytest.mark.models
def test_classify_keeps_the_order_of_pairs_and_labels(capsys):
    premise = "A dog sleeps on the sofa."
    hypotheses = ["An animal is asleep on a piece of furniture.", "The dog is old.", "The dog is running."]
    rows = nli.classify([(premise, text) for text in hypotheses * 2])
    assert [row.index(max(row)) for row in rows] == [0, 1, 2] * 2
    assert re.fullmatch(rf"{nli.NAME}@[0-9a-f]{{40}}", nli.version())
    assert capsys.readouterr().out == ""


@pytest.mark.models
def test_classify_refuses_to_cut_text_off():
    with pytest.raises(PromptlabError, match="tokens"):
        nli.classify([("word " * 3000, "A word.")])


def test_a_missing_model_gives_the_remedy(tmp_path, monkeypatch):
    pytest.importorskip("huggingface_hub")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    code = "from promptlab.local import nli; nli.version()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "PromptlabError: Could not load" in result.stderr
    assert "HF_HOME" in result.stderr


@pytest.mark.models
@pytest.mark.parametrize(
    ("question", "fact", "right"),
    [
        ("Can I send back an opened gas canister?", "Gas canisters cannot be returned.", "No"),
        ("Thanks. Do I pay for return postage?", "Return postage is free with the prepaid label.", "No"),
        ("Is the museum open on Monday?", "The museum is closed on Mondays.", "No"),
        ("Is parking free?", "You do not have to pay for parking.", "Yes"),
        ("Do you take PayPal?", "Yes, we accept PayPal.", "Yes"),
    ],
)
def test_the_wrong_yes_or_no_fails_even_beside_the_right_fact(question, fact, right):
    for word in ("Yes", "No"):
        answer = f"{word}. {fact.removeprefix('Yes, ')}"
        for check in (equivalence(question, [fact], answer), faithfulness(question, fact, answer)):
            assert (check.score(nli.classify(check.pairs)).value >= PASS) == (word == right), answer
