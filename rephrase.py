"""Write the pairs of questions and paraphrases that Co-rewarding-I and III train on.

    python rephrase.py --model Qwen/Qwen3-32B --data math --out pairs.jsonl     # also under torchrun

The rephraser never sees an answer. The same command resumes after a kill. The defaults are the paper's:
temperature 0.7, top-p 0.8, thinking off.
"""

import re
from dataclasses import replace
from decimal import Decimal

import fsdp
from rollouts import Response
from sampling import sample

INSTRUCTION = (
    "Rewrite the math problem in new words and, if it has a story, in a new everyday setting. Keep every number, "
    "the mathematics and the answer the same. Do not solve it. Put the new problem between <new> and </new>."
)
REQUEST = "Problem: {}\n\nAsk the same question in other words, with the same numbers. Do not answer it."
EXAMPLES = {
    "What is the largest root of $x^2 - 5x + 6 = 0$?":
        "The equation $x^2 - 5x + 6 = 0$ is true for some values of $x$. Which of them is the greatest?",
    "Nora had 12 stickers and gave 4 away. How many stickers does she have left?":
        "A bus carries 12 people, and 4 of them get off. How many people stay on the bus?",
    "A shelf holds 6 boxes with 7 pens in each. How many pens are there?":
        "A gardener plants 6 rows of 7 tulips. How many tulips does she plant?",
}  # fmt: skip
NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen"
ANSWER_MARKER = re.compile(
    r"\\boxed|\\fbox|####|\b(?:answer|solution)\**\s*:|(?:^|[.?!]\s+)the (?:\w+ )?answer is\b", re.I | re.M
)
# A question mark, a blank to fill in, or a clause that starts with an imperative or an interrogative.
QUESTION_MARKER = re.compile(
    r"[?？]|___|[=:]\W*\Z|(?:^|[.,:;!$)}\]]|\b(?:and|then|please)\b)[ *]*+(?:[a-z]+ly )?"
    r"(?:find|determine|compute|calculate|evaluate|simplify|solve|express|convert|factor|expand|write|rewrite|give"
    r"|identify|state|list|count|decide|choose|select|name|tell|show|prove|explain|describe|classify|estimate|round"
    r"|work out|figure out|add|subtract|multiply|divide|combine|reduce|change|enter|provide|what|how)\b",
    re.I | re.M,
)


def extract_numbers(text: str, include_words: bool = True) -> set[Decimal]:
    """Return the numbers in `text`, in digits or in NUMBER_WORDS. "One" is skipped: it is usually a pronoun."""
    text = re.sub(r"(?<=\d)(,|,\\!|\{,\})(?=\d{3}\b)", "", text.casefold().replace("−", "-"))
    digits = re.findall(r"(?:(?<![\w)}])-)?(?:\d*\.)?\d+", text)
    values = set(map(Decimal, digits))
    if include_words:
        for value, word in enumerate(NUMBER_WORDS.split()):
            if value != 1 and re.search(rf"\b{word}\b", text):
                values.add(Decimal(value))
    return values


def has_same_numbers(original: str, rephrased: str) -> bool:
    """Check that no number outside Asymptote code is lost, and that none, such as the answer, is added in digits."""
    required = extract_numbers(re.sub(r"\[asy\].*?\[/asy\]", "", original, flags=re.DOTALL))
    added = extract_numbers(rephrased, include_words=False) - extract_numbers(original)
    return required <= extract_numbers(rephrased) and not added


def adds_answer(original: str, rephrased: str) -> bool:
    """Detect an answer marker that `original` lacks, or a reply after the question, as in "Is 91 prime? No"."""
    if len(ANSWER_MARKER.findall(rephrased)) > len(ANSWER_MARKER.findall(original)):
        return True
    question, _, reply = rephrased.rpartition("?")
    if not question or not original.endswith("?") or QUESTION_MARKER.search(reply):
        return False
    numbers = extract_numbers(reply)
    repeats_number = bool(numbers) and numbers <= extract_numbers(question)  # any other number is part of the problem
    return repeats_number or bool(re.match(r"(?i)\W*(yes|no|true|false)([.,!)]|$)", reply))


