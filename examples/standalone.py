"""All of Co-rewarding-II on a plain transformers model, with no flags, checkpoints or log.

    python examples/standalone.py [MODEL]

It needs the lessons and plumbing/grader/, and no other plumbing. The questions come with no answers.
"""

import copy
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # the lessons are in the parent directory

from corewarding_ii import ema_update, ema_weight
from grpo import group_advantages, grpo_loss, score_tokens, token_logprobs
from rewards import majority_vote, match_reward
from sampling import sample
from stock import Model

MODEL_NAME = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, BATCH_SIZE, GROUP_SIZE = 8, 4, 8
cfg = SimpleNamespace(temperature=1.0, top_p=1.0, max_new_tokens=16)  # the loss assumes top_p = 1
FEW_SHOT_EXAMPLES = [  # a small model needs these to box its answer
    {"role": "user", "content": "What is 6 plus 2?"},
    {"role": "assistant", "content": r"6 + 2 = \boxed{8}"},
    {"role": "user", "content": "What is 9 minus 4?"},
    {"role": "assistant", "content": r"9 - 4 = \boxed{5}"},
]
QUESTIONS = [f"What is {a} {word} {b}?" for a in (12, 17, 23, 31) for b in (5, 8) for word in ("plus", "minus")]

torch.manual_seed(0)
random.seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
lm = AutoModelForCausalLM.from_pretrained(MODEL_NAME, dtype=torch.float32).to(
    "cuda" if torch.cuda.is_available() else "cpu"
)
policy, teacher = Model(lm, tokenizer), Model(copy.deepcopy(lm), tokenizer)
optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-5)

for step in range(1, STEPS + 1):
    chats = [[*FEW_SHOT_EXAMPLES, {"role": "user", "content": text}] for text in random.sample(QUESTIONS, BATCH_SIZE)]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)

    # 1. Sample the policy. 2. Move the teacher toward it. 3. Sample the teacher. 4. Vote.
    y = sample(policy, prompts, GROUP_SIZE, cfg)
    ema_update(teacher, policy, ema_weight(step, STEPS, 0.99, 0.9999))
    y_teacher = sample(teacher, prompts, GROUP_SIZE, cfg)
    labels = [majority_vote(answers) for answers in y_teacher.answers]

    # 5. Reward the responses that match their label, and give each token its response's advantage: [T].
    rewards = match_reward(y.answers, labels)
    advantage = group_advantages(rewards).flatten().repeat_interleave(y.lengths).to(policy.device)

    # 6. Update the policy on the mean over responses of the mean over their tokens, with the teacher as the reference.
    weight = (1 / (len(y.rows) * y.lengths)).repeat_interleave(y.lengths).to(policy.device)
    teacher_logp = score_tokens(teacher, y, token_logprobs, cfg.temperature)
    for span, logits, tokens in policy.response_logits(y.rows, cfg.temperature):
        logp = token_logprobs(logits, tokens)
        losses = grpo_loss(logp, logp.detach(), teacher_logp[span], advantage[span], beta=0.001, eps=0.2)
        (weight[span] * losses).sum().backward()
    grad_norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0, error_if_nonfinite=True)
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} reward {rewards.mean():.2f} grad_norm {grad_norm:.1f}", flush=True)
