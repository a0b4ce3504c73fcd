"""Co-rewarding-I (Algorithm 1): the pseudo-label of a question is the vote on its paraphrase, and vice versa.

python corewarding_i.py                                     # the toy
python corewarding_i.py --model NAME --data pairs.jsonl     # rephrase.py writes such pairs
torchrun --nproc-per-node 4 corewarding_i.py --model Qwen/Qwen3-8B-Base --preset paper
"""

from grpo import group_advantages, grpo_update
from rewards import majority_vote, match_reward
from sampling import sample
from scoring import validate


def swap_views[T](labels: list[T]) -> list[T]:
    """[originals' votes, rephrasings' votes] -> [rephrasings' votes, originals' votes]."""
    half = len(labels) // 2
    return labels[half:] + labels[:half]


def main() -> None:
    from plumbing.flags import training_flags
    from plumbing.run import Run

    run = Run(training_flags("i", __doc__, pairs=True), validate)
    cfg, policy = run.cfg, run.policy
    for _, x in run.batches():
        # 1. Sample the policy on both views, the questions and their paraphrases: [2B, G].
        y = sample(policy, x.original + x.rephrased, cfg.group_size, cfg)
        # 2. Vote (Eq. 8), and give each vote to the other view.
        labels = swap_views([majority_vote(answers) for answers in y.answers])
        # 3. Reward the responses that match their label (Eq. 1), and compare them within each group (Eq. 7).
        rewards = match_reward(y.answers, labels)
        advantages = group_advantages(rewards)
        # 4. Update the policy on the sum of both objectives, with the start model as the KL reference (Eq. 6).
        stats = grpo_update(run, y, advantages, views=2)
        run.finish_step(y, labels, rewards, stats)


if __name__ == "__main__":
    main()
