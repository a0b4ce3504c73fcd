"""Score a model: avg@k, pass@k and maj@k, with standard errors.

    python evaluate.py --model runs/NAME/model                    # repeats that run's last validation
    python evaluate.py --model NAME --data math500 gsm8k amc      # also under torchrun
    python evaluate.py --model runs/NAME/best --data new.csv      # labels questions that have no answers
    python evaluate.py --responses runs/NAME/responses.jsonl      # grades saved responses, with no model

The defaults are those saved with one of our models, and otherwise the paper's, with 8 samples.
"""

from itertools import chain
from statistics import fmean
from typing import Any

from plumbing import data, distributed
from plumbing.console import print_rank_zero
from plumbing.data import gold
from plumbing.data.tables import Row
from plumbing.flags import SAMPLING_FLAGS, Parser
from plumbing.models import loading, plans
from plumbing.reporting import evaluation
from plumbing.training import signals
from rewards import extract_answer
from scoring import average_scores, generate_responses, split_questions


def grade_rows(rows: list[Row], pattern: str = "") -> dict[str, dict[str, Any]]:
    """Each data set's scores. Each row also gets its vote, which is a label where there is no gold."""
    scores = {}
    for name in dict.fromkeys(row["data"] for row in rows):
        data_rows = [row for row in rows if row["data"] == name]
        golds = [gold.parse_gold(row["gold"]) for row in data_rows]
        questions = [
            data.normalize_question(row.get("question") or str(number)) for number, row in enumerate(data_rows)
        ]
        answers = [[extract_answer(text, pattern) for text in row["responses"]] for row in data_rows]
        truncated = [flag for row in data_rows for flag in row.get("truncated") or []]
        scores[name] = average_scores(answers, golds, questions) | {
            "truncated": fmean(truncated) if truncated else None
        }
        for row, group in zip(data_rows, answers, strict=True):
            row.update(evaluation.summarize_vote(group))
        if not any(golds):
            scores[name] |= {"questions": len(data_rows), "agreement": fmean(row["agreement"] for row in data_rows)}
    return scores


def score_model(given: dict[str, Any], sources: list[str]) -> dict[str, dict[str, Any]]:
    cfg, preamble, sources = evaluation.resolve_settings(given, sources)
    device = distributed.init_device(cfg.device)
    sets = {name: evaluation.read_questions(name, cfg, given, len(sources) > 1) for name in sources}
    lm_config, chat = plans.inspect_model(cfg.model, preamble, cfg.thinking)
    for name in sets:
        sets[name] = data.tokenize_questions(sets[name], name, chat, cfg)
        data.print_first_prompt(sets[name], name, chat)
    plan = plans.make_plan(cfg, lm_config, chat, device, training=False, questions=chain(*sets.values()))
    results = evaluation.Results(cfg, preamble, sets)

    model, scores = None, dict[str, Any]()
    for name, questions in sets.items():
        if (done := len(results.rows[name])) < len(questions):
            model = model or loading.load_for_inference(cfg.model, plan)
            for part in signals.iterate_interruptibly(split_questions(model, questions, cfg, done), name, plan.timer):
                results.append_responses(name, questions[part], generate_responses(model, questions, part, cfg))
        scores |= grade_rows(results.rows[name], cfg.answer_pattern)
        results.write_scores(scores)
    print_rank_zero(f"Each question's responses, vote and agreement are in {results.out / 'responses.jsonl'}")
    return scores


def grade_file(path: str, given: dict[str, Any]) -> dict[str, dict[str, Any]]:
    distributed.init_device("cpu")
    rows, pattern = evaluation.read_responses(path), given.get("answer_pattern", evaluation.read_saved_pattern(path))
    scores = grade_rows(rows, pattern)
    if "out" in given:
        distributed.run_on_rank_zero(lambda: evaluation.write_regraded(given["out"], path, pattern, scores, rows))
    return scores


def main() -> None:
    helps = {"model": "a Hub id or a directory", "out": "the directory for scores.json and responses.jsonl"}
    parser = Parser(__doc__, ["samples", "system", "worked_examples", "answer_pattern", *SAMPLING_FLAGS], **helps)
    parser.add_argument("--data", nargs="+", action="extend", default=[], help="files, short names or Hub ids")
    parser.add_argument("--responses", help="grade this file of {data, question, gold, responses} rows")
    given = vars(parser.parse_args())
    sources, saved = given.pop("data"), given.pop("responses")
    if ("model" in given) == bool(saved):
        parser.error("give either --model or --responses")

    scores = grade_file(saved, given) if saved else score_model(given, sources)
    print_rank_zero(evaluation.format_scores(scores))


if __name__ == "__main__":
    main()
