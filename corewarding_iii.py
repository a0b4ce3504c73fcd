"""Co-rewarding-III: the pseudo-label of a question is the teacher's vote on its paraphrase, and vice versa.

python corewarding_iii.py                                   # the toy
python corewarding_iii.py --model NAME --data pairs.jsonl   # rephrase.py writes such pairs
torchrun --nproc-per-node 4 corewarding_iii.py --model Qwen/Qwen3-8B-Base --preset paper
"""

from corewarding_i import swap_views
from corewarding_ii import ema_update, ema_weight, needs_label
from grpo import group_advantages, grpo_update
from rewards import majority_vote, match_reward
from sampling import sample
from scoring import validate


def main() -> None:
    from plumbing.flags import training_flags
    from plumbing.run import Run

    run = Run(training_flags("iii", __doc__, teacher=True, pairs=True), validate)
    cfg, policy, teacher = run.cfg, run.policy, run.reference  # the teacher starts as a copy of the policy
    for k, x in run.batches():
        # 1. Sample the policy on both views, the questions and their paraphrases: [2B, G].
        y = sample(policy, x.original + x.rephrased, cfg.group_size, cfg)
        # 2. Move the teacher a little toward the policy (Eq. 11).
        ema_update(teacher, policy, ema_weight(k, cfg.steps, cfg.alpha_start, cfg.alpha_end))
        # 3. Sample the teacher on each prompt whose other view needs a label.
        needed = swap_views(needs_label(y, k))
        y_teacher = sample(teacher, x.original + x.rephrased, cfg.teacher_votes, cfg, only=needed)
        # 4. Vote (Eq. 8), and give each vote to the other view.
        labels = swap_views([majority_vote(answers) for answers in y_teacher.answers])
        # 5. Reward the responses that match their label (Eq. 1), and compare them within each group (Eq. 10).
        rewards = match_reward(y.answers, labels)
        advantages = group_advantages(rewards)
        # 6. Update the policy on the sum of both objectives, with the teacher as the KL reference.
        stats = grpo_update(run, y, advantages, views=2)
        run.finish_step(y, labels, rewards, stats, y_teacher)


if __name__ == "__main__":
    main()