def validate_rephrasing(original: str, response: Response) -> tuple[str, str]:
    """Return the rephrasing in `response`, and its verdict: "kept" or the reason to drop it."""
    matches = re.findall(r"<new>(.*?)</new>", response.text.split("</think>")[-1], re.DOTALL)
    rephrased = matches[0].strip() if len(matches) == 1 else ""
    if not response.stopped:
        return rephrased, "were cut off"
    if not rephrased:
        return rephrased, "did not parse"
    if re.findall(r"\w+", rephrased.casefold()) == re.findall(r"\w+", original.casefold()):
        return rephrased, "repeated the original"
    if not has_same_numbers(original, rephrased):
        return rephrased, "changed the numbers"
    if adds_answer(original, rephrased):
        return rephrased, "gave an answer"
    if QUESTION_MARKER.search(original) and not QUESTION_MARKER.search(rephrased):
        return rephrased, "asked nothing"
    return rephrased, "kept"


def main() -> None:
    from plumbing import data, distributed
    from plumbing.data import prompting, tables, tasks
    from plumbing.flags import SAMPLING_FLAGS, Config, Parser
    from plumbing.models import loading, plans
    from plumbing.reporting.pairs import PairFile, read_stored_record
    from plumbing.storage import migrations
    from plumbing.training import signals

    helps = {"model": "a chat model", "out": "the JSON Lines file of pairs", "batch_size": "questions between writes"}
    helps["examples"] = "a file of few-shot examples: a question, and in the column response its rephrasing"
    parser = Parser(__doc__, ["data", *SAMPLING_FLAGS], **helps)
    given = vars(parser.parse_args())
    if not {"model", "data", "out"} <= given.keys():
        parser.error("give --model, --data and --out")
    device = distributed.init_device(given.get("device", Config.device))
    cfg = Config(temperature=0.7, top_p=0.8, max_new_tokens=1024, max_prompt_tokens=2048)
    given.setdefault("batch_size", 128 * fsdp.get_world_size())
    cfg = replace(cfg, **given)

    source = tables.resolve_training_source(cfg.data)
    loaded = data.load_questions(source, migrations.migrate_config(cfg, read_stored_record(cfg.out)))
    loaded = data.deduplicate(loaded, source)
    example_pairs = prompting.read_examples(cfg.examples) if cfg.examples else EXAMPLES.items()
    examples = [(REQUEST.format(old), f"<new>{new}</new>") for old, new in example_pairs]
    lm_config, chat = plans.inspect_model(cfg.model, tasks.build_preamble(INSTRUCTION, examples), cfg.thinking)
    # Only the stem is rephrased. Any options stay as they are.
    questions = data.tokenize_questions(loaded, source, chat, cfg, build_content=lambda q: REQUEST.format(q.stem))
    data.print_first_prompt(questions, source, chat)
    plan = plans.make_plan(cfg, lm_config, chat, device, training=False, questions=questions)
    pairs = PairFile(cfg, loaded, questions)
    if starts := range(pairs.done_count, len(questions), cfg.batch_size):
        model = loading.load_for_inference(cfg.model, plan)
        distributed.run_on_rank_zero(pairs.repair_files)
        for start in signals.iterate_interruptibly(starts, "rephrasing", plan.timer):
            batch = questions[start : start + cfg.batch_size]
            fsdp.seed_rank(cfg.seed, batch[0].text)
            prompts = [q.prompt for q in fsdp.partition_by_rank(batch)]
            outputs = zip(batch, fsdp.merge_partitions(sample(model, prompts, 1, cfg).rows), strict=True)
            pairs.append_results([(q, output.text, *validate_rephrasing(q.stem, output)) for q, output in outputs])
    distributed.run_on_rank_zero(pairs.print_summary)


if __name__ == "__main__":
    main()
