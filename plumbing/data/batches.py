"""A run's training and validation questions, and the batch of each step."""

import copy
import functools
import random
from dataclasses import dataclass, replace

from plumbing import data
from plumbing.console import print_rank_zero
from plumbing.data import Question, tables, tasks
from plumbing.data.chat import Chat
from plumbing.errors import InputError
from plumbing.flags import Config


@dataclass
class Batch:
    """This rank's prompts for one step. It has no gold answers, so a label-free method cannot use them."""

    original: list[list[int]]
    rephrased: list[list[int]]


def read_questions(cfg: Config) -> tuple[list[Question], list[Question]]:
    """The training questions and the held-out questions."""
    source = tables.resolve_training_source(cfg.data)
    if cfg.question_template and not (source or cfg.val_data):
        raise InputError("--question-template fills in the columns of a file; give --data")
    if not source:
        training, held_out = tasks.generate_sums() if cfg.preset == "toy" else tasks.generate_word_problems()
    elif cfg.val_data:
        training, held_out = data.load_questions(source, cfg), []
    else:
        training, held_out = data.split_validation(data.load_questions(source, cfg), tasks.MAX_VALIDATION_QUESTIONS)
    if cfg.val_data:
        held_out = data.load_questions(cfg.val_data, cfg, allow_fallback=True)
        if any(q.gold for q in held_out):
            held_out = data.filter_labeled(held_out, cfg.val_data)
        if len(held_out) > tasks.MAX_VALIDATION_QUESTIONS:
            held_out = random.Random(0).sample(held_out, tasks.MAX_VALIDATION_QUESTIONS)
        training_keys = {q.key for q in training}
        if overlap := sum(q.key in training_keys for q in held_out):
            print_rank_zero(f"{overlap} of the {len(held_out)} validation questions are also training questions")

    if cfg.method == "gold":
        remedy = "use --answer-column, or a label-free method such as corewarding_ii.py"
        training = data.filter_questions(training, lambda q: q.gold is not None, source, "no gold answer", remedy)
    if cfg.pairs or cfg.rephrased_only:
        fault, remedy = "no rephrased question", "write pairs with rephrase.py, or use --rephrased-column"
        training = data.filter_questions(training, lambda q: q.rephrased is not None, source, fault, remedy)
    if cfg.rephrased_only:
        training = [Question(q.rephrased or "", gold=q.gold, history=q.history) for q in training]
    return training, held_out


def tokenize_splits(
    training: list[Question], held_out: list[Question], chat: Chat, cfg: Config
) -> tuple[list[Question], list[Question]]:
    training = data.tokenize_questions(training, cfg.data or "the built-in task", chat, cfg, cfg.pairs)
    held_out = held_out and data.tokenize_questions(held_out, cfg.val_data or "the validation set", chat, cfg)
    if not all(q.prompt for q in training + held_out):
        raise InputError(f"the tokenizer of {cfg.model} encodes a question as no tokens; use another model")
    data.print_first_prompt(training, cfg.data or "the built-in task", chat)
    if cfg.val_data:
        data.print_first_prompt(held_out, cfg.val_data, chat)
    return training, held_out


def derive_schedule(cfg: Config, question_count: int) -> Config:
    """A copy of `cfg` whose batch size fits the data, and whose `steps` of 0 has become three epochs."""
    derived = copy.copy(cfg)  # unlike dataclasses.replace, this keeps attributes that a script has added
    derived.batch_size = min(cfg.batch_size, question_count)
    derived.steps = cfg.steps or 3 * (question_count // derived.batch_size)
    return derived


def sample_unlabeled(training: list[Question], excluded: list[Question]) -> list[Question]:
    """Training questions on which to measure agreement. That metric uses no gold, so they need not be held out."""
    excluded_keys = {q.key for q in excluded}
    distinct = list({q.key: q for q in training if q.key not in excluded_keys}.values())
    count = min(len(distinct), tasks.MAX_VALIDATION_QUESTIONS // 2)
    return [replace(q, gold=None) for q in random.Random(0).sample(distinct, count)]


@functools.lru_cache(maxsize=1)
def shuffle_epoch(question_count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed} {epoch}").sample(range(question_count), question_count)


def get_step_questions(step: int, questions: list[Question], cfg: Config) -> list[Question]:
    """Steps count from 1. The order is a function of the seed and the step, so a checkpoint needs no loader state."""
    epoch, batch = divmod(step - 1, len(questions) // cfg.batch_size)
    order = shuffle_epoch(len(questions), cfg.seed, epoch)
    return [questions[i] for i in order[batch * cfg.batch_size : (batch + 1) * cfg.batch_size]]
